"""Rules for operators that write to a tensor, which is never replaced by a copy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetrain.compat import autograd, modes
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.asserting import finite, suspect
from safetrain.precision.rules.calls import INTEGERS, cast, count, is_compiling, masked, plainly
from safetrain.precision.rules.pure import accumulates
from safetrain.runtime.tensors import HALF, MASK, Args, Function, Kwargs, tensors_in, widen_call

_FEW = 2  # Writes, as in `x += bias; x += residual`, before a target may be a running sum.


def drawing_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if target.dtype not in HALF:
        return editing(mode, func, args, kwargs)
    drawn = func(torch.empty_like(target, dtype=torch.float32), *args[1:], **kwargs)
    if func is Tensor.exponential_:  # Gumbel noise takes its logarithm.
        drawn = drawn.clamp(min=torch.finfo(target.dtype).tiny)
    return editing(mode, Tensor.copy_, (target, drawn), {})


def sampling_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    options = {name: finite(mode, value) for name, value in kwargs.items()}
    return editing(mode, func, (args[0], *[finite(mode, each) for each in args[1:]]), options)


def copying(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if args[0].dtype in INTEGERS and len(args) > 1:
        suspect(mode, args[1 if func is Tensor.copy_ else -1])
    return editing(mode, func, args, kwargs)


def writing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    sources, kwargs = cast(args[0].dtype, args[1:], kwargs)
    return copying(mode, func, (args[0], *sources), kwargs)


def putting_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return (summing if accumulates(args, kwargs) else writing)(mode, func, args, kwargs)


def summing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Computed in fp32, and rounded once. In fp16 2,048 + 1 is 2,048, and bf16 stops at 256."""
    target = args[0]
    if target.dtype not in HALF:
        return writing(mode, func, args, kwargs)
    total, (sums, view) = target.float(), _sums_of(mode, target)
    if (earlier := sums.get(view)) is not None:  # It holds wherever nothing else has written.
        total.detach().copy_(earlier.where(earlier.to(target.dtype) == target, total.detach()))
    plainly(mode, func, *widen_call((total, *args[1:]), kwargs))
    sums[view] = total.detach() if view in sums else None  # One sum alone keeps no memory.
    return editing(mode, Tensor.copy_, (target, total), {})


def adding(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if target.dtype not in HALF or target.layout is not torch.strided or target.is_nested:
        return editing(mode, func, args, kwargs)
    source, hidden = args[-1], None
    may_mask = isinstance(source, Tensor) and source.dtype is torch.float32 and not kwargs
    if may_mask and func in _ADDS and target.dtype is torch.float16 and not source.is_sparse:
        hidden = masked(source) & (target > -torch.inf)
    result = (summing if _is_running_sum(mode, target) else editing)(mode, func, args, kwargs)
    if hidden is not None:  # As in fp32, the mask swallows the score and passes its gradient on.
        mode.note_mask(MASK)
        target.detach().masked_fill_(hidden, torch.finfo(target.dtype).min)
    return result


_ADDS = (Tensor.add_, Tensor.__iadd__)


def adding_product(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    running = args[0].dtype in HALF and _is_running_sum(mode, args[0])
    result = (summing if running else writing)(mode, func, args, kwargs)
    count(mode, func, args, kwargs, result)
    return result


def _is_running_sum(mode: PrecisionMode, target: Tensor) -> bool:
    if is_compiling() or (not target.is_inference() and autograd.ordinary_version(target) < _FEW):
        return False
    sums, view = _sums_of(mode, target)
    seen = view in sums
    sums.setdefault(view)
    return seen


def _sums_of(mode: PrecisionMode, target: Tensor) -> tuple[dict[Any, Tensor | None], Any]:
    """The fp32 sums that are kept for a target's storage, and its own key among them."""
    if is_compiling() or type(target) is not Tensor or modes.function_transforms_active():
        return {}, None
    if target.layout is not torch.strided:
        return {}, None
    view = target.storage_offset(), target.shape, target.stride()
    return mode.notes.sums.setdefault(target.untyped_storage(), {}), view


def masking_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if args[0].dtype in HALF and len(args) == 3 and type(args[2]) in (float, int):
        lowest = torch.finfo(args[0].dtype).min
        if float("-inf") < args[2] < lowest:  # Either hides a score from a softmax.
            mode.note_mask(args[2])
            args = (args[0], args[1], lowest)
    return editing(mode, func, args, kwargs)


def editing_each(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_compiling():
        for target in args[0]:
            mode.note_write(target)
    return func(*args, **kwargs)


def editing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if is_compiling():
        return func(*args, **kwargs)
    target = args[0] if args else next(tensors_in(kwargs))  # nn.init passes it by keyword.
    mode.note_write(target)
    result = func(*args, **kwargs)
    if mode.notes.mirrors and target.layout is torch.strided:
        for pair in list(mode.notes.mirrors.items()):
            for written, other in (pair, pair[::-1]):
                if autograd.storage_id(written) == autograd.storage_id(target):
                    mode.note_write(other)
                    other.copy_(written)
    return result


def aliasing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_compiling():
        mode.setup.weights.invalidate(args[0])
    return func(*args, **kwargs)


def pointing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    for hook in () if is_compiling() else mode.hooks["on_pointer"]:
        hook(args[0])
    return func(*args, **kwargs)


def embedding(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("max_norm") is not None and not is_compiling():
        mode.note_write(args[1])
    return func(*args, **kwargs)


def collective(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_compiling():
        for hook in mode.hooks["before_collective"]:
            hook()
        for target in tensors_in(args[:1]):
            mode.note_write(target)
    return func(*args, **kwargs)
