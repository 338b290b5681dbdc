"""Reads CPython's own memory, where its functions would make an object for each word."""

import ctypes
import random
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_TWISTER = random.Random.__mro__[1]  # The C class that has the generator's words.
_GLOBAL_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]


def ids(values: tuple[Any, ...]) -> bytes:
    """The ``id`` of each item of a plain tuple, ten times as fast as ``map`` gives them."""
    return ctypes.string_at(id(values) + tuple.__basicsize__, _WORD * len(values))


def random_state() -> tuple[bytes, float | None]:
    """A value that changes whenever ``random.getstate()`` does."""
    start, end = object.__basicsize__, _TWISTER.__basicsize__
    words = ctypes.string_at(id(_GLOBAL_GENERATOR) + start, end - start)
    return words, _GLOBAL_GENERATOR.gauss_next
