import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from safetrain.errors import ConfigError
from safetrain.recipes.super_resolution import predict
from safetrain.recipes.super_resolution.data import bicubic, depth, memory
from safetrain.recipes.super_resolution.scoring import psnr, ssim
from tests.recipes.super_resolution.samples import photo, save

WORK = {
    "downscale": lambda pixels: bicubic.downscale(pixels, 3),
    "upscale": lambda pixels: bicubic.upscale(pixels[: len(pixels) // 4], 2),
    "psnr": lambda pixels: psnr(pixels[1:], pixels[:-1], 2),
    "ssim": lambda pixels: ssim(pixels[1:], pixels[:-1], 2),
    "depth": lambda pixels: depth.to_8_bits(pixels, 300),
}


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("seed", range(3))
def test_bands_change_no_result(monkeypatch, work, seed):
    random = np.random.default_rng(seed)
    pixels = photo(*random.integers(12, 90, size=2))
    whole = WORK[work](pixels)
    monkeypatch.setattr(memory, "_BAND_PIXELS", int(random.integers(1, 500)))
    np.testing.assert_allclose(WORK[work](pixels), whole, rtol=1e-12)


@pytest.mark.parametrize("work", WORK)
def test_no_picture_is_held_in_floats(monkeypatch, work):
    monkeypatch.setattr(memory, "_BAND_PIXELS", 2**11)
    pixels = np.tile(photo(200, 200), (8, 1, 1))
    WORK[work](pixels[:40])  # So that no import is counted.
    tracemalloc.start()
    try:
        WORK[work](pixels)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * pixels.nbytes
    finally:
        tracemalloc.stop()


def test_a_result_past_the_limit_is_refused_before_any_work(tmp_path):
    path = save(tmp_path / "a.png", Image.new("1", (5000, 4001)))
    assert predict.find_inputs(path, scale=4) == [path]
    with pytest.raises(ConfigError, match=r"a\.png at x8 would have more than 1,280,000,000"):
        predict.find_inputs(path, scale=8)


@pytest.mark.parametrize(("allocate", "remedy"), [(np.empty, "crop"), (torch.empty, "tile.size")])
def test_a_lack_of_memory_names_the_picture_and_the_remedy(tmp_path, allocate, remedy):
    message = rf"not enough memory .*a\.png; .*{remedy}"
    with pytest.raises(ConfigError, match=message), memory.enough_memory(tmp_path / "a.png"):
        allocate(2**55)
