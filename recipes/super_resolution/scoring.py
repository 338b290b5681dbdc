"""PSNR and SSIM on the Y channel, as super-resolution papers report them."""

import numpy as np
from skimage.metrics import structural_similarity

_LUMA = np.array([65.481, 128.553, 24.966]) / 255
_SSIM_WINDOW = 11
_PERFECT_PSNR = 100.0  # In place of infinity, which would swallow an average over pictures.


def psnr(result: np.ndarray, truth: np.ndarray, scale: int) -> float:
    """Both are uint8 RGB of (height, width, 3); ``scale`` pixels at each edge are left out."""
    error = np.mean((_luma(result, scale) - _luma(truth, scale)) ** 2)
    return float(10 * np.log10(255**2 / error)) if error else _PERFECT_PSNR


def ssim(result: np.ndarray, truth: np.ndarray, scale: int) -> float:
    """Takes what ``psnr`` takes. A picture smaller than the window is mirrored to fill it."""
    planes = [_luma(pixels, scale) for pixels in (result, truth)]
    padding = [(0, max(0, _SSIM_WINDOW - side)) for side in planes[0].shape]
    return float(
        structural_similarity(
            *(np.pad(plane, padding, mode="symmetric") for plane in planes),
            data_range=255,
            gaussian_weights=True,
            sigma=1.5,
            use_sample_covariance=False,
        )
    )


def _luma(pixels: np.ndarray, shave: int) -> np.ndarray:
    return 16 + pixels[shave:-shave, shave:-shave] @ _LUMA
