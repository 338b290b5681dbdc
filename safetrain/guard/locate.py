"""Finds the operator at which a value left the 16-bit range, and repairs it on the spot."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.precision import operators, rules, torch_private
from safetrain.precision.casting import HALF, Args, Function, Kwargs, tensors_in, widen_call
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.places import LOSS
from safetrain.precision.scope import in_fp32, scope
from safetrain.precision.tree import ModelTree

_CANNOT_OVERFLOW = {
    rules.pure.activation,
    rules.pure.narrow,
    rules.in_place.masking_in_place,
    rules.attentions.attention_layer,  # Its inner calls are checked.
    rules.differentiation.tensor_backward,
    rules.differentiation.backward,
    rules.differentiation.grad,
}
_QUESTIONS = {"get", "size", "dim", "numel", "len"}  # Frequent, and they compute nothing.
# Their gates turn an operand that has become inf into a result that is finite and wrong.
_SATURATING = {"lstm", "gru", "rnn_tanh", "lstm_cell", "gru_cell", "rnn_tanh_cell"}
_OVERWRITING = {"setitem", "copy_", "index_copy_", "fill_", "zero_"}  # Safe to repeat.


@dataclass(frozen=True)
class Site:
    """An operator in a place, and the largest magnitude that it has in fp32."""

    place: str
    operator: str | None = None
    magnitude: float | None = None
    in_backward: bool = False


def operator_name(func: Function) -> str:
    name = getattr(func, "__name__", str(func))
    return name.strip("_") if name.endswith("__") else name


def current_place(tree: ModelTree) -> str:
    """The innermost running module, read from the stack so that healthy passes pay nothing."""
    frame, name = inspect.currentframe(), ""
    while frame is not None:
        # `_call_impl` goes through `inner` to run hooks, which are in the caller's place.
        name, called = frame.f_code.co_name, name
        if name == "forward" or (name == "_call_impl" and called != "inner"):
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and id(module) in tree.names:
                return tree.names[id(module)]
        frame = frame.f_back
    return LOSS


def is_dense_float(tensor: Tensor) -> bool:
    """Whether a tensor has floating values that can be read here. FSDP frees some storages."""
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta
    if not (dense and tensor.is_floating_point() and tensor.numel() > 0):
        return False
    return torch_private.local_shard(tensor) is tensor and tensor.untyped_storage().size() > 0


def called_by_fsdp() -> bool:
    """Whether the intercepted call moves FSDP's buffers about, and is none of the model's."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed.fsdp"):
            return True
        # torch's own Python wrappers may lie in between, but no module's code.
        if not module.startswith(("safetrain.", "torch.")) or module.startswith("torch.nn."):
            return False
        frame = frame.f_back
    return False


def largest_finite(values: Any) -> float:
    sizes = (
        each.detach().nan_to_num(0, 0, 0).abs().max().item()
        for each in tensors_in(values)
        if is_dense_float(each)
    )
    return max(sizes, default=0.0)


def _non_finite_count(values: Any) -> int:
    count = 0
    for tensor in filter(is_dense_float, tensors_in(values)):
        # Detached, or the check would save tensors and confuse activation checkpointing.
        low, high = tensor.detach().aminmax()
        if not math.isfinite(high - low):
            count += int(tensor.detach().isfinite().logical_not().sum())
    return count


def checked_call(
    mode: PrecisionMode,
    func: Function,
    args: Args,
    kwargs: Kwargs,
    on_overflow: Callable[[str, float], bool],
) -> Any:
    """Call ``func`` by its rule. If it overflows, and ``on_overflow`` agrees, redo it in fp32.

    An operator has overflowed if it gives fewer non-finite values in fp32. That tells it from one
    that only passes on a ``-inf`` mask or a NaN from elsewhere.
    """
    rule = mode.rules.get(func, _untouched)
    name = operator_name(func)
    if name in _QUESTIONS:
        return rule(mode, func, args, kwargs)
    if (
        rule in _CANNOT_OVERFLOW
        or not torch.is_autocast_enabled(mode.device)
        or torch_private.function_transforms_active()
    ):
        return rule(mode, func, args, kwargs)
    if name in _SATURATING and not in_fp32():
        magnitude = largest_finite(args[:2])  # The input and the state.
        if magnitude > torch.finfo(mode.dtype).max and on_overflow(name, magnitude):
            with scope(mode.device, mode.dtype, fp32=True):
                return rule(mode, func, args, kwargs)
    in_place = operators.is_in_place(name)
    target = args[0] if in_place and args and isinstance(args[0], Tensor) else None
    if in_place and (target is None or target.dtype not in HALF):
        return rule(mode, func, args, kwargs)
    if name in _OVERWRITING and isinstance(args[-1], Tensor) and args[-1].dtype in HALF:
        return rule(mode, func, args, kwargs)
    fresh_args = args if target is None or name in _OVERWRITING else (target.clone(), *args[1:])

    refusal = None
    try:
        result = rule(mode, func, args, kwargs)
    except RuntimeError as error:
        if "without overflow" not in str(error):  # A scalar that 16 bits cannot hold.
            raise
        result, refusal = None, error
    produced = [target] if target is not None else _computed(result, args, rule)
    faults = math.inf if refusal else _non_finite_count(produced)
    if not faults or (name.startswith(("empty", "new_empty"))):
        return result

    wide_args, wide_kwargs = _in_fp32(fresh_args, kwargs)
    with scope(mode.device, mode.dtype, fp32=True):
        wide = rule(mode, func, wide_args, wide_kwargs)
    wide_produced = wide_args[0] if target is not None else wide
    if _non_finite_count(wide_produced) < faults and on_overflow(
        name, largest_finite([wide_produced, wide_args, wide_kwargs])
    ):
        if target is not None and not (target.requires_grad or wide_produced.requires_grad):
            target.data = wide_produced  # Whoever holds the target now holds the fp32 result.
            return None if wide is None else target
        return wide
    if refusal:
        raise refusal
    return result


def _untouched(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return func(*args, **kwargs)


def _computed(result: Any, args: Args, rule: Function) -> list[Tensor]:
    """The 16-bit tensors of a result, less views and inputs handed back."""
    return [
        tensor
        for tensor in tensors_in(result)
        if tensor.dtype in HALF
        and not (args and tensor is args[0])
        and not (rule is _untouched and torch_private.is_view(tensor))
    ]


def _in_fp32(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    def wide_dtype(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    args, kwargs = widen_call(args, kwargs)
    return tuple(map(wide_dtype, args)), {key: wide_dtype(each) for key, each in kwargs.items()}
