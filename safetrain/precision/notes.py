"""What rules remember from one call to a later one in the same pass."""

from __future__ import annotations

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Notes:
    """An entry about a tensor is freed with that tensor. Most passes make none."""

    # For each fp32 copy that stands in for a view, the 16-bit tensor that it should look into.
    mirrors: WeakIdKeyDictionary | None = None
    masks = False  # Whether the code has hidden something with a constant such as -1e9.

    def __init__(self) -> None:
        # For each device, a scalar that is not finite if an integer was made of such a value.
        self.suspects: dict[torch.device, Tensor] = {}
        self.hooked: list[int] = []  # For each hook on an activation, its autograd node's number.
        self.checkpoints: list[tuple[int, int]] = []  # The range of each one's node numbers.

    @functools.cached_property
    def sums(self) -> WeakKeyDictionary[Any, dict[Any, Tensor | None]]:
        """For each storage and each view of it that is added to, the sum in fp32."""
        return WeakKeyDictionary()

    @functools.cached_property
    def retained(self) -> WeakIdKeyDictionary:
        """The tensors that ``retain_grad`` was called on."""
        return WeakIdKeyDictionary()
