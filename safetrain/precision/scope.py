"""Whether the running code is in a 16-bit or an fp32 scope.

Activation checkpointing recomputes a function outside the modules that called it, and restores
only torch.autocast's state. So the scope is kept there. The ``enabled`` flag switches the operator
table on, as it does torch's own. The flag of torch's weight cache, which has no other use here
because the 16-bit copy replaces that cache, is set in an fp32 scope.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch

in_fp32 = torch.is_autocast_cache_enabled
NOTHING = contextlib.nullcontext()


class Scope:
    """Sets autocast's state for a block, at a fraction of the cost of ``torch.autocast``."""

    __slots__ = ("_before", "_device", "_state")

    def __init__(self, device: str, dtype: torch.dtype, *, enabled: bool, fp32: bool) -> None:
        self._device = device
        self._state = (enabled, dtype, fp32)

    def __enter__(self) -> None:
        device = self._device
        enabled, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        self._before = (enabled, dtype, in_fp32())
        self._set(*self._state)

    def __exit__(self, *exception: object) -> None:
        self._set(*self._before)

    def _set(self, enabled: bool, dtype: torch.dtype, fp32: bool) -> None:
        torch.set_autocast_enabled(self._device, enabled)
        torch.set_autocast_dtype(self._device, dtype)
        torch.set_autocast_cache_enabled(fp32)


def scope(device: str, dtype: torch.dtype, *, enabled: bool = True, fp32: bool = False) -> Any:
    """A context manager for a scope, in the form that eager or compiled code needs."""
    if torch.compiler.is_dynamo_compiling():
        return torch.autocast(device, dtype, enabled=enabled, cache_enabled=fp32)
    return Scope(device, dtype, enabled=enabled, fp32=fp32)
