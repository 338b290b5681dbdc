"""MATLAB's bicubic resize, which made the benchmarks' LR files and their bicubic scores.

Pillow's and torch's differ from it in edges, rounding or kernel, by up to 0.3 dB.
Pictures are uint8 arrays of (height, width, channels).
"""

import math

import numpy as np
from scipy import sparse


def downscale(pixels: np.ndarray, scale: int) -> np.ndarray:
    """The LR picture of ``pixels``, less the rows and columns past a multiple of ``scale``."""
    height, width = pixels.shape[0] // scale, pixels.shape[1] // scale
    pixels = pixels[: height * scale, : width * scale]
    for count in (height, width):
        # The standard LR files were rounded after each axis.
        pixels = _rounded(_resize_rows(pixels, count)).swapaxes(0, 1)
    return np.ascontiguousarray(pixels)


def upscale(pixels: np.ndarray, scale: int) -> np.ndarray:
    for side in pixels.shape[:2]:
        pixels = _resize_rows(pixels, side * scale).swapaxes(0, 1)
    return np.ascontiguousarray(_rounded(pixels))


def _rounded(values: np.ndarray) -> np.ndarray:
    """Halves go up, as in MATLAB; NumPy's go to the even side."""
    return (values + 0.5).clip(0, 255).astype(np.uint8)


def _resize_rows(pixels: np.ndarray, count: int) -> np.ndarray:
    rows = _resampling_matrix(len(pixels), count) @ pixels.reshape(len(pixels), -1)
    return rows.reshape(count, *pixels.shape[1:])


def _resampling_matrix(size: int, count: int) -> sparse.csr_array:
    """The (count, size) matrix that makes ``count`` rows out of ``size``, with mirrored edges."""
    stretch = max(size / count, 1.0)  # A widened kernel is what keeps shrinking from aliasing.
    centres = (np.arange(count) + 0.5) * size / count - 0.5
    first = np.floor(centres - 2 * stretch).astype(int) + 1
    sources = first + np.arange(math.ceil(4 * stretch))[:, None]
    weights = _cubic(np.abs(sources - centres) / stretch)
    weights /= weights.sum(axis=0)
    sources %= 2 * size
    sources = np.minimum(sources, 2 * size - 1 - sources)
    targets = np.broadcast_to(np.arange(count), sources.shape)
    entries = (weights.ravel(), (targets.ravel(), sources.ravel()))
    return sparse.csr_array(entries, shape=(count, size), dtype=np.float32)


def _cubic(x: np.ndarray) -> np.ndarray:
    """Keys' kernel with a = -0.5, for distances from 0 to 2."""
    return np.where(x <= 1, 1.5 * x**3 - 2.5 * x**2 + 1, -0.5 * x**3 + 2.5 * x**2 - 4 * x + 2)
