"""What the caller's ``torch.autocast`` blocks say of a call."""

from __future__ import annotations

from contextvars import ContextVar

import torch

from safetrain.compat import modes
from safetrain.runtime.tensors import HALF, Function

# The dtype that each open block stands for, where torch's own state no longer shows it.
asked: ContextVar[tuple[torch.dtype | None, ...]] = ContextVar("asked", default=(None,))


def chosen_dtype(device: str, forwards: list[Function]) -> torch.dtype | None:
    """That of the 16-bit block around the caller, or else around a forward, as accelerate's."""
    own = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    found = own, asked.get()[-1], *map(modes.decorating_autocast, forwards)
    return next((each for each in found if each in HALF), None)


def is_kept_in_fp32() -> bool:
    """Whether the caller has switched autocast off here."""
    return asked.get()[-1] is torch.float32
