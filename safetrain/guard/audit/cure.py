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

# As a share of the limit, which is three times a healthy error: so under twice a healthy one.
CURED = 0.6
# A cure divides the error by this. Layers' errors add in squares, so it has to hold eight ninths of
# their sum, whereas promoting half of a healthy network divides its error by only 1.4.
_GAIN = 3
GROSS = CURED * _GAIN
_FEW = 3  # Layers: as many as attention or a small network has.
# Of the arithmetic. An H200 takes 3 to 7 times as long in fp32, so it adds 10% to 30% to a step.
_SPARE_SHARE = 0.05


class Cure(NamedTuple):
    sites: list[Site]
    scale: float
    minimal: bool


class Search:
    """For a cure of the errors of ``faulty``."""

    def __init__(self, comparison: Comparison, faulty: Trial) -> None:
        self._comparison, self._faulty = comparison, faulty
        engine, costs = comparison.batch.engine, comparison.costs
        able = (each for each in search.cheapest_first(engine) if each in comparison.plan.places)
        # The places that have run in 16 bits and can run in fp32, the cheapest first.
        self._candidates = sorted((each for each in able if each in costs), key=costs.__getitem__)
        spent = sum(costs.get(each, 0) for each in engine.plan.places)
        self._spare = max(0, _SPARE_SHARE * sum(costs.values()) - spent)

    def local(self, *, with_cheapest: bool) -> Cure | None:
        """By a few layers in a row, and perhaps the cheapest places. A diffuse error has none."""
        costs, limits, places = self._comparison.costs, self._comparison.tolerated, self._candidates
        excess = self._faulty.errors.excess(limits)
        goal = _Goal(limits, min(1, excess / _GAIN))
        totals = itertools.accumulate(map(costs.__getitem__, places))
        free = places[: sum(total <= self._spare for total in totals)] if with_cheapest else []
        # A slight error may be chance, and is worth no costly layer.
        most, others = math.inf if excess > GROSS else self._spare, set(places) - set(free)
        stretch = [each for each, cost in costs.items() if each in others and cost <= most]

        def cures(more: list[str]) -> bool:
            return self._curing_scale(free + more, goal) is not None

        stretch = [] if cures([]) else stretch
        while len(layers := [each for each in stretch if costs[each]]) > _FEW:
            middle = stretch.index(layers[len(layers) // 2])
            if not (stretch := next(filter(cures, (stretch[:middle], stretch[middle:])), [])):
                return None
        return self._fewest([each for each in places if each in free + stretch], goal)

    def at_any_cost(self, limits: Errors) -> Cure | None:
        target = min(1, max(CURED, self._faulty.errors.excess(limits) / _GAIN))
        return self._fewest(self._candidates, _Goal(limits, target))

    def _fewest(self, pool: list[str], goal: _Goal) -> Cure | None:
        """The fewest places of ``pool`` that reach the goal, if all of it does."""
        comparison, engine = self._comparison, self._comparison.batch.engine
        if (scale := self._curing_scale(pool, goal)) is None:
            return None
        scales = {frozenset(pool): scale}

        def cures(places: list[str]) -> bool:
            trial = comparison.fitting_trial(engine.plan_with(places), scale)
            scales[frozenset(places)] = trial.result.scale
            return goal.is_reached_by(trial)

        # A fault in one block is often in all, so first each place goes with its likes in others.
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
        sites = [Site(each, comparison.heaviest.get(each)) for each in places]
        return Cure(sites, scales.get(frozenset(places), scale), minimal)

    def _curing_scale(self, places: list[str], goal: _Goal) -> float | None:
        """The scale that suits with these places in fp32, if they reach the goal."""
        if not places:
            return None
        comparison, scale = self._comparison, self._faulty.result.scale
        batch, may_rise = comparison.batch, comparison.scale_may_rise
        plan = batch.engine.plan_with(places)
        trial = comparison.fitting_trial(plan, scale, probe=may_rise)
        if may_rise and trial.result.ok:
            # The huge gradient of one of them may have pushed the scale down.
            higher = min(batch.engine.policy.loss_scale.init, batch.highest_scale(trial.result) / 2)
            trial = comparison.trial(plan, higher) if higher > scale else trial
        return trial.result.scale if goal.is_reached_by(trial) else None


class _Goal(NamedTuple):
    limits: Errors
    share: float  # Of those.

    def is_reached_by(self, trial: Trial) -> bool:
        return trial.errors.excess(self.limits) <= self.share
