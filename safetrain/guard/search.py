"""Bounded searches: for the highest loss scale that works, and for the fewest places that cure."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from safetrain.precision.engine import Engine

_PASSES_PER_LEVEL = 12  # Enough to isolate about ten places.


def highest_scale(works: Callable[[float], bool], low: float, failing: float) -> float | None:
    """The highest ``failing / 2**k`` that works, or None if not even ``low`` does."""
    if low >= failing or not works(low):
        return None
    too_few, enough = 0, math.ceil(math.log2(failing / low))
    while enough - too_few > 1:
        halvings = (too_few + enough) // 2
        if works(failing / 2**halvings):
            enough = halvings
        else:
            too_few = halvings
    return max(low, failing / 2**enough)


def cheapest_first(engine: Engine) -> list[str]:
    """The places still in 16 bits. Those with few weights come first, and inner before outer."""

    def cost(place: str) -> tuple[int, float]:
        module = engine.tree.modules.get(place)
        if module is None:
            return 0, math.inf
        weights = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        return weights, sum(1 for _ in module.modules())

    return sorted(engine.half_places(), key=cost)


def smallest_cure(cures: Callable[[list[str]], bool], places: Sequence[str]) -> list[str]:
    """A subset that cures and has no place to spare, preferring earlier places.

    All of ``places`` together are taken to cure, and none not to. This is Junker's QuickXplain.
    Past its budget of calls it stops narrowing, and returns a cure that is larger than need be.
    """
    budget = _PASSES_PER_LEVEL * max(1, len(places).bit_length())

    def narrow(kept: list[str], candidates: list[str], *, test: bool) -> list[str]:
        nonlocal budget
        if test and budget > 0:
            budget -= 1
            if cures(kept):
                return []
        if len(candidates) <= 1:
            return candidates
        early, late = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        from_late = narrow(kept + early, late, test=True)
        return narrow(kept + from_late, early, test=bool(from_late)) + from_late

    return narrow([], list(places), test=False)
