"""Reads a master inside a compiled graph, which cannot see what hangs on a storage."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from safetrain.compact import bits
from safetrain.compat import modes


def master(high: Tensor) -> Tensor:
    wide: Tensor = torch.ops.safetrain.master(high)
    return wide


def is_operator(function: Any) -> bool:
    """In torch 2.11, a graph's calls reach a subclass again when the graph runs."""
    packet = getattr(function, "overloadpacket", function)
    return packet is getattr(torch.ops.safetrain, "master", None)


@functools.cache
def install() -> None:
    operator = torch.library.custom_op("safetrain::master", _joined, mutates_args=())
    operator.register_fake(_fake)
    operator.register_autograd(_backward)


def _joined(high: Tensor) -> Tensor:
    with modes.without_torch_function():
        return bits.master(high)


def _fake(high: Tensor) -> Tensor:
    return torch.empty_like(high, dtype=torch.float32)


def _backward(ctx: Any, gradient: Tensor) -> Tensor:
    return gradient  # Autograd rounds it to the weight's dtype.
