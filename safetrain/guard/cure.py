"""Looks for a few places whose promotion removes an error. Finding them is what convicts it."""

from __future__ import annotations

import math
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain.guard import search
from safetrain.guard.comparison import PARAMETER_TOLERANCE, Comparison, Errors, Trial
from safetrain.guard.history import History
from safetrain.guard.locate import Site
from safetrain.guard.samples import Key
from safetrain.runtime.tensors import largest_finite, to_host

CURED = 0.6  # As a share of what is let pass, so that a cure is not a near miss.
_GAIN = 3  # A cure must divide the error by this. Any other rounding may halve it by chance.
# Rounding's error grows gradually: by under 2 in a layer even of a chaotic network.
_LEAP, _RECENT = 3, 8
_ROUNDS = 3  # One finds a kind of fault, the next that it repeats, the last another kind.
_FEEDERS = 3  # Matmuls before a leap that may have caused it: attention has three.
_SPARE_SHARE = 0.05  # Of the arithmetic. So much may go to fp32 on any evidence.
_SMALL = 2**24  # Multiply-adds that take a GPU less time than to launch them, in any dtype.


class Cure(NamedTuple):
    sites: list[Site]
    scale: float
    errors: Errors  # Those that it leaves.
    minimal: bool


def find(comparison: Comparison, history: History, faulty: Trial) -> Cure | None:
    engine, ranks = comparison.batch.engine, comparison.batch.ranks
    leaps: dict[Key, float] = {}
    pool: list[str] = []
    best = faulty
    for _ in range(_ROUNDS):  # A large error hides the leaps after it, until it is cured.
        leaps = _leaps(comparison, best) | leaps
        pools = ranks.all_gather(_affordable(comparison, faulty, leaps))
        wider = list(dict.fromkeys(place for each in pools for place in each))
        if set(wider) <= set(pool):
            break
        pool, best = wider, _at_best_scale(comparison, history, wider, faulty.result.scale)
        if comparison.excess(best.errors) <= CURED:
            break
    wrong = [key for key, error in faulty.errors.parameters.items() if error > PARAMETER_TOLERANCE]

    def excesses(errors: Errors) -> list[float]:
        squares = [errors.parameters[key] ** 2 for key in wrong]
        typical = math.sqrt(sum(squares) / max(1, len(squares)))
        whole = [errors.gradient / comparison.tolerance, errors.outputs / comparison.tolerance]
        return [*whole, typical / PARAMETER_TOLERANCE]

    # Each kind of error is judged alone, so that an incurable one does not hide another.
    targets = [
        max(CURED, 1.5 * after) if before > 1 and after <= before / _GAIN else math.inf
        for before, after in zip(excesses(faulty.errors), excesses(best.errors), strict=True)
    ]
    if min(targets) == math.inf:
        return None
    trials = {frozenset(pool): best}

    def cures(places: list[str]) -> bool:
        trial = comparison.fitting_trial(engine.plan_with(places), best.result.scale)
        trials[frozenset(places)] = trial._replace(sampler=faulty.sampler)
        found = excesses(trial.errors)
        return trial.result.ok and all(a <= b for a, b in zip(found, targets, strict=True))

    places, minimal = search.smallest_cure(cures, pool)
    cured = trials.get(frozenset(places), best)
    sites = [_site(comparison, faulty, leaps, place) for place in places]
    return Cure(ranks.all_gather(sites)[0], cured.result.scale, cured.errors, minimal)


def _at_best_scale(
    comparison: Comparison, history: History, pool: list[str], scale: float
) -> Trial:
    """One place's huge gradient may have pushed the scale down, or a cure may bring one back."""
    batch, limits = comparison.batch, history.policy.loss_scale
    plan = batch.engine.plan_with(pool)
    trial = comparison.fitting_trial(plan, scale)
    if history.scales and limits.dynamic and batch.differentiates and trial.result.ok:
        higher = min(limits.init, batch.highest_scale(trial.result) / 2)
        return comparison.trial(plan, higher) if higher > scale else trial
    return trial


