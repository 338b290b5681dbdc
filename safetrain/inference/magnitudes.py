"""How large values are, against fp16's range."""

from __future__ import annotations

from typing import Any

from safetrain.guard.results import FP16_MAX, MARGIN
from safetrain.runtime.tensors import floats_in, is_mask, largest_finite

__all__ = ["FP16_MAX", "MARGIN", "peak"]


def peak(values: Any) -> float:
    """The largest finite magnitude among some tensors. A mask says nothing of range."""
    return largest_finite(
        [each.detach().masked_fill(is_mask(each), 0) for each in floats_in(values)]
    )
