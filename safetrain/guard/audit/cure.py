"""Looks for the cheapest places whose promotion removes an error."""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from typing import NamedTuple

from safetrain.guard.audit.comparison import Comparison, Trial
from safetrain.guard.audit.errors import Errors
from safetrain.guard.repair import search
from safetrain.guard.repair.locate import Site

CURED = 0.6  # As a share of the limit, so that a cure is not a near miss.
_GAIN = 3  # A cure divides the error by this. Any other rounding may halve it by chance.
GROSS = CURED * _GAIN
_FEW = 3  # Layers: as many as attention or a small network has.
_SPARE_SHARE = 0.05  # Of the arithmetic: too little to matter for a step's time.


class Cure(NamedTuple):
    sites: list[Site]
    scale: float
    minimal: bool


def candidates(comparison: Comparison) -> list[str]:
    """The places that have run in 16 bits and can run in fp32, the cheapest first."""
    engine, costs = comparison.batch.engine, comparison.costs
    able = (each for each in search.cheapest_first(engine) if each in comparison.plan.places)
    return sorted((each for each in able if each in costs), key=costs.__getitem__)


def negligible(comparison: Comparison) -> list[str]:
    """As many of the cheapest candidates as cost next to nothing together."""
    places, spare = candidates(comparison), _spare(comparison)
    totals = itertools.accumulate(map(comparison.costs.__getitem__, places))
    return places[: sum(total <= spare for total in totals)]


def find_local(comparison: Comparison, faulty: Trial, free: list[str]) -> Cure | None:
    """A cure by a few layers that run in a row, and any of ``free``. A diffuse error has none."""
    costs, limits, places = comparison.costs, comparison.tolerated, candidates(comparison)
    # A slight error may be chance, and is worth no costly layer.
    most = math.inf if faulty.errors.excess(limits) > GROSS else _spare(comparison)
    others = set(places) - set(free)
    stretch = [each for each, cost in costs.items() if each in others and cost <= most]

    def cures(more: list[str]) -> bool:
        return _curing_trial(comparison, faulty, free + more, limits) is not None

    stretch = [] if cures([]) else stretch
    while len(layers := [each for each in stretch if costs[each]]) > _FEW:
        middle = stretch.index(layers[len(layers) // 2])
        if not (stretch := next(filter(cures, (stretch[:middle], stretch[middle:])), [])):
            return None
    return find(comparison, faulty, [each for each in places if each in free + stretch], limits)


def find(comparison: Comparison, faulty: Trial, pool: list[str], limits: Errors) -> Cure | None:
    """The fewest places of ``pool`` that bring the errors within ``limits``, if all of it does."""
    engine, target = comparison.batch.engine, _target(faulty, limits)
    if (best := _curing_trial(comparison, faulty, pool, limits)) is None:
        return None
    scales = {frozenset(pool): best.result.scale}

    def cures(places: list[str]) -> bool:
        trial = comparison.fitting_trial(engine.plan_with(places), best.result.scale)
        scales[frozenset(places)] = trial.result.scale
        return trial.errors.excess(limits) <= target

    # A fault in one block is often in all, so first each place goes with its likes in the others.
    likes = defaultdict(list)
    for place in pool:
        likes[re.sub(r"\d+", "", place, count=1)].append(place)
    kinds, minimal = search.smallest_cure(
        lambda kinds: cures([each for kind in kinds for each in likes[kind]]), list(likes)
    )
    chosen = {each for kind in kinds for each in likes[kind]}
    places = [each for each in pool if each in chosen]
    if len(places) > len(kinds):
        places, minimal = search.smallest_cure(cures, places)
    scale = scales.get(frozenset(places), best.result.scale)
    sites = [Site(each, comparison.heaviest.get(each)) for each in places]
    return Cure(sites, scale, minimal)


def _spare(comparison: Comparison) -> float:
    costs = comparison.costs
    spent = sum(costs.get(each, 0) for each in comparison.batch.engine.plan.places)
    return max(0, _SPARE_SHARE * sum(costs.values()) - spent)


def _target(faulty: Trial, limits: Errors) -> float:
    return min(1, max(CURED, faulty.errors.excess(limits) / _GAIN))


def _curing_trial(
    comparison: Comparison, faulty: Trial, places: list[str], limits: Errors
) -> Trial | None:
    """A trial with these places in fp32, at the scale that then suits, if that cures."""
    if not places:
        return None
    batch, scale, target = comparison.batch, faulty.result.scale, _target(faulty, limits)
    plan = batch.engine.plan_with(places)
    trial = comparison.fitting_trial(plan, scale, probe=comparison.scale_may_rise)
    if comparison.scale_may_rise and trial.result.ok:
        # The huge gradient of one of them may have pushed the scale down.
        higher = min(batch.engine.policy.loss_scale.init, batch.highest_scale(trial.result) / 2)
        trial = comparison.trial(plan, higher) if higher > scale else trial
    return trial if trial.errors.excess(limits) <= target else None
