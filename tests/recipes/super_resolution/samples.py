"""Small pictures and networks for the super-resolution tests."""

from functools import cache

import numpy as np
import torch
from PIL import Image
from skimage import data

from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.models import EDSR, RCAN, SwinIR

_astronaut = cache(data.astronaut)


def photo(height=40, width=56, index=0):
    """A detailed part of a photograph; each index gives another."""
    top, left = 100 + 37 * index % 100, 150 + 53 * index % 100
    return _astronaut()[top : top + height, left : left + width].copy()


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(path, **options)
    return path


def photo_folder(folder, count=3):
    for index in range(count):
        save(folder / f"{index}.png", photo(40 + index, 56, index))
    return folder


def save_pair(high_path, low_path, scale=2, index=0):
    """The LR picture is inverted, so that a test can tell it from one made from HR."""
    high = photo(41, 55, index)
    low = 255 - bicubic.downscale(high, scale)
    save(high_path, high)
    save(low_path, low)
    return low


def tiny(architecture, scale=2, seed=0):
    """A network in which every weight matters, unlike in a new one."""
    torch.manual_seed(seed)
    model = {
        "edsr": lambda: EDSR(scale, width=8, blocks=2, res_scale=0.5),
        "rcan": lambda: RCAN(scale, width=8, groups=2, blocks=3, reduction=2),
        "swinir": lambda: SwinIR(scale, width=8, groups=1, blocks=2, heads=2),
    }[architecture]()
    return perturbed(model)


def perturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return model.eval()


def largest_difference(first, second):
    first, second = np.asarray(first), np.asarray(second)
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).max()
