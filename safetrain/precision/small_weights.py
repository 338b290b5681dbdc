"""Casts the small weights of a trusted call in one launch, and their gradients in another."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from safetrain.compat import autograd, compiler, foreach, modes, modules
from safetrain.runtime.tensors import Args, Function

# A GPU casts this many elements in about the 5 microseconds that the host takes to launch that.
_LARGEST = 2**22
# In eighths, the 16-bit gradients add 6% to the fp32 ones' memory. Less than 128 kB is no matter.
_PARTS, _LEAST_PART = 8, 2**16
_FORWARDS = {kind: kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}
_weight_and_bias = operator.itemgetter("weight", "bias")


def is_small_layer(forward: Function | None, args: Args) -> bool:
    """Whether ``args`` are those of one of torch's plain layers, with its own trained weights."""
    module: Any = getattr(forward, "__self__", None)
    is_plain = getattr(forward, "__func__", None) is _FORWARDS.get(type(module), NotImplemented)
    if not is_plain or len(args) < 3 or autograd.saved_tensors_are_hooked():
        return False
    weight, bias = map(modules.own_parameters(module).get, ("weight", "bias"))
    is_own = args[1] is weight and args[2] is bias
    return is_own and all(
        type(each) is nn.Parameter
        and each.dtype is torch.float32
        and each.requires_grad
        and each.numel() <= _LARGEST
        and not each.is_inference()
        for each in args[1:3]
        if each is not None
    )


def can_be_used() -> bool:
    """Not among ranks, whose reductions would have to wait for the end of backward."""
    is_patched = any(kind.forward is not forward for kind, forward in _FORWARDS.items())
    return not (is_patched or (dist.is_available() and dist.is_initialized()))


class Copies:
    """16-bit copies of some layers' weights, which are cast before a call and serve all of it."""

    def __init__(self, layers: Sequence[nn.Module], dtype: torch.dtype) -> None:
        pairs = list(map(_weight_and_bias, map(modules.own_parameters, layers)))
        self.masters = masters = [each for pair in pairs for each in pair if each is not None]
        self.are_in_graph = torch.is_grad_enabled()
        copies = iter(
            _CopyTogether.apply(dtype, *masters) if self.are_in_graph else _cast(masters, dtype)
        )
        self._layers = {
            id(layer): (
                layer,
                _stamp(weight, bias),
                next(copies),
                None if bias is None else next(copies),
            )
            for layer, (weight, bias) in zip(layers, pairs, strict=True)
        }

    def forward_of(self, key: int) -> Function | None:
        """For the layer with this id. Not if its weights have been edited or replaced since."""
        if key not in self._layers or torch.is_grad_enabled() != self.are_in_graph:
            return None
        layer, stamp, weight, bias = self._layers[key]
        own = modules.own_parameters(layer)
        with modes.without_torch_function():
            if _stamp(own.get("weight"), own.get("bias")) != stamp:
                return None
        function = F.linear if type(layer) is nn.Linear else modules.convolution(layer)
        return functools.partial(function, weight=weight, bias=bias)

    def before_write(self, target: Tensor) -> None:
        """An edit through ``.data`` would leave no other trace."""
        is_plain = type(target) in (Tensor, nn.Parameter) and target.layout is torch.strided
        if is_plain and not modes.function_transforms_active():
            with modes.without_torch_function():
                if autograd.storage_id(target) in self._storages:
                    self._layers.clear()

    @functools.cached_property
    def _storages(self) -> set[int]:
        return set(map(autograd.storage_id, self.masters))


def _stamp(weight: Any, bias: Any) -> tuple[object, ...]:
    counter = autograd.VERSION
    return id(weight), id(bias), getattr(weight, counter, None), getattr(bias, counter, None)


class _CopyTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *masters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(_cast(masters, dtype))

    @staticmethod
    @compiler.never_compile_alone
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        is_plain = set(map(type, gradients)) == {Tensor} and not torch.is_grad_enabled()
        if is_plain and not autograd.is_batched(gradients[0]):
            return None, *_widened(gradients)
        return None, *(None if each is None else each.float() for each in gradients)


def _widened(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Autograd holds them all until the last is cast, so many are cast and freed in parts."""
    with modes.without_torch_function():
        ends = list(itertools.accumulate(map(Tensor.numel, gradients)))
        size, start, found = max(ends[-1] // _PARTS, _LEAST_PART), 0, []
        while start < len(gradients):
            stop = bisect.bisect_left(ends, size + (start and ends[start - 1])) + 1
            found += _cast(gradients[start:stop], torch.float32)
            for each in gradients[start:stop] if stop < len(gradients) else ():
                if each.ndim > 1:  # A bias's may be the layer's own incoming gradient.
                    autograd.base(each).data = each.data = each.new_empty(0)
            start = stop
    return found


def _cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    with modes.without_torch_function():
        copies = list(map(functools.partial(torch.empty_like, dtype=dtype), tensors))
        foreach.copy_(copies, tensors)
    return copies
