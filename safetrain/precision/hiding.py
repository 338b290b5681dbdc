"""Which calls can turn an overflow into a finite, wrong result.

A trusted evaluation checks only their operands and its own outputs. An unknown operator counts as
one of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from safetrain import emulation
from safetrain.precision import operators
from safetrain.precision.operators import functions
from safetrain.precision.rules.pure import is_ordinary
from safetrain.runtime.tensors import Args, Function

# An inf or a NaN among the operands of these leaves one in the result, at the same place or summed.
PROPAGATING = functions("""
    float to type_as pow __pow__ square sqrt abs mean sum var std norm
    mul __mul__ __rmul__ add __add__ __radd__ sub __sub__
""")
# These keep a +inf or a NaN in sight too, unless they leave its element out whatever its value.
_HARMLESS = PROPAGATING | functions("""
    neg __rsub__ add_ __iadd__ sub_ __isub__ mul_ __imul__ copy_ __setitem__ log sin cos cumsum
    gelu silu mish leaky_relu leaky_relu_ hardswish softmax log_softmax cross_entropy mse_loss
    layer_norm group_norm rms_norm normalize cat concat stack pad where masked_fill masked_fill_
    flip roll tril triu gather index_select repeat repeat_interleave pixel_shuffle interpolate
    max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d
""")
# The rules of the first two leave a flag of their own.
_HARMLESS_CLASSES = {
    *("division", "inverting", "dropout", "batch_norm", "conversion", "embedding", "method"),
    *("aliasing", "attention_layer", "drawing", None),
}
# They hide only -inf, and that is right for a number that is truly below -65,504.
FLOORS = functions("relu relu_ softplus elu exp")
_SATURATING = functions("tanh tanh_ sigmoid sigmoid_ hardtanh hardsigmoid relu6 softsign erf atan")
_CHOOSING = functions("argmax argmin")  # The table leaves them untouched.


def flag_for(func: Function, args: Args) -> Callable[[Tensor], Tensor] | None:
    """If a call may hide an overflow, what gives +inf or NaN for an operand that has one."""
    kind = operators.classes().get(func)
    if kind in ("multiplication", "division") or func is Tensor.mul_:
        # Such a factor brings an overflowed value back to where other operators tell it from inf.
        is_scaled = any(type(each) in (float, int) and not is_ordinary(each) for each in args)
        return _magnitude if is_scaled else None
    if func in FLOORS or func in _SATURATING:
        return _lowest if func in FLOORS else _magnitude
    is_harmless = kind in _HARMLESS_CLASSES or func in _HARMLESS or func in emulation.MATMULS
    return None if is_harmless and func not in _CHOOSING else torch.amax  # -inf may be a mask.


def _magnitude(operand: Tensor) -> Tensor:
    return torch.linalg.vector_norm(operand, math.inf)


def _lowest(operand: Tensor) -> Tensor:
    return -operand.amin()
