"""MATLAB's bicubic resize, which made the benchmarks' LR files and their bicubic scores.

Pillow's and torch's differ from it in edges, rounding or kernel, by up to 0.3 dB.
Pictures are uint8 arrays of (height, width, channels).
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import sparse

from .memory import bands


def downscale(pixels: np.ndarray, scale: int) -> np.ndarray:
    """The LR picture of ``pixels``, less the rows and columns past a multiple of ``scale``."""
    height, width = pixels.shape[0] // scale, pixels.shape[1] // scale
    # The standard LR files were rounded after each axis.
    return _resize(pixels[: height * scale, : width * scale], height, width, between=_rounded)


def upscale(pixels: np.ndarray, scale: int) -> np.ndarray:
    return _resize(pixels, pixels.shape[0] * scale, pixels.shape[1] * scale, between=np.asarray)


def _resize(
    pixels: np.ndarray, height: int, width: int, between: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    down, across = map(_resampling_matrix, pixels.shape, (height, width))
    result = np.empty((height, width, *pixels.shape[2:]), np.uint8)
    for band in bands(height, max(width, pixels.shape[0] * pixels.shape[1] // height)):
        matrix = down[band]
        read = slice(matrix.indices.min(), matrix.indices.max() + 1)
        rows = between(_mix_rows(matrix[:, read], pixels[read]))
        result[band] = _rounded(_mix_rows(across, rows.swapaxes(0, 1))).swapaxes(0, 1)
    return result


def _rounded(values: np.ndarray) -> np.ndarray:
    """Halves go up, as in MATLAB; NumPy's go to the even side."""
    return (values + 0.5).clip(0, 255).astype(np.uint8)


def _mix_rows(matrix: sparse.csr_array, pixels: np.ndarray) -> np.ndarray:
    return (matrix @ pixels.reshape(len(pixels), -1)).reshape(-1, *pixels.shape[1:])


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
