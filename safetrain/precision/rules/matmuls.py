"""Rules for matmuls, convolutions and RNNs, whose operands become 16-bit."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from safetrain import emulation
from safetrain.compact.saving import masters_joined_again
from safetrain.compat import autograd, modes, tf32
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import (
    asks_for_fp32,
    count,
    is_compiling,
    is_eager_half_scope,
    is_on,
    reconciled,
)
from safetrain.runtime.tensors import (
    FLOAT8,
    Args,
    Function,
    Kwargs,
    is_packed,
    map_call,
    tensors_in,
    widen,
    widen_call,
)

_FP32 = torch.float32


def matmul(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_on(mode.device):
        args, kwargs = reconciled(args, kwargs)
        result = emulation.run(func, args, kwargs)
        count(mode, func, args, kwargs, result)
        return result
    if asks_for_fp32(mode) or _reads_master(mode, args, kwargs):
        args, kwargs = map_call(_in_fp32, args, kwargs)
        if is_compiling() or not mode.setup.half_parameters:
            return _in_true_fp32(mode, func, args, kwargs)
        with masters_joined_again((args, kwargs)):
            return _in_true_fp32(mode, func, args, kwargs)
    args, kwargs = map_call(lambda each: _in_16_bits(mode, each), args, kwargs)
    if is_compiling() or not (mode.setup.half_parameters and mode.dtype is torch.float16):
        return (_traced if is_compiling() else _counted)(mode, func, args, kwargs)
    with masters_joined_again((args, kwargs)):
        return _counted(mode, func, args, kwargs)


def _in_fp32(tensor: Tensor) -> Tensor:
    tensor = tensor.dequantize() if is_packed(tensor) else tensor
    return tensor.float() if tensor.dtype in FLOAT8 else widen(tensor)


def _in_16_bits(mode: PrecisionMode, tensor: Tensor) -> Tensor:
    """A quantised weight ignores casts. In its own dtype it has a kernel of its own."""
    if is_packed(tensor):
        is_native = is_compiling() or emulation.has_native(mode.device, mode.dtype)
        return (
            tensor
            if tensor.dtype is mode.dtype and is_native
            else tensor.dequantize().to(mode.dtype)
        )
    return tensor.to(mode.dtype) if tensor.dtype in FLOAT8 else mode.narrow(tensor)


def recurrent(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """cuDNN reads a layer's weights from one flat buffer, or warns and makes one at each call."""
    if len(args) > 3 and is_eager_half_scope(mode):
        mode.setup.weights.lay_out_alike(args[2] if isinstance(args[3], int) else args[3])
    return matmul(mode, func, args, kwargs)


def grouped(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Its kernels want rows and ragged groups in multiples of 16 bytes, so some fit only fp32."""
    steps = [*args[0].stride(), *args[1].stride(), *args[1].shape[-2:]]
    fits = args[1].dim() == 3 and all(step == 1 or step % 8 == 0 for step in steps)
    if (fits and kwargs.get("out_dtype") is None) or not is_on(mode.device):
        return matmul(mode, func, args, kwargs)
    return _in_true_fp32(mode, func, *widen_call(args, kwargs))


def layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``matmul``, by a shorter way for the call that ``nn.Linear`` and the convolutions make."""
    if kwargs or len(args) < 3 or not is_eager_half_scope(mode):
        return matmul(mode, func, args, kwargs)
    x, weight, bias = args[:3]
    usual = type(x) is Tensor and type(weight) is Parameter
    usual = usual and ((stored := weight.dtype) is _FP32 or stored is mode.dtype)
    usual = usual and (bias is None or (type(bias) is Parameter and bias.dtype is stored))
    if not usual or (mode.plan.parameters and _reads_master(mode, (weight, bias), kwargs)):
        return matmul(mode, func, args, kwargs)
    x = x if x.dtype is mode.dtype else mode.narrow(x)
    if stored is _FP32:
        weight, bias = mode.read(weight), None if bias is None else mode.read(bias)
    args = (x, weight, bias, *args[3:])
    if mode.hooks["on_matmul"] or not emulation.has_native(mode.device, mode.dtype):
        return _counted(mode, func, args, kwargs)
    with modes.without_autocast():  # A block of the model's own may name another dtype.
        result = func(*args)
    for hook in mode.hooks["on_result"]:
        hook(result)
    return result


def _traced(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    with torch.autocast(mode.device, enabled=False):
        return emulation.run(func, args, kwargs)


def _in_true_fp32(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Not in TF32, which has no more bits than fp16, and in backward too."""
    if is_compiling():
        return _traced(mode, func, args, kwargs)
    if not torch.is_grad_enabled():
        autograd.keep_custom_backward_from_autocast()
    kind = "conv" if "conv" in func.__name__ else "rnn" if func in emulation.RECURRENT else "matmul"
    backend = "cuda" if mode.device == "cuda" else "mkldnn"
    if not tf32.may_round(backend, kind):
        return _counted(mode, func, args, kwargs)
    tf32.hold(backend)
    try:
        result = _counted(mode, func, args, kwargs)
    finally:
        tf32.release()
    for node in _nodes_between((args, kwargs), result):
        node.register_prehook(lambda _: tf32.hold(backend))
        node.register_hook(lambda *_: tf32.release())
    return result


def _nodes_between(operands: Any, result: Any) -> set[Any]:
    """The autograd nodes that one call has made."""
    older = {None, *(each.grad_fn for each in tensors_in(operands))}
    nodes = set()
    pending: list[Any] = [each.grad_fn for each in tensors_in(result)]
    for node in pending:
        if not (node in older or node in nodes or type(node) is autograd.LeafNode):
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes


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
