"""Reads CPython's own memory, where its functions would make an object for each word."""

import ctypes
import random
from collections.abc import Callable
from typing import Any

# From an address and a size. `ctypes.string_at` does the same through a Python function.
bytes_at: Callable[[int, int], bytes] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t
)(("PyBytes_FromStringAndSize", ctypes.pythonapi))
_WORD = ctypes.sizeof(ctypes.c_void_p)
_TWISTER = random.Random.__mro__[1]  # The C class that has the generator's words.
_GLOBAL_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]


def ids(values: tuple[Any, ...]) -> bytes:
    """The ``id`` of each item of a plain tuple, in one copy and with no loop."""
    return bytes_at(id(values) + tuple.__basicsize__, _WORD * len(values))


def random_state() -> tuple[bytes, float | None]:
    """A value that changes whenever ``random.getstate()`` does."""
    start, end = object.__basicsize__, _TWISTER.__basicsize__
    return bytes_at(id(_GLOBAL_GENERATOR) + start, end - start), _GLOBAL_GENERATOR.gauss_next
