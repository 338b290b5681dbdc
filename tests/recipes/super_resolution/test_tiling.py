import numpy as np
import pytest
import torch
from PIL import Image

from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.data.images import to_tensor
from safetrain.recipes.super_resolution.enlarger import Enlarger
from safetrain.recipes.super_resolution.tiling import NotFinite, upscale
from tests.recipes.super_resolution.samples import largest_difference, photo, tiny


@torch.no_grad()
def whole(model, pixels):
    return (model(to_tensor(pixels)[None])[0].clamp(0, 1) * 255).permute(1, 2, 0).numpy()


@pytest.mark.parametrize("architecture", ["edsr", "swinir"])
@pytest.mark.parametrize("seed", range(4))
def test_tiles_give_the_whole_pictures_result(architecture, seed):
    random = np.random.default_rng(seed)
    model = tiny(architecture, scale=int(random.integers(2, 5)))
    pixels = photo(*random.integers(75, 110, size=2))
    tiled = upscale(model, Image.fromarray(pixels), tile=int(random.integers(17, 33)), margin=19)
    assert largest_difference(tiled, whole(model, pixels)) < 0.55


def test_channel_attention_sees_the_whole_picture_from_every_tile():
    model = tiny("rcan")
    pixels = np.hstack([photo(64, 160) // 4, 191 + photo(64, 160, index=1) // 4])
    expected = whole(model, pixels)
    on_its_own = whole(model, pixels[:, :160])[:, :256] - expected[:, :256]
    tiled = np.asarray(upscale(model, Image.fromarray(pixels), tile=64, margin=16)) - expected
    assert np.abs(tiled).mean() < np.abs(on_its_own).mean() / 5
    assert np.array_equal(whole(model, pixels), expected)


def test_tiles_that_disagree_are_cross_faded():
    model = tiny("edsr")
    shades = iter([0.0, 1.0])
    model.register_forward_hook(lambda _, __, output: torch.full_like(output, next(shades)))
    row = np.asarray(upscale(model, Image.new("RGB", (128, 8)), tile=64, margin=16))[0, :, 0]
    steps = np.diff(row.astype(int))
    assert (row[0], row[-1], steps.min(), steps.max()) == (0, 255, 0, 15)


def test_the_network_never_sees_more_than_a_tile_and_its_margins():
    model, sides = tiny("edsr"), []
    model.register_forward_pre_hook(lambda _, inputs: sides.extend(inputs[0].shape[2:]))
    upscale(model, Image.fromarray(photo(150, 200)), tile=48, margin=8)
    assert max(sides) == 64


def test_alpha_is_enlarged_and_leaves_the_colours_alone():
    model, pixels, alpha = tiny("edsr"), photo(70, 90), photo(70, 90, index=1)[..., :1]
    result = np.asarray(upscale(model, Image.fromarray(np.dstack([pixels, alpha])), 32, 16))
    assert largest_difference(result[..., :3], whole(model, pixels)) < 0.55
    assert largest_difference(result[..., 3:], bicubic.upscale(alpha, 2)) == 0


def test_the_self_ensemble_is_the_mean_over_flips_and_rotations():
    model, pixels = tiny("swinir"), photo(19, 26)
    results = []
    for turns in range(4):
        for step in (1, -1):
            result = model(to_tensor(np.rot90(pixels[::step], turns))[None])[0]
            results.append(np.rot90(result.permute(1, 2, 0).detach().numpy(), -turns)[::step])
    expected = np.mean(results, axis=0).clip(0, 1) * 255
    enlarger = Enlarger(model, 2, model.alignment, self_ensemble=True)
    assert largest_difference(upscale(enlarger, Image.fromarray(pixels), 0, 0), expected) < 0.55
    assert largest_difference(whole(model, pixels).round(), expected) > 2


def test_each_use_of_a_pooling_layer_has_means_of_its_own():
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pool, self.local = (
                torch.nn.AdaptiveAvgPool2d(1),
                torch.nn.AdaptiveAvgPool2d((None, None)),
            )

        def forward(self, x):
            return (self.local(x) + self.pool(x) + self.pool(x / 4)) / 3

    pixels = (
        np.zeros((64, 320, 3), np.uint8) + np.repeat(np.uint8([0, 50, 100, 150, 200]), 64)[:, None]
    )
    tiled = upscale(Enlarger(Twice(), 1), Image.fromarray(pixels), tile=64, margin=8)
    assert largest_difference(tiled, (pixels + 125.0) / 3) < 0.55


def test_pixels_that_are_not_finite_make_no_picture():
    model = tiny("edsr")
    model.register_forward_hook(lambda _, __, output: output * torch.nan)
    with pytest.raises(NotFinite):
        upscale(model, Image.fromarray(photo()), 0, 0)
