"""How an operator runs on compact tensors: as a view, as a copy, or on the masters."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compact import bits, callers, copies, saving
from safetrain.compact.masters import (
    Compact,
    Masters,
    as_compact,
    is_compact,
    is_plain_half,
    untouched,
)
from safetrain.compact.posing import raw, stepping
from safetrain.compat import autograd, modes, subclasses
from safetrain.compat.subclasses import without_subclasses
from safetrain.runtime.tensors import (
    HALF,
    Args,
    Function,
    Kwargs,
    map_call,
    map_tensors,
    tensors_in,
)

_BF16 = torch.bfloat16
_CASTS = ("to", "type", "bfloat16")


def viewed(func: Function, args: Args, kwargs: Kwargs) -> Any:
    with without_subclasses():
        result = func(*args, **kwargs)
        is_others = bool(args) and not isinstance(args[0], Compact)  # `x.view_as(weight)`
        is_others = is_others or not ((args and is_compact(args[0])) or _is_the_users())
        return result if is_others else map_tensors(as_compact, result)


def detached(func: Function, args: Args, kwargs: Kwargs) -> Any:
    result = viewed(func, args, kwargs)
    if subclasses.is_making_a_parameter():
        result.__class__ = type(args[0])
    return result


def rearranged(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """It moves values without changing them. If it copies them, the low bits go the same way."""
    with without_subclasses():
        if (
            not (args and is_compact(source := args[0]))
            or (result := func(*args, **kwargs)).dtype is not source.dtype
        ):
            result = None
        elif autograd.storage_id(result) == autograd.storage_id(source):
            return as_compact(result)
        elif (low := bits.low_of(source)) is not None:
            moved = func(low.view(source.dtype), *args[1:], **kwargs)
            bits.make_room(result).copy_(moved.view(torch.int16))
    return on_masters(func, args, kwargs) if result is None else as_compact(result)


def copied(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A cast to bf16 that is meant to round gives what it would of an fp32 weight."""
    narrows = func is Tensor.bfloat16 or any(x is _BF16 for x in (*args, *kwargs.values()))
    if narrows and _is_the_users() and callers.means_to_round():
        with without_subclasses():
            return func(bits.master(args[0]), *args[1:], **kwargs)
    return (on_masters if stepping.get() or func is Tensor.type else rearranged)(func, args, kwargs)


def halved(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """This is how a pass in fp16 reads a weight."""
    result = on_masters(func, args, kwargs)
    with without_subclasses():
        if args[0].dtype is _BF16 and callers.package() == "safetrain":
            saving.note_source(result, args[0])
    return result


def reinterpreted(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``view``, which may be given a dtype and then shows the high half's bits."""
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return raw(func, args, kwargs)
    return viewed(func, args, kwargs)


def shared(func: Function, args: Args, kwargs: Kwargs) -> Any:
    with without_subclasses():
        if is_compact(args[0]):
            bits.make_room(args[0]).share_memory_()
        return func(*args, **kwargs)


def to_numpy(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The array is a copy, so a write to it would be lost."""
    array = on_masters(func, args, kwargs)
    if is_compact(args[0]):
        array.flags.writeable = False
    return array


def like_other_operands(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A product or a comparison with a plain tensor of the weight's dtype is one in that."""
    return (untouched if has_plain_half(args, kwargs) else on_masters)(func, args, kwargs)


def has_plain_half(args: Args, kwargs: Kwargs) -> bool:
    with without_subclasses():
        tensors = list(tensors_in((args, kwargs)))
        ours = [each.dtype for each in tensors if isinstance(each, Compact) and each.dtype in HALF]
        return any(each.dtype in ours and not isinstance(each, Compact) for each in tensors)


def one_by_one(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A foreach operator would otherwise have all the masters at once."""
    if any(isinstance(each, Tensor) and each.dim() for each in args) or not args:
        return on_masters(func, args, kwargs)
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = tuple(x[index : index + 1] if isinstance(x, list | tuple) else x for x in args)
        results += on_masters(func, own, kwargs) or ()
    return args[0] if func.__name__.endswith("_") else tuple(results)


def on_masters(func: Function, args: Args, kwargs: Kwargs) -> Any:
    masters = Masters(has_sparse_gradient=kwargs.get("sparse") is True)
    operands = list(tensors_in((args, kwargs))) if _is_the_users() else []
    with without_subclasses():
        sizes = [each.numel() for each in operands if isinstance(each, Compact)]
        if plain := [x for x in operands if is_plain_half(x) and x.numel() in sizes]:
            copies.adopt_later_ones(plain)
        wide_args, wide_kwargs = map_call(masters.widen, args, kwargs)
    if not masters.pairs:
        return untouched(func, args, kwargs)
    result = func(*wide_args, **wide_kwargs)
    if is_collective := (getattr(func, "__module__", "") or "").startswith("torch.distributed"):
        getattr(result, "wait", bool)()
    # A fused kernel's write, like a collective's, moves no version counter.
    edits = getattr(func, "__name__", "").removesuffix("__").endswith("_")
    with without_subclasses():
        masters.store(wide_args if is_collective else wide_args[:1] if edits else ())
        if masters.are_viewed_by(result):
            return viewed(func, args, kwargs)
        result = masters.originals_of(result)
        is_new = type(result) is Tensor and all(result is not each for each in operands)
        if not (sizes and is_new and result.dim() and result.numel() in (*sizes, sum(sizes))):
            return result
        if result.dtype is torch.float32:
            return as_compact(result)
        is_cast = getattr(func, "__name__", "") in _CASTS and is_plain_half(result)
        return _cast_back(result, args[0], wide_args[0]) if is_cast else result


def _cast_back(result: Tensor, source: Tensor, wide: Tensor) -> Tensor:
    """One to fp16 is meant to round, as for an export, unless it may be for an fp16 average."""
    is_blend = not (is_compact(source) or isinstance(source, nn.Parameter))
    if result.dtype is not _BF16 and not (is_blend and copies.any_in(result.dtype)):
        return result
    bits.store(result, wide.to(result.device))
    as_compact(result)
    copies.adopt_later_ones([])
    return result


def _is_the_users() -> bool:
    """Whether this is code that works on the weights, and no module, optimizer or code of ours."""
    is_inside = stepping.get() or callers.package() == "safetrain"
    return not (is_inside or subclasses.is_calling_a_module() or modes.function_transforms_active())
