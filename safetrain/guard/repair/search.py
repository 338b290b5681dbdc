"""A bounded search for the fewest places that cure a fault."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from safetrain.precision.engine import Engine

# Isolating k places among n takes about k log2(n / k) + 2k trials: this allows four among 250.
MOST_TRIALS = 32


class Cure(NamedTuple):
    places: list[str]
    minimal: bool  # If not, the search has reached its bound.


def cheapest_first(engine: Engine) -> list[str]:
    """The places still in 16 bits. Those with few weights come first, and inner before outer."""

    def cost(place: str) -> tuple[int, float]:
        module = engine.tree.modules.get(place)
        if module is None:
            return 0, math.inf
        weights = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        return weights, sum(1 for _ in module.modules())

    return sorted(engine.half_places(), key=cost)


def smallest_cure(
    cures: Callable[[list[str]], bool], places: Sequence[str], budget: int = MOST_TRIALS
) -> Cure:
    """A subset that cures and has no place to spare, preferring earlier places.

    All of ``places`` together are taken to cure, and none not to. This is Junker's QuickXplain.
    Past its budget of calls it stops narrowing, and returns a cure that is larger than need be.
    """

    def narrow(kept: list[str], candidates: list[str], *, test: bool) -> list[str]:
        nonlocal budget
        budget -= test
        if test and budget >= 0 and cures(kept):
            return []
        if len(candidates) <= 1:
            return candidates
        early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        from_late = narrow(kept + early, late, test=True)
        return narrow(kept + from_late, early, test=bool(from_late)) + from_late

    found = narrow([], list(places), test=False)
    return Cure(found, budget >= 0)
