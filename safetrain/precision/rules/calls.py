"""Ways to prepare and make a call, which several rules share."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import modes
from safetrain.precision.mode import PrecisionMode
from safetrain.runtime.tensors import (
    CASTABLE,
    Args,
    Function,
    Kwargs,
    is_mask,
    map_call,
    widen_call,
)

INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8})
_SIGNALLED = (*CASTABLE, torch.float64)
is_on = torch.is_autocast_enabled
is_compiling = torch.compiler.is_dynamo_compiling


def plainly(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call past torch's own autocast, whose lists differ from device to device."""
    if is_compiling():
        with torch.autocast(mode.device, enabled=False):
            return func(*args, **kwargs)
    with modes.without_autocast():
        return func(*args, **kwargs)


def reconciled(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments in fp32 if their floating dtypes differ, else as they are."""
    dtypes = set()
    for value in (*args, *kwargs.values()):
        for each in value if type(value) in (list, tuple) else (value,):
            if isinstance(each, Tensor) and each.dtype in CASTABLE:
                dtypes.add(each.dtype)
    return widen_call(args, kwargs) if len(dtypes) > 1 else (args, kwargs)


def can_signal(mode: PrecisionMode, value: Any) -> bool:
    """Whether ``value`` holds floats of which a rule may leave a scalar for the verdict."""
    if is_compiling() or type(value) is not Tensor or value.dtype not in _SIGNALLED:
        return False
    dense = value.layout is torch.strided and not (value.is_nested or value.is_meta)
    if not (dense and value.numel() and mode.signals.awaited()):
        return False
    return not modes.function_transforms_active()


def count(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs, result: Any) -> None:
    """Report forward arithmetic that the table has not narrowed, to be counted as such."""
    if not is_compiling() and mode.hooks["on_matmul"] and not mode.in_backward():
        for hook in mode.hooks["on_matmul"]:
            hook(mode, func, args, kwargs, result)


def masked(tensor: Tensor) -> Tensor:
    """Where a constant such as -1e9 hides a score. A row that is all -inf has no softmax."""
    values = tensor.detach()
    return is_mask(values) & (values > -math.inf)


def is_eager_half_scope(mode: PrecisionMode) -> bool:
    """Whether the table is on and narrows, outside compiled code and ``torch.func`` transforms."""
    if is_compiling() or asks_for_fp32(mode):
        return False
    return is_on(mode.device) and not modes.function_transforms_active()


def asks_for_fp32(mode: PrecisionMode) -> bool:
    """Whether the place does, or a ``torch.autocast(dtype=torch.float32)`` block in it."""
    return mode.fp32 or torch.get_autocast_dtype(mode.device) is torch.float32


def cast(dtype: torch.dtype, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if dtype not in CASTABLE:
        return args, kwargs
    return map_call(
        lambda value: value.to(dtype) if value.dtype in CASTABLE else value, args, kwargs
    )
