"""Values that are put in a compact tensor's place keep their bits, or get back those they had."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetrain.compact import bits, pending
from safetrain.compact.masters import PLAIN, Compact, has_master, is_compact, is_plain_half
from safetrain.compact.operators import on_masters
from safetrain.compat import subclasses
from safetrain.compat.subclasses import without_subclasses
from safetrain.runtime.tensors import Args, Function, Kwargs


def set_gradient(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """One that was made with ``zeros_like``, or of the weight, is in fp32."""
    tensor, gradient = args
    with without_subclasses():
        if isinstance(gradient, Tensor) and gradient.is_floating_point() and is_compact(tensor):
            gradient = gradient.detach() if isinstance(gradient, Compact) else gradient
            gradient = gradient.to(tensor.dtype)
        return func(tensor, gradient)


def set_data(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, data = args
    with without_subclasses():
        if not (is_compact(tensor) and (type(data) in PLAIN or isinstance(data, Compact))):
            return func(tensor, data)
        dtype, had_bits = tensor.dtype, bits.low_of(tensor) is not None
        is_alike = (data.dtype, data.dim(), data.device) == (dtype, tensor.dim(), tensor.device)
        if data.dtype is torch.float32 and not subclasses.is_converting_a_module():
            data = bits.narrowed(data, dtype)
        elif is_alike and had_bits and not has_master(data):
            data = bits.narrowed(_replacement(data, tensor), dtype)
        elif is_plain_half(data):
            pending.report_loss(data, tensor)
        if had_bits and data.dtype is dtype and tensor.requires_grad:
            bits.make_room(data)  # A CUDA graph that is recorded next has to find them.
        return func(tensor, data)


def _replacement(data: Tensor, present: Tensor) -> Tensor:
    """In fp32. An embedding that is resized keeps the bits of the rows that it had."""
    if data.shape == present.shape:
        return _incoming(data, present)
    if not present.numel():  # It has been offloaded.
        pending.report_loss(data, present)
    common, wide = tuple(map(slice, map(min, data.shape, present.shape))), data.detach().float()
    wide[common] = bits.restored(data.detach()[common], present.detach()[common])
    return wide


def copy_into(func: Function, args: Args, kwargs: Kwargs) -> Any:
    target, source = (*args, *(kwargs[key] for key in ("other", "src") if key in kwargs))[:2]
    with without_subclasses():
        if is_compact(source) and is_plain_half(target) and not has_master(target):
            if bits.low_of(source) is not None:
                pending.note_loss(target)
            if source.dtype is target.dtype:
                return func(*args, **kwargs)
        is_plain = is_plain_half(source) and source.dtype is target.dtype
        if is_plain and not (source.requires_grad and torch.is_grad_enabled()):
            args, kwargs = (target, _incoming(source, target)), {}
    return on_masters(func, args, kwargs)


def _incoming(source: Tensor, target: Tensor) -> Tensor:
    """The fp32 values for which plain 16-bit ones stand, as those of a checkpoint do."""
    rounded = source.detach().to(target.device).expand_as(target)
    if (low := pending.take(target, rounded)) is not None:
        return bits.join(rounded, low)
    if pending.has_lost(source) and not rounded.equal(target):
        pending.report_loss(source, target)
    return bits.restored(rounded, target)
