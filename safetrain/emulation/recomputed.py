"""The widened kernel for any function: backward runs its fp32 forward again."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safetrain.compat.modes import without_autocast, without_torch_function
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    map_call,
    map_tuples,
    tensors_in,
    widen,
    widen_call,
)

Gradients = tuple[Tensor | None, ...]

# Marks where a tensor goes. Only autograd may hold the tensor, or checkpointing cannot free it.
_SLOT = torch.empty(0, device="meta")


def call_widened(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    """Widen, call and round with ordinary operators, which would save the wide operands."""
    args, kwargs = widen_call(args, kwargs)
    result = func(*args, **kwargs)
    return map_tuples(lambda x: x.to(dtype) if x.dtype is torch.float32 else x, result)


def recomputed(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    """Call ``func`` widened, keeping only its operands for backward."""
    if not torch.is_grad_enabled():
        return call_widened(func, args, kwargs, dtype)
    call = _Call(func, map_call(lambda _: _SLOT, args, kwargs), dtype)
    return _Recomputed.apply(call, *tensors_in((args, kwargs)))


def run_backward(
    formula: Callable[..., Gradients], ctx: Any, grad: Tensor | Gradients
) -> Gradients:
    """Evaluate ``formula(ctx, grad, *saved)``, which widens what it reads, in true fp32.

    A formula returns fp32 gradients at the broadcast shape. Autograd itself sums each to its
    operand's shape and rounds it to its operand's dtype, more cheaply than Python could.
    """
    saved = ctx.saved_tensors  # First: under checkpointing this runs the user's forward.
    with without_autocast(), without_torch_function():
        if torch.is_grad_enabled():  # Double backward is to come, and it too saves 16 bits.
            return recomputed(functools.partial(formula, ctx), (grad, *saved), {}, torch.float32)
        return formula(ctx, grad, *saved)


@dataclass
class _Call:
    func: Function
    template: tuple[Args, Kwargs]
    dtype: torch.dtype

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Args, Kwargs]:
        remaining = iter(tensors)
        return map_call(lambda _: next(remaining), *self.template)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *operands: Tensor) -> Any:
        ctx.call, ctx.device = call, operands[0].device
        ctx.random_state = _random_state(ctx.device)
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return call_widened(call.func, *call.arguments(operands), call.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        return None, *run_backward(_recomputed_gradients, ctx, grads)


def _recomputed_gradients(ctx: Any, grads: Gradients, *operands: Tensor) -> Gradients:
    needed, twice = ctx.needs_input_grad[1:], torch.is_grad_enabled()
    with torch.enable_grad(), _replaying(ctx.device, ctx.random_state):
        wide = [_variable(x, need, twice) for x, need in zip(operands, needed, strict=True)]
        args, kwargs = ctx.call.arguments(wide)
        result = ctx.call.func(*args, **kwargs)
    pairs = [
        (output, widen(grad))
        for output, grad in zip(
            [result] if isinstance(result, Tensor) else result, grads, strict=True
        )
        if grad is not None and output.requires_grad
    ]
    if not pairs:
        return (None,) * len(operands)
    outputs, seeds = zip(*pairs, strict=True)
    inputs = list(itertools.compress(wide, needed))
    found = iter(torch.autograd.grad(outputs, inputs, seeds, create_graph=twice, allow_unused=True))
    return tuple(next(found) if need else None for need in needed)


def _variable(operand: Tensor, needed: bool, keep_history: bool) -> Tensor:
    """An fp32 operand with a graph node of its own, even if the call was given it twice."""
    if keep_history and operand.requires_grad:
        return widen(operand).view_as(operand)
    return widen(operand.detach()).requires_grad_(needed)


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


@contextlib.contextmanager
def _replaying(device: torch.device, state: Tensor) -> Iterator[None]:
    """Draw forward's dropout masks again, and leave the random stream where it was."""
    current = _random_state(device)
    _set_random_state(device, state)
    try:
        yield
    finally:
        _set_random_state(device, current)
