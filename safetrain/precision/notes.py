"""What rules remember from one call to a later one in the same pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


@dataclass
class Notes:
    """An entry about a tensor is freed with that tensor."""

    # For each storage and each view of it that is added to, the sum in fp32.
    sums: WeakKeyDictionary[Any, dict[Any, Tensor | None]] = field(
        default_factory=WeakKeyDictionary
    )
    # For each fp32 copy that stands in for a view, the 16-bit tensor that it should look into.
    mirrors: WeakIdKeyDictionary | None = None
    # The tensors that `retain_grad` was called on.
    retained: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)
    # For each device, a scalar that is not finite if an integer was made of such a value.
    suspects: dict[torch.device, Tensor] = field(default_factory=dict)
    masks: bool = False  # Whether the code has hidden something with a constant such as -1e9.
