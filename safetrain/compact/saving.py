"""Keeps a matmul from holding a master, or its fp16 copy, until backward."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.compact import bits
from safetrain.compat import autograd, modes
from safetrain.runtime.tensors import tensors_in

_KEY = "joined_from"


class _Saved(NamedTuple):
    tensor: Tensor
    version: int
    view: tuple[Any, ...] | None  # If `tensor` is a high half: what was saved of its master.
    dtype: torch.dtype


def note_source(master: Tensor, high: Tensor) -> None:
    vars(master.untyped_storage())[_KEY] = high.detach()


def masters_joined_again(operands: Any) -> contextlib.AbstractContextManager[Any]:
    """A checkpoint's hooks, or those that save to the host, have precedence."""
    if autograd.saved_tensors_are_hooked() or modes.function_transforms_active():
        return contextlib.nullcontext()
    if all(_source(each) is None for each in tensors_in(operands)):
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _source(tensor: Tensor) -> Tensor | None:
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    is_unedited = is_dense and not autograd.version(tensor)
    return vars(tensor.untyped_storage()).get(_KEY) if is_unedited else None


def _pack(tensor: Tensor) -> _Saved:
    with modes.without_torch_function():
        if (high := _source(tensor)) is None:
            return _Saved(tensor.detach(), autograd.version(tensor), None, tensor.dtype)
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return _Saved(high, autograd.version(high), view, tensor.dtype)


def _unpack(saved: _Saved) -> Tensor:
    with modes.without_torch_function():
        if autograd.version(saved.tensor) != saved.version:  # Hooks turn autograd's check off.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(saved.tensor.shape)}"
            )
        if saved.view is None:
            return saved.tensor
        return bits.master(saved.tensor).to(saved.dtype).as_strided(*saved.view)
