import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy.signal import convolve2d

from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.scoring import psnr, ssim
from tests.recipes.super_resolution.samples import largest_difference, photo


def mirrored(pixels, margin):
    return np.pad(pixels, [(margin, margin), (margin, margin), (0, 0)], mode="symmetric")


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("size", [(37, 50), (5, 4)])
def test_downscale_equals_antialiased_cubic_rounded_after_each_axis(scale, size):
    pixels = np.random.default_rng(scale).integers(0, 256, (*size, 3), dtype=np.uint8)
    whole = pixels[: size[0] // scale * scale, : size[1] // scale * scale]
    x = torch.from_numpy(mirrored(whole, 2 * scale)).permute(2, 0, 1)[None].double()
    for factors in ((scale, 1), (1, scale)):
        target = [side // factor for side, factor in zip(x.shape[2:], factors, strict=True)]
        x = F.interpolate(x, target, mode="bicubic", antialias=True)
        x = (x + 0.5 + 1e-9).floor().clamp(0, 255)
    expected = x[0, :, 2:-2, 2:-2].permute(1, 2, 0).numpy()
    assert largest_difference(bicubic.downscale(pixels, scale), expected) == 0


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_upscale_equals_pillows_on_a_mirrored_picture(scale):
    plane = Image.fromarray(mirrored(photo(), 2)[..., 0].astype(np.float32))
    large = plane.resize((plane.width * scale, plane.height * scale), Image.Resampling.BICUBIC)
    expected = np.asarray(large)[2 * scale : -2 * scale, 2 * scale : -2 * scale].clip(0, 255)
    assert largest_difference(bicubic.upscale(photo(), scale)[..., 0], expected) <= 0.501


def test_psnr_weighs_channels_as_luma_and_leaves_the_border_out():
    truth = np.full((20, 20, 3), 100, np.uint8)
    result = np.zeros_like(truth)
    result[3:-3, 3:-3] = (110, 100, 100)
    assert psnr(result, truth, 3) == pytest.approx(20 * np.log10(255 / (10 * 65.481 / 255)))


def test_ssim_matches_the_papers_formula():
    truth = photo()
    result = bicubic.upscale(bicubic.downscale(truth, 2), 2)
    x, y = (16 + p[2:-2, 2:-2] @ [65.481, 128.553, 24.966] / 255 for p in (result, truth))
    bell = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    window = np.outer(bell, bell) / bell.sum() ** 2
    mx, my, xx, yy, xy = (convolve2d(v, window, "valid") for v in (x, y, x * x, y * y, x * y))
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    brightness = (2 * mx * my + c1) / (mx**2 + my**2 + c1)
    structure = (2 * (xy - mx * my) + c2) / (xx - mx**2 + yy - my**2 + c2)
    assert ssim(result, truth, 2) == pytest.approx((brightness * structure).mean())


def test_a_tiny_perfect_picture_has_finite_scores():
    pixels = photo(6, 7)
    assert (psnr(pixels, pixels, 2), ssim(pixels, pixels, 2)) == (100, pytest.approx(1))
