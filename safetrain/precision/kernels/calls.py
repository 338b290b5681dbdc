"""Reading and rewriting the tensors of a call, wherever they are among its arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safetrain.precision.kernels.hardware import HALF_DTYPES

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dicts, in the order that ``mapped`` visits them."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        return tensors_in(list(value.values()))
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def mapped(change: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """``value`` with ``change`` applied to each instance of ``kind`` in it."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, item, kind) for key, item in value.items()}
    if isinstance(value, list):
        return [mapped(change, item, kind) for item in value]
    if isinstance(value, tuple):
        return tuple(mapped(change, item, kind) for item in value)
    return value


def argument(args: Args, kwargs: Kwargs, position: int, name: str, default: Any = None) -> Any:
    """An argument that may have been given by position or by keyword."""
    return args[position] if position < len(args) else kwargs.get(name, default)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def call_widened(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    """Widen, call and round with ordinary operators, which would save the wide operands."""
    result = func(*mapped(widened, args), **mapped(widened, kwargs))
    return mapped(lambda x: x.to(dtype) if x.dtype is torch.float32 else x, result)
