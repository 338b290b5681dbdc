"""What compact weights show an optimizer that runs its own code on them, and what they refuse."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from safetrain.compact import bits, callers
from safetrain.compact.masters import as_compact, untouched
from safetrain.compat.subclasses import without_subclasses
from safetrain.errors import ConfigError
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, widen

# The name of the optimizer to which compact weights and their gradients claim to be fp32.
stepping: ContextVar[str | None] = ContextVar("stepping", default=None)


@contextlib.contextmanager
def posing_as_fp32(optimizer: str | None) -> Iterator[None]:
    """For an optimizer's code, which takes its state's dtype and its eps from the weight's."""
    token = stepping.set(optimizer)
    try:
        yield
    finally:
        stepping.reset(token)


def own_kernels(optimizer: str) -> ConfigError:
    return ConfigError(
        f"{optimizer} updates the weights' memory with kernels of its own, which would lose the "
        'low bits of compact weights; use an optimizer written in PyTorch, or weights="fp32"'
    )


def raw(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if name := stepping.get():
        raise own_kernels(name)
    with without_subclasses():
        has_bits = func is Tensor.data_ptr and bits.low_of(args[0]) is not None
    if has_bits and callers.package() == "safetensors":
        callers.warn(
            "safetensors saves compact weights rounded to 16 bits, and only the optimizer's state "
            "has the rest; to save whole fp32 weights, call safetrain.unwrap(model) first",
            args[:1],
        )
    return untouched(func, args, kwargs)


def read_dtype(func: Function, args: Args, kwargs: Kwargs) -> Any:
    dtype = untouched(func, args, kwargs)
    return torch.float32 if dtype in HALF and stepping.get() else dtype


def read_gradient(func: Function, args: Args, kwargs: Kwargs) -> Any:
    gradient = untouched(func, args, kwargs)
    if gradient is None or not stepping.get():
        return gradient
    with without_subclasses(), torch.enable_grad():  # A second-order method differentiates it.
        is_narrow = gradient.dtype in HALF and not gradient.is_sparse
        return as_compact(gradient.view_as(gradient)) if is_narrow else widen(gradient)
