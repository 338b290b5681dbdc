"""Low bits in an optimizer's state dict, which may be loaded before or after the model's."""

from __future__ import annotations

import torch
from torch import Tensor

from safetrain.compact import bits

_KEY = "pending_low_bits"


def saved(high: Tensor) -> dict[str, Tensor]:
    return {"bits": bits.make_room(high), "checksum": _checksum(high)}


def load(high: Tensor, state: dict[str, Tensor]) -> None:
    """They are applied only to the weights with which they were saved, whenever those arrive."""
    if state["bits"].shape != high.shape:
        return
    vars(high.untyped_storage())[_KEY] = state
    if (low := take(high, high)) is not None:
        bits.make_room(high).copy_(low)


def take(high: Tensor, incoming: Tensor) -> Tensor | None:
    """The low bits that have been waiting for these values."""
    attributes = vars(high.untyped_storage())
    if (state := attributes.get(_KEY)) is None or state["bits"].shape != incoming.shape:
        return None
    is_theirs = int(state["checksum"]) == int(_checksum(incoming))
    return attributes.pop(_KEY)["bits"] if is_theirs else None


def forget(high: Tensor) -> None:
    vars(high.untyped_storage()).pop(_KEY, None)


def _checksum(high: Tensor) -> Tensor:
    """A sum of integers wraps around, and so is the same on any device."""
    return high.detach().view(torch.int16).sum(dtype=torch.int32)
