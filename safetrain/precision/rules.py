"""What each class of the operator table does with a call.

The table is on where torch.autocast's flag is. Where the flag is off, in backward or under
``autocast(enabled=False)``, nothing is narrowed and only mixed operands are reconciled.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.precision import kernels, operators, torch_private
from safetrain.precision.casting import (
    CASTABLE,
    HALF,
    Args,
    Function,
    Kwargs,
    map_call,
    tensors_in,
    widen,
)
from safetrain.precision.mode import PrecisionMode, Rule
from safetrain.precision.scope import in_fp32, scope

# Scalars outside this range push ordinary values out of fp16's, or vanish beside them.
_SMALL, _LARGE = 2.0**-10, 2.0**14
_is_on = torch.is_autocast_enabled
_is_compiling = torch.compiler.is_dynamo_compiling


@functools.cache
def rules() -> dict[Function, Rule]:
    """The operator table, with each class's name replaced by its function in this module."""
    return {function: globals()[name] for function, name in operators.classes().items()}


# ---- Matmuls


def matmul(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("out") is not None:
        return _into_out(mode, func, args, kwargs)
    if not _is_on(mode.device):
        return kernels.run(func, *_reconciled(args, kwargs))
    fp32 = in_fp32() or (bool(mode.fp32_parameters) and _reads_master(mode, args, kwargs))
    args, kwargs = map_call(widen if fp32 else mode.narrow, args, kwargs)
    if _is_compiling():
        with torch.autocast(mode.device, enabled=False):
            return kernels.run(func, args, kwargs)
    with torch_private.without_autocast():
        result = kernels.run(func, args, kwargs)
    if mode.tallies:
        count = kernels.flops(func, args, kwargs, result)
        mode.tally.total += count
        mode.tally.half += count * (next(tensors_in(result)).dtype is mode.dtype)
    mode.on_matmul(result)
    return result


def attention(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    operands = tuple([kwargs.pop(name) for name in names[:3]])
    if not mode.dropout:
        kwargs["dropout_p"] = 0.0
    mask = kwargs.get("attn_mask")
    if mask is not None and mask.dtype is torch.float32 and _is_on(mode.device) and not in_fp32():
        # A finite mask such as -1e9 must stay finite: a row that is all -inf has no softmax.
        kwargs["attn_mask"] = torch.where(mask.isinf(), mask, mask.clamp(min=_lowest(mode.dtype)))
    return matmul(mode, func, operands, kwargs)


def recurrent(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not mode.dropout:  # Its probability is the only float among the arguments.
        args = tuple(0.0 if type(value) is float else value for value in args)
    return matmul(mode, func, args, kwargs)


_attention_layer = torch_private.opened(F.multi_head_attention_forward)


def attention_layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    with mode:
        return _attention_layer(*args, **kwargs)


def _reads_master(mode: PrecisionMode, args: Args, kwargs: Kwargs) -> bool:
    if _is_compiling():
        return False
    return any(id(tensor) in mode.fp32_parameters for tensor in tensors_in((args, kwargs)))


# ---- Narrow operators


def arithmetic(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if _is_on(mode.device) and (in_fp32() or _needs_range(args, kwargs)):
        return wide(mode, func, args, kwargs)
    return func(*args, **kwargs)


def division(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_divisor(mode, args[1:2])
    return arithmetic(mode, func, args, kwargs)


def _note_divisor(mode: PrecisionMode, found: Args) -> None:
    if _is_compiling() or not (found and type(found[0]) is Tensor and _is_on(mode.device)):
        return
    readable = found[0].dtype in CASTABLE and found[0].layout is torch.strided and found[0].numel()
    if readable and not torch_private.function_transforms_active():
        mode.before_division(found[0])


def _needs_range(args: Args, kwargs: Kwargs) -> bool:
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) in (float, int) and value and not _SMALL <= abs(value) <= _LARGE:
            return abs(value) != float("inf")
        if type(value) is complex:  # Few operators have a complex 16-bit kernel.
            return True
    return len(args) == 2 and args[0] is args[1]


def narrow(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not _is_on(mode.device):
        return func(*args, **kwargs)
    if in_fp32() and not kwargs.get("inplace"):
        return wide(mode, func, args, kwargs)
    return _plainly(mode, func, args, kwargs)


def dropout(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return narrow(mode, func, args, kwargs) if mode.dropout else args[0]


def joining(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("out") is not None or (_is_on(mode.device) and _needs_range((), kwargs)):
        return wide(mode, func, args, kwargs)
    return narrow(mode, func, *_reconciled(args, kwargs))


def batch_norm(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    # Running statistics are fp32 already, and stay the same objects. Frozen gains may not be.
    rest, kwargs = map_call(widen, args[1:], kwargs)
    first = widen(args[0]) if _is_on(mode.device) and in_fp32() else args[0]
    return _plainly(mode, func, (first, *rest), kwargs)


# ---- Wide operators


def wide(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("out") is not None:
        return _into_out(mode, func, args, kwargs)
    if not _is_on(mode.device):
        args, kwargs = _reconciled(args, kwargs)
        return func(*args, **kwargs)
    if not kwargs or (kwargs.get("dtype") is None and not kwargs.get("inplace")):
        args, kwargs = map_call(widen, args, kwargs)
    return _plainly(mode, func, args, kwargs)


def inverting(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_divisor(mode, args[:1])
    return wide(mode, func, args, kwargs)


def accumulating(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    simple = 0 < len(args) <= 2 and kwargs.get("dtype") is None and kwargs.get("out") is None
    if not (simple and _is_on(mode.device)):
        return wide(mode, func, args, kwargs)
    if args[0].dtype in HALF:
        kwargs = {**kwargs, "dtype": torch.float32}
    return _plainly(mode, func, args, kwargs)


def probabilities(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    guarded = not _is_compiling() and _is_on(mode.device) and mode.reads_alarms()
    if guarded and args and args[0].dtype in CASTABLE:
        mode.alarms.append(args[0].detach().sum(dtype=torch.float32))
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
    if narrowed and mode.setup.half_parameters and _is_on(mode.device) and in_fp32():
        return args[0].to(result.device, copy=True)
    return result


def method(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Untouched, but called on the tensor: torch.compile cannot trace the unbound function."""
    return getattr(args[0], func.__name__)(*args[1:], **kwargs)


# ---- In-place operators


def drawing_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if target.dtype not in HALF:
        return func(*args, **kwargs)
    drawn = func(torch.empty_like(target, dtype=torch.float32), *args[1:], **kwargs)
    if func is Tensor.exponential_:  # Gumbel noise takes its logarithm.
        drawn = drawn.clamp(min=torch.finfo(target.dtype).tiny)
    return target.copy_(drawn)


def writing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    sources, kwargs = _cast(args[0].dtype, args[1:], kwargs)
    return editing(mode, func, (args[0], *sources), kwargs)


def masking_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if args[0].dtype in HALF and len(args) == 3 and type(args[2]) in (float, int):
        lowest = _lowest(args[0].dtype)
        if float("-inf") < args[2] < lowest:  # Either hides a score from a softmax.
            args = (args[0], args[1], lowest)
    return func(*args, **kwargs)


def editing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if not _is_compiling() and (target.grad_fn is None or not torch.is_grad_enabled()):
        mode.setup.weights.invalidate(target)
        if not torch_private.function_transforms_active():
            mode.before_edit(target)
    return func(*args, **kwargs)


# ---- Differentiation inside a pass

_backward = torch_private.opened(torch.autograd.backward)
_grad = torch_private.opened(torch.autograd.grad)


def tensor_backward(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    options = dict(kwargs)
    options["grad_tensors"] = options.pop("gradient", None)
    return backward(mode, func, args, options)


def backward(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    run = functools.partial(differentiating, mode, _backward, args, kwargs)
    return mode.differentiate(run, args[0], accumulates=True)


def grad(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    run = functools.partial(differentiating, mode, _grad, args, kwargs)
    return mode.differentiate(run, args[0], accumulates=False)


def run_backward(mode: PrecisionMode, *args: Any, **kwargs: Any) -> None:
    """``torch.autograd.backward`` with the mode on."""
    differentiating(mode, _backward, args, kwargs)


def differentiating(mode: PrecisionMode, engine: Function, args: Args, kwargs: Kwargs) -> Any:
    """Keep the mode on for checkpointing's recomputation and for custom backward functions."""
    with mode, scope(mode.device, mode.dtype, enabled=False, fp32=True):
        return engine(*args, **kwargs)


# ---- Shared steps


def _plainly(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call past torch's own autocast, whose lists differ from device to device."""
    if _is_compiling():
        with torch.autocast(mode.device, enabled=False):
            return func(*args, **kwargs)
    with torch_private.without_autocast():
        return func(*args, **kwargs)


def _reconciled(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments in fp32 if their floating dtypes differ, else as they are."""
    dtypes = set()
    for value in (*args, *kwargs.values()):
        for each in value if type(value) in (list, tuple) else (value,):
            if isinstance(each, Tensor) and each.dtype in CASTABLE:
                dtypes.add(each.dtype)
    return map_call(widen, args, kwargs) if len(dtypes) > 1 else (args, kwargs)


def _into_out(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Give the sources the dtype of ``out=``, which itself must stay the caller's tensor."""
    out = kwargs["out"]
    dtype = next(tensors_in(out)).dtype
    args, kwargs = _cast(dtype, args, {**kwargs, "out": None})
    return _plainly(mode, func, args, {**kwargs, "out": out})


def _cast(dtype: torch.dtype, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    if dtype not in CASTABLE:
        return args, kwargs
    return map_call(
        lambda value: value.to(dtype) if value.dtype in CASTABLE else value, args, kwargs
    )


def _lowest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).min
