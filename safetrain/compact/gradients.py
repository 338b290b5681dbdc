"""Sums of bf16 gradients, which keep eight more bits beside them. ``.grad`` is the sum, rounded.

An addition is then off by 2**-17 of the sum at most, and that last rounding by 2**-9.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import unserializable_hook

from safetrain.compact import bits, kernels
from safetrain.compact.tensors import CompactParameter
from safetrain.compat import autograd, compiler, modes

_KEY = "sums_exactly"
_LOW = "low_bits_of_sum"
_DIRECT_USES = 2  # Two gradients are added with one rounding, as any sum is in the end.


def sum_exactly(parameter: Tensor) -> None:
    """Have autograd's own accumulation into this parameter's ``.grad`` lose nothing."""
    hooks = autograd.tensor_hooks(parameter) or {}
    if not any(map(_is_ours, hooks.values())):
        hook = functools.partial(_prepare, weakref.ref(parameter))
        parameter.register_hook(unserializable_hook(hook))  # Or torch.save would warn of it.


def sum_plainly(parameter: Tensor) -> None:
    hooks = autograd.tensor_hooks(parameter) or {}
    for key in [key for key, hook in hooks.items() if _is_ours(hook)]:
        del hooks[key]


def _is_ours(hook: Any) -> bool:
    return getattr(hook, "func", None) is _prepare


@compiler.never_compile_alone
def add_(total: Tensor, gradient: Tensor) -> None:
    """``total.add_(gradient)``, for gradients of any kind."""
    with modes.without_torch_function():
        if is_narrow := _is_narrow(total) and _is_narrow(gradient) and not total.requires_grad:
            _add_narrow(total, gradient.detach())
    if not is_narrow:
        total.add_(gradient)


def _add_narrow(total: Tensor, gradient: Tensor) -> None:
    operands = gradient, total, _make_room(total)
    with torch.no_grad(), modes.without_autocast():
        if gradient.stride() == total.stride() and kernels.is_dense(total):
            # Nothing here knows the model's size, and a weight may be most of it.
            kernels.run(_summed, [kernels.flattened(operands)], kernels.piece_of(8 * total.numel()))
            torch.autograd.graph.increment_version(total)
        else:
            _summed(*operands)


def _summed(gradient: Tensor, high: Tensor, low: Tensor) -> None:
    rounded, rest = bits.split(bits.join(high, low.int() << 8) + gradient)
    high.copy_(rounded.view(torch.bfloat16))
    low.copy_(((rest.int() + 0x80) >> 8).clamp(max=0x7F))


def copy_low_bits(target: Tensor | None, source: Tensor) -> None:
    """After a copy of a gradient, or a product with a power of two, which leaves them right."""
    low = bits.low_of(source, _LOW) if target is not None and _is_narrow(target) else None
    if target is not None and low is not None:
        _make_room(target).copy_(low)


def forget(gradient: Tensor) -> None:
    """Free a sum's low bits, and those that an optimizer's edits have given it."""
    for name in (_LOW, bits.LOW) if _is_narrow(gradient) else ():
        vars(gradient.untyped_storage()).pop(name, None)


class WideSums:
    """Within one backward pass, autograd adds up a leaf's gradients in the leaf's own dtype."""

    def __init__(self) -> None:
        self._uses: Counter[int] = Counter()
        self._collectors: dict[int, Tensor] = {}

    def collecting(self, inputs: list[Tensor]) -> list[Tensor]:
        """Where a call's gradients are to go: for a weight that many calls use, to an fp32 sum."""
        keys = [id(each) for each in inputs if type(each) is CompactParameter]
        self._uses.update(keys)
        if all(self._uses[key] <= _DIRECT_USES for key in keys):
            return inputs
        for each in inputs:
            if self._uses[id(each)] > _DIRECT_USES and id(each) not in self._collectors:
                self._collectors[id(each)] = _Collector.apply(each)
        return [self._collectors.get(id(each), each) for each in inputs]

    def clear(self) -> None:
        self._uses.clear()
        self._collectors.clear()


class _Collector(torch.autograd.Function):
    """Its result has a weight's shape and fp32's dtype, and takes no memory."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty_strided(
            weight.shape, [0] * weight.dim(), device=weight.device, dtype=torch.float32
        )

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def _make_room(gradient: Tensor) -> Tensor:
    return bits.make_room(gradient, _LOW, torch.int8)


def _is_narrow(gradient: Tensor) -> bool:
    is_dense = type(gradient) is Tensor and gradient.layout is torch.strided
    return is_dense and gradient.dtype is torch.bfloat16


@compiler.never_compile_alone
def _prepare(reference: weakref.ref[Tensor], gradient: Tensor | None) -> None:
    """A tensor's hook also runs for ``autograd.grad``, and the user's may follow. A node's is last.

    The node is not kept, since it would tie later passes to this one's CUDA stream.
    """
    with modes.without_torch_function():
        if (parameter := reference()) is not None and parameter.grad is not None:
            node: Any = get_gradient_edge(parameter).node
            if _KEY not in node.metadata:
                node.metadata[_KEY] = node.register_prehook(functools.partial(_add, reference))


@compiler.never_compile_alone
def _add(reference: weakref.ref[Tensor], given: tuple[Tensor | None]) -> tuple[Tensor] | None:
    """Autograd then adds zeros, and runs the hooks that follow accumulation."""
    with modes.without_torch_function():
        total, (gradient,) = getattr(reference(), "grad", None), given
        if total is None or gradient is None or torch.is_grad_enabled():
            return None
        if not (_is_narrow(total) and _is_narrow(gradient)):
            return None
        add_(total, gradient)
        return (gradient.new_zeros(()).expand_as(gradient),)
