"""The fp32 operands of one call on compact tensors, and the way back for what it writes to them."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from safetrain.compact import bits, callers, pending, saving
from safetrain.compat import autograd
from safetrain.compat.subclasses import without_subclasses
from safetrain.runtime.tensors import (
    CASTABLE,
    HALF,
    Args,
    Function,
    Kwargs,
    map_tensors,
    tensors_in,
)

_BF16, PLAIN = torch.bfloat16, (Tensor, nn.Parameter)


hidden: set[int] = set()  # The ids of the parameters that a pass has made plain.


class Compact(Tensor):
    """The base of the classes in ``tensors``, which use this module."""

    default: ClassVar[type[Tensor]]  # The class of a view or a result.


def as_compact(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and tensor.dtype in CASTABLE and tensor.layout is torch.strided:
        tensor.__class__ = Compact.default
    return tensor


def untouched(func: Function, args: Args, kwargs: Kwargs) -> Any:
    with without_subclasses():
        return func(*args, **kwargs)


def is_compact(tensor: Any) -> bool:
    with without_subclasses():
        return isinstance(tensor, Compact) and tensor.dtype in HALF


def has_low_bits(tensor: Tensor) -> bool:
    with without_subclasses():
        return is_compact(tensor) and bits.low_of(tensor) is not None


def is_rounded(parameter: Tensor) -> bool:
    return id(parameter) in hidden


def is_plain_half(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.dtype in HALF and tensor.layout is torch.strided


def has_master(tensor: Tensor) -> bool:
    return is_compact(tensor) or (type(tensor) in PLAIN and bits.low_of(tensor) is not None)


class Masters:
    """fp32 copies of a call's 16-bit operands. Plain ones too, since kernels refuse a mixture."""

    def __init__(self, *, has_sparse_gradient: bool) -> None:
        self._is_sparse = has_sparse_gradient
        # By the id of a copy: the original, the copy, and the copy's node before the call.
        self.pairs: dict[int, tuple[Tensor, Tensor, Any]] = {}

    def widen(self, tensor: Tensor) -> Tensor:
        if not (type(tensor) in PLAIN or isinstance(tensor, Compact)):
            return tensor
        if tensor.dtype not in HALF and not isinstance(tensor, Compact):
            return tensor
        for original, copy, _ in self.pairs.values():
            if original is tensor:
                return copy
        linked = torch.is_grad_enabled()
        # Only an ordinary tensor counts its writes.
        with torch.inference_mode(False), torch.set_grad_enabled(linked):
            copy = bits.master(tensor) if tensor.dtype in HALF else tensor.as_subclass(Tensor)
            if self._is_sparse and copy.requires_grad:  # The backward of a cast would refuse it.
                values, copy = copy.detach(), tensor + copy.new_zeros(1)
                copy.data.copy_(values)
        if tensor.dtype is _BF16:
            saving.note_source(copy, tensor)
        self.pairs[id(copy)] = tensor, copy, copy.grad_fn
        return copy

    def store(self, written: Any) -> None:
        known = set(map(id, tensors_in(written)))
        for original, copy, node in self.pairs.values():
            if original.dtype not in HALF or not (id(copy) in known or autograd.version(copy)):
                continue
            if not has_master(original):
                _report_if_lost(original, copy, self._weights())
            if copy.grad_fn is not node or not has_master(original):
                with torch.set_grad_enabled(copy.grad_fn is not node):
                    original.copy_(copy)
            if has_master(original):
                bits.store(original, copy)

    def _weights(self) -> list[tuple[Tensor, Tensor]]:
        return [(each, master) for each, master, _ in self.pairs.values() if is_compact(each)]

    def are_viewed_by(self, result: Any) -> bool:
        """A write to a view of a copy would be lost."""
        copies = [copy for original, copy, _ in self.pairs.values() if original.dtype in HALF]
        views = (each for each in tensors_in(result) if id(each) not in self.pairs)
        return any(autograd.base(view) is copy for view in views for copy in copies)

    def originals_of(self, result: Any) -> Any:
        """An operator that works in place returns its target. ``float()`` returns the copy."""

        def original(tensor: Tensor) -> Tensor:
            if (pair := self.pairs.get(id(tensor))) is None:
                return tensor
            return pair[0] if autograd.version(tensor) or pair[0].dtype not in HALF else tensor

        return map_tensors(original, result)


def _report_if_lost(target: Tensor, wide: Tensor, weights: list[tuple[Tensor, Tensor]]) -> None:
    """Compact weights have gone into a plain 16-bit tensor, which is not ours to widen."""
    alike = [x for _, x in weights if (x.shape, x.device) == (wide.shape, wide.device)]
    if wide.requires_grad or wide.is_meta or not is_plain_half(target):
        return
    if any(map(wide.equal, alike)):  # A copy is no update.
        pending.note_loss(target)
    elif (wide - wide.to(target.dtype)).norm() > (wide - target).norm() / 2:
        callers.warn(
            f"a plain {target.dtype} tensor was updated from compact weights, and rounding lost "
            "most of the change. Keep an average of the weights in fp32, or make it with "
            "copy.deepcopy(model)",
            [each for each, _ in weights],
        )
