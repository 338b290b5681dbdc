"""Rules for the sigmoid, which is either a score or a gate.

A score needs fp32: in fp16 every logit above 8.3 gives 1. A gate, as in squeeze-excite or a
hand-written SiLU, must not widen the activation that it multiplies. So a sigmoid is fp32, and is
rounded when it meets a 16-bit factor.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import autograd, modes
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import is_compiling, is_on
from safetrain.precision.rules.pure import arithmetic
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs

# Storages, so that views count. They outlast a pass, as a checkpoint's recomputation may.
_sigmoids: weakref.WeakSet[Any] = weakref.WeakSet()
_FP32 = torch.float32


def sigmoid(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    logits = args[0] if args else kwargs["input"]
    if logits.dtype not in HALF or not is_on(mode.device):
        return func(*args, **kwargs)
    result = func(logits.float())
    if _is_plain(result):
        _sigmoids.add(result.untyped_storage())
    return result


def multiplication(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs or mode.fp32 or type(args[-1]) is not Tensor or args[0] is args[-1]:
        return arithmetic(mode, func, args, kwargs)
    first, second = args
    if type(first) is not Tensor:
        return arithmetic(mode, func, args, kwargs)
    if first.dtype is _FP32 and second.dtype in HALF:
        first = _gate(mode, first, second)
    elif second.dtype is _FP32 and first.dtype in HALF:
        second = _gate(mode, second, first)
    return func(first, second)


def _gate(mode: PrecisionMode, factor: Tensor, other: Tensor) -> Tensor:
    if not (_is_plain(factor) and factor.untyped_storage() in _sigmoids and is_on(mode.device)):
        return factor
    rounded = factor.to(other.dtype)
    if factor.shape == other.shape:  # As large as an activation, so worth saving only once.
        autograd.save_sigmoid_as(factor, rounded.detach())
    return rounded


def _is_plain(tensor: Tensor) -> bool:
    if is_compiling() or modes.function_transforms_active():
        return False
    return type(tensor) is Tensor and tensor.layout is torch.strided
