"""PSNR and SSIM on the Y channel, as super-resolution papers report them."""

import numpy as np
from skimage.metrics import structural_similarity

from .data.memory import bands
from .data.patches import mirrored_up_to

_LUMA = np.array([65.481, 128.553, 24.966]) / 255
_SSIM_WINDOW = 11
_PERFECT_PSNR = 100.0  # In place of infinity, which would swallow an average over pictures.


def psnr(result: np.ndarray, truth: np.ndarray, scale: int) -> float:
    """Both are uint8 RGB of (height, width, 3); ``scale`` pixels at each edge are left out."""
    result, truth = _shaved(result, scale), _shaved(truth, scale)
    height, width = truth.shape[:2]
    squares = (np.sum((_luma(result[at]) - _luma(truth[at])) ** 2) for at in bands(height, width))
    error = sum(squares) / (height * width)
    return float(10 * np.log10(255**2 / error)) if error else _PERFECT_PSNR


def ssim(result: np.ndarray, truth: np.ndarray, scale: int) -> float:
    """Takes what ``psnr`` takes. A picture smaller than the window is mirrored to fill it."""
    pair = [mirrored_up_to(_shaved(pixels, scale), _SSIM_WINDOW) for pixels in (result, truth)]
    # The score is a mean over every place that the window fits in.
    places = bands(len(pair[0]) - _SSIM_WINDOW + 1, pair[0].shape[1])
    scores = [
        structural_similarity(
            *(_luma(pixels[at.start : at.stop + _SSIM_WINDOW - 1]) for pixels in pair),
            data_range=255,
            gaussian_weights=True,
            sigma=1.5,
            use_sample_covariance=False,
        )
        for at in places
    ]
    return float(np.average(scores, weights=[at.stop - at.start for at in places]))


def _shaved(pixels: np.ndarray, edge: int) -> np.ndarray:
    return pixels[edge:-edge, edge:-edge]


def _luma(pixels: np.ndarray) -> np.ndarray:
    return 16 + pixels @ _LUMA
