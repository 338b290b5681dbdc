"""Rules for the other operators that return new tensors: the narrow ones and the wide ones."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import (
    can_signal,
    count,
    is_compiling,
    is_on,
    plainly,
    reconciled,
)
from safetrain.runtime.tensors import HALF, MASK, Args, Function, Kwargs, widen, widen_call

# Scalars outside this range push ordinary values out of fp16's, or vanish beside them.
_SMALL, _LARGE = 2.0**-10, 2.0**14
_DTYPES_LOWEST = -1e38  # Code that masks with finfo(dtype).min minds its dtypes itself.

# ---- Narrow operators


def arithmetic(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if (needs_range(mode, args, kwargs) or mode.fp32) and is_on(mode.device):
        return wide(mode, func, args, kwargs)
    return func(*args, **kwargs)


def division(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_divisor(mode, args[1:2])
    return arithmetic(mode, func, args, kwargs)


def _note_divisor(mode: PrecisionMode, found: Args) -> None:
    if found and can_signal(mode, found[0]) and is_on(mode.device):
        mode.signals.overflow_flags.append(torch.linalg.vector_norm(found[0].detach(), math.inf))


def is_ordinary(number: Any) -> bool:
    return not number or _SMALL <= abs(number) <= _LARGE


def needs_range(mode: PrecisionMode, args: Args, kwargs: Kwargs) -> bool:
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is Tensor:
            continue
        is_number = kind is float or kind is int or (not is_compiling() and isinstance(value, Real))
        if is_number and not is_ordinary(value):
            if _DTYPES_LOWEST < value <= MASK and not is_compiling():
                mode.notes.masks = True
            return abs(value) != float("inf")
        if kind is complex:  # Few operators have a complex 16-bit kernel.
            return True
    return len(args) == 2 and args[0] is args[1]


def activation(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return narrow(mode, func, args, kwargs) if mode.fp32 else func(*args, **kwargs)


def narrow(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_on(mode.device):
        return func(*args, **kwargs)
    # The backward of a cast refuses a sparse gradient.
    if mode.fp32 and not (kwargs.get("inplace") or kwargs.get("sparse")):
        return wide(mode, func, args, kwargs)
    return plainly(mode, func, args, kwargs)


dropout = activation


def joining(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and is_on(mode.device) and needs_range(mode, (), kwargs):
        return wide(mode, func, args, kwargs)
    return narrow(mode, func, *reconciled(args, kwargs))


def repeating(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """With a tensor of repeats, backward is a sum in place, which would stop growing."""
    alike = isinstance(args[1] if len(args) > 1 else kwargs.get("repeats"), int)
    return (narrow if alike else wide)(mode, func, args, kwargs)


def batch_norm(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Gains and running statistics are read in fp32, and what is written to those is kept."""
    widens = (mode.fp32 or func in _INSTANCE_NORMS) and is_on(mode.device)
    rest, options = widen_call(args[1:], kwargs)
    eager, copies = not is_compiling(), []
    if kwargs.get("training", True):
        for name, position in _STATISTICS[int(func is F.batch_norm or func is F.instance_norm)]:
            given = args[position] if args[position:] else kwargs.get(name)
            if given is not None and eager:
                mode.note_write(given)
            if given is not None and given.dtype in HALF:
                copies.append((given, rest[position - 1] if args[position:] else options[name]))
    result = plainly(mode, func, (widen(args[0]) if widens else args[0], *rest), options)
    for given, copy in copies:
        given.data.copy_(copy.detach())
    if eager:
        mode.note_result(result)
    return result


_INSTANCE_NORMS = {F.instance_norm, torch.instance_norm}
# Their positions in torch's functions, and in those of torch.nn.functional.
_STATISTICS = (
    (("running_mean", 3), ("running_var", 4)),
    (("running_mean", 1), ("running_var", 2)),
)

# ---- Wide operators


def wide(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("inplace") and args[0].dtype in HALF:
        return args[0].copy_(plainly(mode, func, *widen_call(args, kwargs)))
    if not is_on(mode.device):
        args, kwargs = reconciled(args, kwargs)
        return func(*args, **kwargs)
    if not kwargs or kwargs.get("dtype") is None:
        args, kwargs = widen_call(args, kwargs)
    return plainly(mode, func, args, kwargs)


def contracting(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    result = wide(mode, func, args, kwargs)
    count(mode, func, args, kwargs, result)
    return result


def putting(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return (wide if accumulates(args, kwargs) else joining)(mode, func, args, kwargs)


def accumulates(args: Args, kwargs: Kwargs) -> bool:
    """Of a call of ``index_put``, ``put`` or ``scatter``."""
    return bool(kwargs.get("accumulate") or kwargs.get("reduce")) or args[-1] is True


def inverting(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_divisor(mode, args[:1])
    return wide(mode, func, args, kwargs)


def accumulating(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    simple = 0 < len(args) <= 2 and kwargs.get("dtype") is None
    if not (simple and is_on(mode.device)):
        return wide(mode, func, args, kwargs)
    if args[0].dtype in HALF:
        kwargs = {**kwargs, "dtype": torch.float32}
    return plainly(mode, func, args, kwargs)


def drawing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    like = args[0].dtype if args and isinstance(args[0], Tensor) else None
    dtype = kwargs.get("dtype") or like
    if dtype not in HALF or kwargs.get("out") is not None or kwargs.get("requires_grad"):
        return func(*args, **kwargs)
    drawn = func(*args, **{**kwargs, "dtype": torch.float32})
    if func is torch.rand or func is torch.rand_like:  # Rounding must not make it reach 1.
        drawn = drawn.clamp(max=1 - torch.finfo(dtype).eps / 2)
    return drawn.to(dtype)
