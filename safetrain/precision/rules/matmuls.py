"""Rules for matmuls, convolutions and RNNs, whose operands become 16-bit."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from safetrain import emulation
from safetrain.compat import modes
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import (
    asks_for_fp32,
    into_out,
    is_compiling,
    is_eager_half_scope,
    is_on,
    reconciled,
)
from safetrain.runtime.tensors import Args, Function, Kwargs, map_call, tensors_in, widen

_FP32 = torch.float32


def matmul(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs and kwargs.get("out") is not None:
        return into_out(mode, func, args, kwargs)
    if not is_on(mode.device):
        return emulation.run(func, *reconciled(args, kwargs))
    fp32 = asks_for_fp32(mode) or _reads_master(mode, args, kwargs)
    args, kwargs = map_call(widen if fp32 else mode.narrow, args, kwargs)
    if is_compiling():
        with torch.autocast(mode.device, enabled=False):
            return emulation.run(func, args, kwargs)
    return _counted(mode, func, args, kwargs)


def layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``matmul``, by a shorter way for the call that ``nn.Linear`` and the convolutions make."""
    if kwargs or len(args) < 3 or not is_eager_half_scope(mode):
        return matmul(mode, func, args, kwargs)
    x, weight, bias = args[:3]
    usual = type(x) is Tensor and type(weight) is Parameter and weight.dtype is _FP32
    usual = usual and (bias is None or (type(bias) is Parameter and bias.dtype is _FP32))
    if not usual or (mode.plan.parameters and _reads_master(mode, (weight, bias), kwargs)):
        return matmul(mode, func, args, kwargs)
    x = x if x.dtype is mode.dtype else mode.narrow(x)
    args = (x, mode.read(weight), None if bias is None else mode.read(bias), *args[3:])
    return _counted(mode, func, args, kwargs)


def _counted(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    with modes.without_autocast():
        result = emulation.run(func, args, kwargs)
    for hook in mode.hooks["on_matmul"]:
        hook(mode, func, args, kwargs, result)
    mode.note_result(result)
    return result


def _reads_master(mode: PrecisionMode, args: Args, kwargs: Kwargs) -> bool:
    if is_compiling() or not mode.plan.parameters:
        return False
    return any(id(tensor) in mode.plan.parameters for tensor in tensors_in((args, kwargs)))