def _affordable(comparison: Comparison, faulty: Trial, leaps: dict[Key, float]) -> list[str]:
    """The places that a cure may use, the likeliest first.

    Suspects may cost as large a share of the arithmetic as the share of the update that is wrong.
    """
    engine, errors = comparison.batch.engine, faulty.errors
    costs: Counter[str] = Counter()
    for step in faulty.sampler.steps.values():
        costs[step.place] += step.multiply_adds
    total, spent = costs.total(), sum(costs[place] for place in engine.plan.places)
    wrong = {key for key, error in errors.parameters.items() if error > PARAMETER_TOLERANCE}
    misled = sum(comparison.counts[key] for key in wrong) / max(1, sum(comparison.counts.values()))
    owners = [
        name
        for name, module in engine.tree.modules.items()
        if errors.gradient <= comparison.tolerance  # Or they are victims, and all of the model.
        and not wrong.isdisjoint(map(id, module.parameters(recurse=False)))
    ]

    def within(budget: float, places: Iterable[str]) -> Iterator[str]:
        used = spent
        for place in places:
            fits = not costs[place] or used + costs[place] <= budget
            if fits and place not in engine.plan.places:
                used += costs[place]
                yield place

    share = max(_SPARE_SHARE, errors.gradient**2, errors.outputs**2, 2 * misled * bool(owners))
    suspects = dict.fromkeys([*_suspects(faulty, leaps), *owners])
    budget, spare = max(share * total, _SMALL), _SPARE_SHARE * total
    likely = list(within(budget, sorted(suspects, key=lambda p: costs[p] > 0)))
    sharing = likely if budget <= spare else []  # A slight error may not spend the spare twice.
    cheap = within(spare, dict.fromkeys([*sharing, *sorted(costs, key=costs.__getitem__)]))
    return list(dict.fromkeys([*likely, *cheap]))


def _suspects(faulty: Trial, leaps: dict[Key, float]) -> list[str]:
    """Where the error leaps, what feeds that, and the two ends.

    What leaps in two layers probably does in all, so then its likes are suspects too.
    """
    steps = faulty.sampler.steps
    feeders: dict[Key, list[str]] = {}
    matmuls: list[str] = []
    for key, step in steps.items():
        feeders[key] = matmuls[: -_FEEDERS - 1 : -1] if key in leaps else []
        matmuls += [step.place] * (step.multiply_adds > 0)
    ranked = sorted(leaps.keys() & steps.keys(), key=lambda key: (-leaps[key], key))
    found = [place for key in ranked for place in (steps[key].place, *feeders[key])]
    layers = Counter(map(_kind, {steps[key].place for key in ranked}))
    repeated = [key for key in ranked if layers[_kind(steps[key].place)] > 1]
    kinds = {_kind(place) for key in repeated for place in (steps[key].place, *feeders[key])}
    likes = [step.place for step in steps.values() if _kind(step.place) in kinds]
    return [*found, *matmuls[-1:], *matmuls[:1], *likes]


def _kind(place: str) -> str:
    """A name without the number of its layer."""
    return re.sub(r"\d+\.", "", place, count=1)


def _leaps(comparison: Comparison, faulty: Trial) -> dict[Key, float]:
    """The operators at which the error of the result or of its gradient leaps, with that error."""
    eps, found = torch.finfo(comparison.batch.engine.setup.dtype).eps, {}
    reference, sampler = comparison.sampler, faulty.sampler
    for samples, expected, scale in (
        (sampler.gradients, reference.gradients, faulty.result.scale),
        (sampler.results, reference.results, 1.0),
    ):
        keys = [
            k for k, each in samples.items() if k in expected and each.shape == expected[k].shape
        ]
        recent = deque([eps], maxlen=_RECENT)
        errors = to_host([_error(samples[key] / scale, expected[key]) for key in keys])
        for key, error in zip(keys, errors, strict=True):
            if error > _LEAP * max(eps, *recent):
                found[key] = min(error, 1.0)
            recent.append(error)
    return found


def _error(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.double(), expected.to(found.device).double()
    difference = (found - expected).where(found != expected, 0).nan_to_num(1e15, 1e15, 1e15)
    return (difference.norm() / expected.nan_to_num(0, 0, 0).norm()).nan_to_num(0, 0, 0)


def _site(comparison: Comparison, faulty: Trial, leaps: dict[Key, float], place: str) -> Site:
    """The place with its operator to blame: where the error leaps, or else its heaviest."""
    steps = faulty.sampler.steps
    own = [key for key, step in steps.items() if step.place == place]
    if not own:
        return Site(place)
    key = max(own, key=lambda each: (leaps.get(each, 0.0), steps[each].multiply_adds))
    return Site(place, steps[key].operator, largest_finite(comparison.sampler.results.get(key)))
