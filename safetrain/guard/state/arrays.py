"""Copies NumPy's arrays and the state of generators, since nothing shows a write to them."""

from __future__ import annotations

import random
from typing import Any

import torch

from safetrain.guard.state.reach import LONGEST_COPIED


class DataSet:
    """A model's small arrays, if together they are a large one. A hash tells if they change."""

    def __init__(self, arrays: list[Any]) -> None:
        self.arrays, self.is_constant = arrays, False
        self._hashes: set[int] | None = None

    def copy(self) -> list[tuple[Any, Any]]:
        """Each with its state. They are constant if this is, and has always been, the same."""
        states = list(map(state_of, self.arrays))
        if self._hashes is None:  # The walk that has found them may not be kept.
            self._hashes = set()
        elif len(self._hashes) < 2:
            self.is_constant = (found := hash(tuple(states))) in self._hashes
            self._hashes.add(found)
        return list(zip(self.arrays, states, strict=True))


def state_of(value: Any) -> Any:
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator) or hasattr(value, "get_state"):
        return value.get_state()
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    return value.tobytes() if is_small_array(value) else None


def set_state(value: Any, state: Any) -> None:
    if isinstance(value, random.Random):
        value.setstate(state)
    elif hasattr(value, "set_state"):
        value.set_state(state)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = state
    elif state is not None and value.tobytes() != state:
        value[...] = type(value)(value.shape, value.dtype, state)


def is_small_array(array: Any) -> bool:
    plain = type(array).__name__ == "ndarray" and not array.dtype.hasobject
    return plain and array.flags.writeable and array.size <= LONGEST_COPIED
