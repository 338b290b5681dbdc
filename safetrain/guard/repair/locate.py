"""Finds the operator at which a value left the 16-bit range, and repairs it on the spot."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safetrain import emulation
from safetrain.compat import autograd, modes
from safetrain.precision import hiding, operators
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.rules.calls import can_signal, is_eager_half_scope
from safetrain.precision.scope import call_in_scope, running_place
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import (
    HALF,
    Args,
    Function,
    Kwargs,
    floats_in,
    largest_finite,
    widen_call,
)

# Classes of the table. The inner calls of an attention layer or of a backward pass are checked.
_CANNOT_OVERFLOW = {
    *("activation", "narrow", "masking_in_place", "aliasing", "collective"),
    *("attention_layer", "tensor_backward", "backward", "grad"),
}
_QUESTIONS = {"get", "size", "dim", "numel", "len"}  # Frequent, and they compute nothing.
# Their gates turn an operand that has become inf into a result that is finite and wrong.
_RECURRENT = {"lstm", "gru", "rnn_tanh", "lstm_cell", "gru_cell", "rnn_tanh_cell"}
_RECURRENT_FUNCTIONS = operators.functions(" ".join(_RECURRENT))
_OVERWRITING = {"setitem", "copy_", "index_copy_", "fill_", "zero_"}  # Safe to repeat.


@dataclass(frozen=True)
class Site:
    """An operator in a place, and the largest magnitude that it has in fp32."""

    place: str
    operator: str | None = None
    magnitude: float | None = None
    in_backward: bool = False
    error: str | None = None  # What it raises in 16 bits, if it does.


def operator_name(func: Function) -> str:
    name = getattr(func, "__name__", str(func))
    return name.strip("_") if name.endswith("__") else name


def quoted(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


class Watch(Observer):
    """Leaves a doubt for each 16-bit result, so that one read tells whether any has overflowed."""

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if func in _RECURRENT_FUNCTIONS and is_eager_half_scope(mode):
            sizes = (each.detach().abs().amax() for each in floats_in(args[:2]))
            mode.signals.doubts.extend(size.to(mode.dtype) for size in sizes)
        if mode.trusted is not None:  # The call's outputs show any overflow that is not hidden.
            if flag := hiding.flag_for(func, args):
                operands = (each for each in (*args, *kwargs.values()) if can_signal(mode, each))
                mode.signals.doubts += [flag(each.detach()) for each in operands]
            return proceed(func, args, kwargs)
        name = operator_name(func)
        result = proceed(func, args, kwargs)
        if _may_overflow(mode, func, name, args):
            for tensor in _written(func, name, args, result):
                # Elsewhere -inf is a mask.
                order = math.inf if func in emulation.MATMULS else None
                values = tensor.detach()
                size = torch.linalg.vector_norm(values, order) if order else values.amax()
                mode.signals.doubts.append(size)
        return result


class Checker(Observer):
    """Reads each 16-bit result at once. If ``repairs(site)``, one that failed is redone in fp32.

    An operator has overflowed if it gives fewer non-finite values in fp32. That tells it from one
    that only passes on a ``-inf`` mask or a NaN from elsewhere.
    """

    def __init__(self, tree: ModelTree, repairs: Callable[[Site], bool]) -> None:
        self._tree, self._repairs = tree, repairs

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        name = operator_name(func)
        if not _may_overflow(mode, func, name, args):
            return proceed(func, args, kwargs)
        if name in _RECURRENT and not mode.fp32:
            size = largest_finite(args[:2])  # The input and the state.
            if size > torch.finfo(mode.dtype).max and self.found(name, size, (args, kwargs)):
                return call_in_scope(mode, True, proceed, (func, args, kwargs), {})
        target = args[0] if operators.is_in_place(name) else None
        fresh = args if target is None or name in _OVERWRITING else (target.clone(), *args[1:])
        result = refusal = None
        try:
            result = proceed(func, args, kwargs)
        except RuntimeError as error:  # As for a scalar that 16 bits cannot hold.
            if isinstance(error, torch.OutOfMemoryError):
                raise
            refusal = error
        faults = math.inf if refusal else _non_finite_count(_written(func, name, args, result))
        if not faults:
            return result
        wide_args, wide_kwargs = _in_fp32(fresh, kwargs)
        wide = call_in_scope(mode, True, proceed, (func, wide_args, wide_kwargs), {})
        produced = wide if target is None else wide_args[0]
        if _non_finite_count(floats_in(produced)) < faults and self.found(
            name, largest_finite([produced, wide_args, wide_kwargs]), (args, kwargs), refusal
        ):
            if target is not None and not (target.requires_grad or produced.requires_grad):
                target.data = produced  # Whoever holds the target now holds the fp32 result.
                return None if wide is None else target
            return wide
        if refusal:
            raise refusal
        return result

    def found(self, name: str, size: float, operands: Any, error: Exception | None = None) -> bool:
        place = running_place(self._tree)
        return self._repairs(Site(place, name, size, error=quoted(error) if error else None))


class Finder(Checker):
    """Lists the places that fail, in order. With ``repairs`` one pass finds them all."""

    def __init__(self, tree: ModelTree, *, repairs: bool = True) -> None:
        sites: dict[str, Site] = {}
        super().__init__(tree, lambda site: bool(sites.setdefault(site.place, site)) and repairs)
        self.sites = sites


def _may_overflow(mode: PrecisionMode, func: Function, name: str, args: Args) -> bool:
    if name in _QUESTIONS or name.startswith(("empty", "new_empty")):
        return False
    if not torch.is_autocast_enabled(mode.device) or modes.function_transforms_active():
        return False
    if operators.is_in_place(name):
        target, source = (args[0], args[-1]) if args else (None, None)
        copies = name in _OVERWRITING and isinstance(source, Tensor) and source.dtype in HALF
        if not isinstance(target, Tensor) or target.dtype not in HALF or copies:
            return False
    return operators.classes().get(func) not in _CANNOT_OVERFLOW


def _written(func: Function, name: str, args: Args, result: Any) -> list[Tensor]:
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


def _non_finite_count(tensors: list[Tensor]) -> int:
    count = 0
    for tensor in tensors:
        # Detached, or the check would save tensors and confuse activation checkpointing.
        low, high = tensor.detach().aminmax()
        if not math.isfinite(high - low):
            count += int(tensor.detach().isfinite().logical_not().sum())
    return count


def _in_fp32(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    def wide_dtype(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    args, kwargs = widen_call(args, kwargs)
    return tuple(map(wide_dtype, args)), {key: wide_dtype(each) for key, each in kwargs.items()}
