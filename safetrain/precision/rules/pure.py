"""Rules for the other operators that return new tensors: the narrow ones and the wide ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetrain.compat import modes
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import into_out, is_compiling, is_on, plainly, reconciled
from safetrain.runtime.tensors import CASTABLE, HALF, Args, Function, Kwargs, widen, widen_call

# Scalars outside this range push ordinary values out of fp16's, or vanish beside them.
_SMALL, _LARGE = 2.0**-10, 2.0**14

# ---- Narrow operators


def arithmetic(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if (mode.fp32 or _needs_range(args, kwargs)) and is_on(mode.device):
        return wide(mode, func, args, kwargs)
    return func(*args, **kwargs)


def division(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_divisor(mode, args[1:2])
    return arithmetic(mode, func, args, kwargs)


def _note_divisor(mode: PrecisionMode, found: Args) -> None:
    if is_compiling() or not (found and type(found[0]) is Tensor and is_on(mode.device)):
        return
    readable = found[0].dtype in CASTABLE and found[0].layout is torch.strided and found[0].numel()
    if readable and mode.signals.awaited() and not modes.function_transforms_active():
        mode.signals.doubts.append(found[0].detach().abs().amax())


def _needs_range(args: Args, kwargs: Kwargs) -> bool:
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is Tensor:
            continue
        if (kind is float or kind is int) and value and not _SMALL <= abs(value) <= _LARGE:
            return abs(value) != float("inf")
        if kind is complex:  # Few operators have a complex 16-bit kernel.
            return True
    return len(args) == 2 and args[0] is args[1]


def activation(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return narrow(mode, func, args, kwargs) if mode.fp32 else func(*args, **kwargs)


def narrow(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_on(mode.device):
        return func(*args, **kwargs)
    if mode.fp32 and not kwargs.get("inplace"):
        return wide(mode, func, args, kwargs)
    return plainly(mode, func, args, kwargs)


dropout = activation


def joining(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("out") is not None or (is_on(mode.device) and _needs_range((), kwargs)):
        return wide(mode, func, args, kwargs)
    return narrow(mode, func, *reconciled(args, kwargs))


def batch_norm(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    # Running statistics are fp32 already, and stay the same objects. Frozen gains may not be.
    rest, kwargs = widen_call(args[1:], kwargs)
    first = widen(args[0]) if mode.fp32 and is_on(mode.device) else args[0]
    if is_compiling():
        return plainly(mode, func, (first, *rest), kwargs)
    for value in rest if kwargs.get("training", True) else ():
        if type(value) is Tensor and not value.requires_grad:
            mode.note_write(value)
    result = plainly(mode, func, (first, *rest), kwargs)
    mode.note_result(result)
    return result


# ---- Wide operators


def wide(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("out") is not None:
        return into_out(mode, func, args, kwargs)
    if not is_on(mode.device):
        args, kwargs = reconciled(args, kwargs)
        return func(*args, **kwargs)
    if not kwargs or (kwargs.get("dtype") is None and not kwargs.get("inplace")):
        args, kwargs = widen_call(args, kwargs)
    return plainly(mode, func, args, kwargs)


def inverting(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_divisor(mode, args[:1])
    return wide(mode, func, args, kwargs)


def accumulating(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    simple = 0 < len(args) <= 2 and kwargs.get("dtype") is None and kwargs.get("out") is None
    if not (simple and is_on(mode.device)):
        return wide(mode, func, args, kwargs)
    if args[0].dtype in HALF:
        kwargs = {**kwargs, "dtype": torch.float32}
    return plainly(mode, func, args, kwargs)


def probabilities(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    guarded = not is_compiling() and is_on(mode.device) and mode.signals.awaited()
    if guarded and args and args[0].dtype in CASTABLE:
        mode.signals.alarms.append(args[0].detach().sum(dtype=torch.float32).abs())
        args = (args[0].nan_to_num(0.5, 0.5, 0.5), *args[1:])
    return wide(mode, func, args, kwargs)


def drawing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    like = args[0].dtype if args and isinstance(args[0], Tensor) else None
    dtype = kwargs.get("dtype") or like
    if dtype not in HALF or kwargs.get("out") is not None or kwargs.get("requires_grad"):
        return func(*args, **kwargs)
    drawn = func(*args, **{**kwargs, "dtype": torch.float32})
    if func is torch.rand or func is torch.rand_like:  # Rounding must not make it reach 1.
        drawn = drawn.clamp(max=1 - torch.finfo(dtype).eps / 2)
    return drawn.to(dtype)


def conversion(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``x.to(self.weight.dtype)`` means fp32 where the weights are read as fp32."""
    result = func(*args, **kwargs)
    narrowed = result.dtype in HALF and args[0].dtype is torch.float32
    if narrowed and mode.setup.half_parameters and is_on(mode.device) and mode.fp32:
        return args[0].to(result.device, copy=True)
    return result


def to_numpy(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """NumPy has no bf16."""
    tensor = args[0].float() if args[0].dtype is torch.bfloat16 else args[0]
    return func(tensor, *args[1:], **kwargs)


def method(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Untouched, but called on the tensor: torch.compile cannot trace the unbound function."""
    return getattr(args[0], func.__name__)(*args[1:], **kwargs)
