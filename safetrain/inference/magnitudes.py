"""How large values are, against fp16's range."""

from __future__ import annotations

from typing import Any

import torch

from safetrain.guard import locate
from safetrain.guard.ranges import is_mask
from safetrain.precision.casting import tensors_in

FP16_MAX = torch.finfo(torch.float16).max
MARGIN = 4  # A value is safe in fp16 if it could be this many times larger.


def peak(values: Any) -> float:
    """The largest finite magnitude among some tensors. A mask says nothing of range."""
    floats = (each.detach() for each in tensors_in(values) if locate.is_dense_float(each))
    return locate.largest_finite([each.masked_fill(is_mask(each), 0) for each in floats])


def holds_fp16_mask(values: Any) -> bool:
    """Adding a score to such a mask overflows to ``-inf``, which hides the score just as well."""
    halves = (each for each in tensors_in(values) if each.dtype is torch.float16)
    return any(bool((each == -FP16_MAX).any()) for each in filter(locate.is_dense_float, halves))
