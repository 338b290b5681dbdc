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

from safetrain.compat import autograd
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import is_eager_half_scope, is_on
from safetrain.precision.rules.pure import arithmetic
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, widen_call

# Storages, so that views count. They outlast a pass, as a checkpoint's recomputation may.
_sigmoids: weakref.WeakSet[Any] = weakref.WeakSet()
_FP32 = torch.float32


def sigmoid(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    logits = args[0] if args else kwargs["input"]
    if logits.dtype not in HALF or not is_on(mode.device):
        return func(*args, **kwargs)
    args, kwargs = widen_call(args, kwargs)
    result = func(*args, **kwargs)
    if is_eager_half_scope(mode) and _is_plain(result):
        _sigmoids.add(result.untyped_storage())
    return result


def multiplication(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    pair = len(args) == 2 and type(args[1]) is Tensor and type(args[0]) is Tensor
    if pair and args[0].dtype is not args[1].dtype and is_eager_half_scope(mode):
        args = _gate(*args), _gate(*args[::-1])
    return arithmetic(mode, func, args, kwargs)


def _gate(factor: Tensor, other: Tensor) -> Tensor:
    mixed = factor.dtype is _FP32 and other.dtype in HALF
    if not (mixed and _is_plain(factor) and factor.untyped_storage() in _sigmoids):
        return factor
    rounded = factor.to(other.dtype)
    if factor.shape == other.shape:  # As large as an activation, so worth saving only once.
        autograd.save_sigmoid_as(factor, rounded.detach())
    return rounded


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout is torch.strided
