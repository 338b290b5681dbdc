"""The results and operands that can show an overflow, and an observer that flags them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from safetrain import emulation
from safetrain.compat import autograd, modes
from safetrain.precision import hiding, operators
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.operators import operator_name
from safetrain.precision.rules.calls import can_signal, is_eager_half_scope
from safetrain.runtime.tensors import (
    HALF,
    Args,
    Function,
    Kwargs,
    floats_in,
)

# Classes of the table. The inner calls of an attention layer or of a backward pass are checked.
_CANNOT_OVERFLOW = {
    *("activation", "narrow", "masking_in_place", "aliasing", "collective"),
    *("attention_layer", "tensor_backward", "backward", "grad"),
}
_QUESTIONS = {"get", "size", "dim", "numel", "len"}  # Frequent, and they compute nothing.
# Their gates turn an operand that has become inf into a result that is finite and wrong.
RECURRENT = {"lstm", "gru", "rnn_tanh", "lstm_cell", "gru_cell", "rnn_tanh_cell"}
_RECURRENT_FUNCTIONS = operators.functions(" ".join(RECURRENT))
OVERWRITING = {"setitem", "copy_", "index_copy_", "fill_", "zero_"}  # Safe to repeat.


class OverflowFlags(Observer):
    """Leaves a flag for each 16-bit result, so that one read tells whether any has overflowed."""

    def on_start(self) -> None:
        self._has_masks = False  # Whether the code has itself written -inf.

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if func in _RECURRENT_FUNCTIONS and is_eager_half_scope(mode):
            sizes = (each.detach().abs().amax() for each in floats_in(args[:2]))
            mode.signals.overflow_flags.extend(size.to(mode.dtype) for size in sizes)
        if mode.trusted is not None:  # The call's outputs show any overflow that is not hidden.
            given = *args, *kwargs.values()
            self._has_masks |= any(type(each) is float and each == -math.inf for each in given)
            if flag := hiding.flag_for(func, args):
                for each in (each.detach() for each in given if can_signal(mode, each)):
                    is_masked = self._has_masks and each.dtype not in HALF
                    mode.signals.overflow_flags.append(each.amax() if is_masked else flag(each))
            return proceed(func, args, kwargs)
        name = operator_name(func)
        result = proceed(func, args, kwargs)
        if may_overflow(mode, func, name, args):
            for tensor in written_by(func, name, args, result):
                # Elsewhere -inf is a mask.
                order = math.inf if func in emulation.MATMULS else None
                values = tensor.detach()
                size = torch.linalg.vector_norm(values, order) if order else values.amax()
                mode.signals.overflow_flags.append(size)
        return result


def may_overflow(mode: PrecisionMode, func: Function, name: str, args: Args) -> bool:
    if name in _QUESTIONS or name.startswith(("empty", "new_empty")):
        return False
    if not torch.is_autocast_enabled(mode.device) or modes.function_transforms_active():
        return False
    if operators.is_in_place(name):
        target, source = (args[0], args[-1]) if args else (None, None)
        copies = name in OVERWRITING and isinstance(source, Tensor) and source.dtype in HALF
        if not isinstance(target, Tensor) or target.dtype not in HALF or copies:
            return False
    return operators.classes().get(func) not in _CANNOT_OVERFLOW


def written_by(func: Function, name: str, args: Args, result: Any) -> list[Tensor]:
    """The 16-bit tensors that a call has computed: not views, nor inputs handed back."""
    if operators.is_in_place(name):
        return floats_in(args[0])
    known = func in operators.classes()
    return [
        tensor
        for tensor in floats_in(result)
        if tensor.dtype in HALF
        and not (args and tensor is args[0])
        and (known or autograd.base(tensor) is tensor)
    ]
