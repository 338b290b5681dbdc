"""State as tensors and plain containers, which load without unpickling any code."""

import collections
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from safetrain.errors import ConfigError

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype)
_ARRAY, _BYTES = "__ndarray__", "__bytes__"


def encode(state: Any, where: str, tensor: Callable[[torch.Tensor, str], Any] | None = None) -> Any:
    """``state`` ready for ``torch.save``; ``tensor`` may stand something else in for a tensor."""
    if isinstance(state, torch.Tensor):
        return tensor(state.detach(), where) if tensor else state.detach().cpu()
    if isinstance(state, np.ndarray | np.generic) and not state.dtype.hasobject:
        shape = state.shape if isinstance(state, np.ndarray) else None
        return {_ARRAY: np.lib.format.dtype_to_descr(state.dtype), "shape": shape, **_raw(state)}
    if isinstance(state, bytes):
        return _raw(np.frombuffer(state, np.uint8))
    if type(state) in _PLAIN:
        return state
    if isinstance(state, list | tuple):
        items = [encode(item, f"{where}.{index}", tensor) for index, item in enumerate(state)]
        return items if isinstance(state, list) else tuple(items)
    if isinstance(state, Mapping):
        entries = {_key(key, where): encode(state[key], f"{where}.{key}", tensor) for key in state}
        return collections.Counter(entries) if isinstance(state, collections.Counter) else entries
    raise ConfigError(
        f"cannot save {where}, of type {type(state).__name__}; use tensors, NumPy arrays, "
        "numbers, text, lists and dicts"
    )


def _raw(array: np.ndarray | np.generic) -> dict[str, torch.Tensor]:
    flat = np.require(array, requirements=["C", "W", "E"]).reshape(-1)
    return {_BYTES: torch.from_numpy(flat.view(np.uint8))}


def _key(key: Any, where: str) -> Any:
    if isinstance(key, tuple):
        return tuple(_key(part, where) for part in key)
    plain = key.item() if isinstance(key, np.generic) else key
    if type(plain) not in _PLAIN:
        raise ConfigError(f"cannot save {where}: its key {key!r} is not a number or text")
    return plain


def transform(state: Any, replace: Callable[[Any], Any]) -> Any:
    """``state`` with ``replace`` applied to every part of it, the innermost first."""
    if type(state) is dict:
        state = {key: transform(value, replace) for key, value in state.items()}
    elif isinstance(state, list | tuple):
        state = type(state)(transform(item, replace) for item in state)
    return replace(state)


def _decode(part: Any) -> Any:
    if not (isinstance(part, dict) and _BYTES in part):
        return part
    raw = part[_BYTES].numpy()
    if _ARRAY not in part:
        return raw.tobytes()
    dtype = np.lib.format.descr_to_dtype(part[_ARRAY])
    array = raw.view(dtype) if raw.size else np.empty(0, dtype)
    return array[0] if part["shape"] is None else array.reshape(part["shape"])


def load(file: Path | BinaryIO) -> Any:
    """The state whose encoding ``torch.save`` wrote, on the CPU."""
    return transform(torch.load(file, map_location="cpu", weights_only=True), _decode)
