"""How large values are, against fp16's range."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetrain.guard import locate
from safetrain.precision.casting import tensors_in

FP16_MAX = torch.finfo(torch.float16).max
MARGIN = 4  # A value is safe in fp16 if it could be this many times larger.
# Attention code hides a score with -1e9 or with its dtype's lowest number, plus perhaps a bias.
_MASK, _FP16_MASK = -1e9, -0.99 * FP16_MAX


def peak(values: Any) -> float:
    """The largest finite magnitude among some tensors. A mask says nothing of range."""
    floats = (each.detach() for each in tensors_in(values) if locate.is_dense_float(each))
    return locate.largest_finite([each.masked_fill(is_mask(each), 0) for each in floats])


def holds_fp16_mask(values: Any) -> bool:
    """Adding a score to such a mask overflows to ``-inf``, which hides the score just as well."""
    halves = (each for each in tensors_in(values) if each.dtype is torch.float16)
    return any(bool((each == -FP16_MAX).any()) for each in filter(locate.is_dense_float, halves))


def is_mask(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float16:
        return tensor <= _FP16_MASK
    return tensor <= _MASK
