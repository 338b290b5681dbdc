"""Low bits that wait for their weight, and notes of those that have been rounded away.

An optimizer's state dict may be loaded before the model's, and either before the model is wrapped.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.compact import bits, callers
from safetrain.runtime.tensors import HALF
from safetrain.runtime.weak_tables import weak_table

# By a tensor, which outlasts a move to another device, and by its storage, which aliases share.
_waiting = weak_table()
_lost_at = weak_table()
_LOST = (
    "this rounded fp32 or compact weights to 16 bits, and training goes on from the rounded ones; "
    "wrap a model before you load it, and keep a backup with weight.detach().clone()"
)


def saved(high: Tensor, low: Tensor | None = None) -> dict[str, Tensor]:
    return {"bits": bits.make_room(high) if low is None else low, "checksum": _checksum(high)}


def leave(weight: Tensor, state: dict[str, Tensor]) -> None:
    """They are applied only to the values with which they were saved, whenever those arrive."""
    _pop(_lost_at, weight)
    _waiting.update(dict.fromkeys(_keys(weight), state))


def note_loss(tensor: Tensor) -> None:
    """It matters only if these values are trained again."""
    _lost_at.update(dict.fromkeys(_keys(tensor), callers.line()))


def has_lost(tensor: Tensor) -> bool:
    return any(key in _lost_at for key in _keys(tensor))


def report_loss(tensor: Tensor, weight: Tensor) -> None:
    if (line := _pop(_lost_at, tensor)) is not None:
        callers.warn(_LOST, [weight], line)


def take(weight: Tensor, incoming: Tensor) -> Tensor | None:
    """The low bits that have been waiting for these values."""
    state = next(filter(None, map(_waiting.get, _keys(weight))), None)
    if state is None or state["bits"].shape != incoming.shape:
        return None
    if int(state["checksum"]) != int(_checksum(incoming)):
        return None
    low: Tensor = _pop(_waiting, weight)["bits"]
    return low.to(incoming.device)


def claim(weight: Tensor) -> None:
    """Give a weight the low bits that wait for it."""
    data = weight.detach()
    high = data if data.dtype in HALF or not is_awaited(weight) else data.bfloat16()
    if (low := take(weight, high)) is not None:
        (bits.make_room(data).copy_(low) if high is data else data.copy_(bits.join(high, low)))


def is_awaited(weight: Tensor) -> bool:
    return any(key in _waiting for key in _keys(weight))


def forget(weight: Tensor) -> None:
    if _waiting:
        _pop(_waiting, weight)


def forget_loss(tensor: Tensor) -> None:
    if _lost_at:
        _pop(_lost_at, tensor)


def _keys(tensor: Tensor) -> tuple[object, object]:
    return tensor, tensor.untyped_storage()


def _pop(table: WeakIdKeyDictionary, tensor: Tensor) -> Any:
    own, shared = (table.pop(key, None) for key in _keys(tensor))
    return shared if own is None else own


def _checksum(high: Tensor) -> Tensor:
    """A sum of integers wraps around, and so is the same on any device."""
    return high.detach().view(torch.int16).sum(dtype=torch.int32)
