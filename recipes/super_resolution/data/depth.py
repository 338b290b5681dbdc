"""Samples of any depth as 8-bit ones."""

import functools
import logging
from pathlib import Path

import numpy as np

from .memory import bands

# Training reads a picture many times.
_warn_once = functools.cache(logging.getLogger("safetrain").warning)

# A picture whose brightest sample is this far below white is more likely of another depth.
_DARKEST = 1 / 16


def to_8_bits(values: np.ndarray, white: float) -> np.ndarray:
    """Rescales ``values``, of which ``white`` is full brightness. A little overshoot is clipped."""
    if not -0.5 * white <= float(values.min()) <= float(values.max()) <= 1.5 * white:
        raise ValueError(f"its values are not between 0 and {white:,}")
    result = np.empty(values.shape, np.uint8)
    for band in bands(*values.shape[:2]):
        result[band] = (values[band].astype(np.float32) * (255 / white)).round().clip(0, 255)
    return result


def white_of(values: np.ndarray, bits: int, path: Path) -> int:
    """Full brightness for samples that a file stores in ``bits`` bits."""
    if values.dtype.kind == "f":
        return 1
    if values.dtype.kind in "ub" and bits <= 16:
        return 2**bits - 1
    # Signed and wider integers are what a program computed in, and say little about the depth.
    low, high, largest = int(values.min()), int(values.max()), np.iinfo(values.dtype).max
    white = min(white for white in (255, 65535, largest) if white >= high)
    if low < 0 or 255 < high < _DARKEST * white:
        raise ValueError(
            f"its {values.dtype} samples run from {low:,} to {high:,}, so white is unknown; "
            "a picture of 8 or 16 unsigned bits has no such doubt"
        )
    if white != largest:
        _warn_once(f"{path} has {values.dtype} samples up to {high:,}; {white:,} is read as white")
    return white
