"""Rules for matmuls, convolutions, attention and RNNs, whose operands become 16-bit."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from safetrain.precision import kernels, torch_private
from safetrain.precision.casting import (
    Args,
    Function,
    Kwargs,
    map_call,
    tensors_in,
    widen,
)
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.steps import into_out, is_compiling, is_on, reconciled
from safetrain.precision.scope import in_fp32

_FP32 = torch.float32


def matmul(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("out") is not None:
        return into_out(mode, func, args, kwargs)
    if not is_on(mode.device):
        return kernels.run(func, *reconciled(args, kwargs))
    fp32 = in_fp32() or (bool(mode.fp32_parameters) and _reads_master(mode, args, kwargs))
    args, kwargs = map_call(widen if fp32 else mode.narrow, args, kwargs)
    if is_compiling():
        with torch.autocast(mode.device, enabled=False):
            return kernels.run(func, args, kwargs)
    return _counted(mode, func, args, kwargs)


def layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``matmul``, by a shorter way for the call that ``nn.Linear`` and the convolutions make."""
    if kwargs or len(args) < 3 or not _is_routine(mode):
        return matmul(mode, func, args, kwargs)
    x, weight, bias = args[:3]
    usual = type(x) is Tensor and type(weight) is Parameter and weight.dtype is _FP32
    usual = usual and (bias is None or (type(bias) is Parameter and bias.dtype is _FP32))
    if not usual or (mode.fp32_parameters and _reads_master(mode, (weight, bias), kwargs)):
        return matmul(mode, func, args, kwargs)
    x = x if x.dtype is mode.dtype else mode.narrow(x)
    args = (x, mode.read(weight), None if bias is None else mode.read(bias), *args[3:])
    return _counted(mode, func, args, kwargs)


def _counted(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    with torch_private.without_autocast():
        result = kernels.run(func, args, kwargs)
    if mode.tallies:
        count = kernels.flops(func, args, kwargs, result)
        mode.tally.total += count
        mode.tally.half += count * (next(tensors_in(result)).dtype is mode.dtype)
    mode.on_matmul(result)
    return result


def _is_routine(mode: PrecisionMode) -> bool:
    """Whether this is eager code in a 16-bit scope, outside any ``torch.func`` transform."""
    if is_compiling() or in_fp32():
        return False
    return is_on(mode.device) and not torch_private.function_transforms_active()


def attention(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    operands = tuple([kwargs.pop(name) for name in names[:3]])
    if not mode.dropout:
        kwargs["dropout_p"] = 0.0
    mask = kwargs.get("attn_mask")
    if mask is not None and is_on(mode.device) and not in_fp32():
        kwargs["attn_mask"] = _kept_finite(mask, mode.dtype)
    return matmul(mode, func, operands, kwargs)


def _kept_finite(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask such as -1e9 must stay finite in 16 bits: a row that is all -inf has no softmax."""
    if mask.dtype is not torch.float32:
        return mask
    return torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min))


def recurrent(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not mode.dropout:  # Its probability is the only float among the arguments.
        args = tuple(0.0 if type(value) is float else value for value in args)
    return matmul(mode, func, args, kwargs)


_attention_layer = torch_private.opened(F.multi_head_attention_forward)


def attention_layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if _is_plain_attention(mode, args, kwargs):
        return _whole_attention_layer(mode, func, args, kwargs)
    with mode:
        return _attention_layer(*args, **kwargs)


def _is_plain_attention(mode: PrecisionMode, args: Args, kwargs: Kwargs) -> bool:
    """Whether the layer is only projections and fused attention, and none need be watched."""
    if not (
        _is_routine(mode) and mode.is_carefree() and kernels.has_native(mode.device, mode.dtype)
    ):
        return False
    if kwargs["need_weights"] or kwargs["use_separate_proj_weight"] or args[7] is not None:
        return False
    if any(kwargs[name] is not None for name in ("key_padding_mask", "static_k", "static_v")):
        return False
    weights = args[5], args[6], args[11], args[12]
    return mode.fp32_parameters.isdisjoint(map(id, weights)) and not args[0].is_nested


def _whole_attention_layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The same arithmetic as through the table, which its forty views and questions are spared."""
    narrowed: dict[int, Tensor] = {}  # The layer asks whether `query is key`.
    for value in args:
        if isinstance(value, Tensor) and id(value) not in narrowed:
            narrowed[id(value)] = mode.narrow(value)
    if (mask := kwargs["attn_mask"]) is not None:
        kwargs = {**kwargs, "attn_mask": mode.narrow(_kept_finite(mask, mode.dtype))}
    with torch_private.without_autocast():
        result = func(*[narrowed.get(id(value), value) for value in args], **kwargs)
    mode.on_matmul(result)
    return result


def _reads_master(mode: PrecisionMode, args: Args, kwargs: Kwargs) -> bool:
    if is_compiling():
        return False
    return any(id(tensor) in mode.fp32_parameters for tensor in tensors_in((args, kwargs)))
