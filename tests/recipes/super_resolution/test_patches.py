import itertools
from collections import Counter

import numpy as np
import pytest
import torch

from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.data.folders import Pair, find_pairs
from safetrain.recipes.super_resolution.data.patches import Patches, PoolSampler, pool_size
from tests.recipes.super_resolution.samples import largest_difference, photo, photo_folder, save


def as_pixels(patch):
    return (patch * 255).round().byte().permute(1, 2, 0).numpy()


@pytest.mark.parametrize("scale", [2, 3, 4])
@pytest.mark.parametrize("size", [(90, 71), (13, 80)], ids=["large", "smaller than a patch"])
def test_every_lr_patch_is_the_reduction_of_its_hr_patch(tmp_path, scale, size):
    save(tmp_path / "a.png", photo(*size))
    patches = Patches(find_pairs(tmp_path, "train", scale), 12, 1, 3, shuffle_channels=True)
    torch.manual_seed(0)
    for _ in range(20):
        low, high = map(as_pixels, patches[0])
        assert low.shape == (12, 12, 3)
        # A turned patch was rounded with its axes in the other order.
        assert largest_difference(bicubic.downscale(high, scale)[2:-2, 2:-2], low[2:-2, 2:-2]) <= 2


@pytest.mark.parametrize(("shuffle_channels", "variants"), [(False, 8), (True, 48)])
def test_every_flip_turn_and_channel_order_is_drawn(tmp_path, shuffle_channels, variants):
    save(tmp_path / "a.png", photo(8, 8))
    patches = Patches(find_pairs(tmp_path, "train", 2), 4, 1, shuffle_channels=shuffle_channels)
    torch.manual_seed(0)
    assert len({as_pixels(patches[0][1]).tobytes() for _ in range(400)}) == variants


def test_candidates_favour_detail(tmp_path):
    save(tmp_path / "a.png", np.hstack([photo(40, 60), np.zeros((40, 120, 3), np.uint8)]))
    pairs = find_pairs(tmp_path, "train", 2)
    torch.manual_seed(0)
    one, many = (
        sum(bool(patches[0][0].any()) for _ in range(50))
        for patches in (Patches(pairs, 4, 1, 1), Patches(pairs, 4, 1, 12))
    )
    assert one < 30 and many > 45


def test_an_epoch_gives_every_picture_the_same_number_of_patches():
    sampler = PoolSampler(pictures=803, pool=34, reuse=25)
    assert Counter(sampler) == dict.fromkeys(range(803), 25)
    assert len(sampler) == 803 * 25
    assert list(sampler) != list(sampler)


def test_a_picture_is_decoded_once_a_pass_and_few_are_kept(tmp_path, monkeypatch):
    pairs = find_pairs(photo_folder(tmp_path, count=7), "train", 2)
    decoded, load = [], Pair.load
    monkeypatch.setattr(Pair, "load", lambda pair: decoded.append(pair) or load(pair))
    patches = Patches(pairs, 8, cached=3)
    for index in itertools.islice(PoolSampler(7, pool=3, reuse=10), 70):
        patches[index]
    assert Counter(decoded) == dict.fromkeys(pairs, 1)
    patches[pairs.index(decoded[0])]
    assert len(decoded) == 8


def test_the_pool_fits_the_cache(tmp_path):
    save(tmp_path / "a.png", photo(200, 200))
    pairs = find_pairs(tmp_path, "train", 2)
    pair_bytes = sum(pixels.nbytes for pixels in pairs[0].load())
    assert pool_size(pairs, cache_mb=2) == 2 * 2**20 // pair_bytes
