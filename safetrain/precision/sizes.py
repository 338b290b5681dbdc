"""Tells when a call's shapes or integers are new enough to send it down another branch."""

from __future__ import annotations

import itertools

from torch import Tensor

from safetrain.compat import modes
from safetrain.runtime.tensors import Args, Kwargs, leaves

# A run with fixed shapes has a few: of training, evaluation and sampling, and their last batches.
_MOST_EXACT = 8
_MOST_LEAVES = 64  # More come only in lists of like items, such as a batch's pictures.


class SeenSizes:
    """Lengths that keep changing count as new only when they pass a power of two."""

    def __init__(self) -> None:
        self._exact: set[tuple[tuple[int, ...], ...]] = set()
        self._octaves: set[tuple[int, int]] = set()  # Each with its axis.

    def are_new(self, args: Args, kwargs: Kwargs) -> bool:
        """They count as seen from now on."""
        values = itertools.islice(leaves((*args, *kwargs.values())), _MOST_LEAVES)
        with modes.without_torch_function():
            shapes = tuple(map(_shape, values))
        if shapes in self._exact:
            return False
        octaves = {(axis, (n - 1).bit_length()) for each in shapes for axis, n in enumerate(each)}
        if len(self._exact) >= _MOST_EXACT and octaves <= self._octaves:
            return False
        self._exact.add(shapes)
        self._octaves |= octaves
        return True


def _shape(value: object) -> tuple[int, ...]:
    if isinstance(value, Tensor):
        return () if value.is_nested else value.shape
    return (value,) if isinstance(value, int) else ()
