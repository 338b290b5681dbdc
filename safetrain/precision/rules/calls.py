"""Ways to prepare and make a call, which several rules share."""

from __future__ import annotations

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
    map_call,
    tensors_in,
    widen_call,
)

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


def into_out(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Give the sources the dtype of ``out=``, which itself must stay the caller's tensor."""
    out = kwargs["out"]
    dtype = next(tensors_in(out)).dtype
    args, kwargs = cast(dtype, args, {**kwargs, "out": None})
    return plainly(mode, func, args, {**kwargs, "out": out})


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
