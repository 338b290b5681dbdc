"""Enlarges a picture tile by tile, in memory for one tile and the 8-bit result.

Four things keep tiles from showing. Each is computed with a margin of real context. Tiles start
on SwinIR's window grid. RCAN's channel attention sees the same means in every tile. And what
difference is left, from context beyond the margin, is cross-faded away.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .data import bicubic
from .data.images import to_tensor
from .enlarger import Enlarger
from .models import Upscaler

# Channel means are estimated from a grid of crops, as many pixels in all as a default tile reads.
_SAMPLE_GRID = 5
_SAMPLE_SIDE = 64


class NotFinite(FloatingPointError):
    """The network gave NaN or infinite pixels, which no picture can hold."""


@dataclass(frozen=True)
class _Span:
    """A tile along one axis, in input pixels."""

    read: range
    write: range
    fade: int  # How much of the start of `write` the previous tile has written too.


def upscale(
    model: Enlarger | Upscaler,
    picture: Image.Image,
    tile: int,
    margin: int,
    progress: Callable[[Sequence], Iterable] = iter,
) -> Image.Image:
    """Enlarges an RGB or RGBA picture; ``tile=0`` takes it whole. Alpha is enlarged by bicubic."""
    rows, columns = (_spans(side, tile, margin, model.alignment) for side in picture.size[::-1])
    tiles = list(itertools.product(rows, columns))
    result = Image.new(picture.mode, (picture.width * model.scale, picture.height * model.scale))
    with torch.no_grad(), _shared_channel_means(model, picture) if tiles[1:] else nullcontext():
        for row, column in progress(tiles):
            pixels = _enlarge(model, np.asarray(picture.crop(_box(row.read, column.read))))
            _fade_in(result, pixels, row, column, model.scale)
    return result


def _spans(length: int, tile: int, margin: int, alignment: int) -> list[_Span]:
    tile, margin = (math.ceil(value / alignment) * alignment for value in (tile, margin))
    if not tile or length <= tile + 2 * margin:
        return [_Span(range(length), range(length), 0)]
    overlap = min(margin, tile) // 4

    def around(start: int, extra: int) -> range:
        return range(max(0, start - extra), min(length, start + tile + extra))

    return [
        _Span(around(start, margin), around(start, overlap), 2 * overlap if start else 0)
        for start in range(0, length, tile)
    ]


def _box(rows: range, columns: range, scale: int = 1) -> tuple[int, int, int, int]:
    return columns.start * scale, rows.start * scale, columns.stop * scale, rows.stop * scale


def _enlarge(model: Enlarger | Upscaler, pixels: np.ndarray) -> np.ndarray:
    """The enlarged tile in 0-255, not yet rounded."""
    rgb = model(_batch(model, [pixels]))[0].permute(1, 2, 0).cpu().numpy().astype(np.float32)
    if not np.isfinite(rgb).all():
        raise NotFinite
    rgb = rgb.clip(0, 1) * 255
    if pixels.shape[-1] == 3:
        return rgb
    return np.concatenate([rgb, bicubic.upscale(pixels[..., 3:], model.scale)], axis=-1)


def _batch(model: Enlarger | Upscaler, crops: Sequence[np.ndarray]) -> Tensor:
    device = next((parameter.device for parameter in model.parameters()), None)
    return torch.stack([to_tensor(crop[..., :3]) for crop in crops]).to(device)


def _fade_in(
    result: Image.Image, pixels: np.ndarray, row: _Span, column: _Span, scale: int
) -> None:
    """Blends over the tiles above and to the left in place, so no picture-sized sum is needed."""

    def part(span: _Span) -> slice:
        start = (span.write.start - span.read.start) * scale
        return slice(start, start + len(span.write) * scale)

    def ramp(span: _Span) -> np.ndarray:
        steps = np.arange(1, len(span.write) * scale + 1, dtype=np.float32)
        return np.minimum(steps / (span.fade * scale + 1), 1)

    box = _box(row.write, column.write, scale)
    weight = np.outer(ramp(row), ramp(column))[..., None]
    blend = weight * pixels[part(row), part(column)] + (1 - weight) * np.asarray(result.crop(box))
    result.paste(Image.fromarray(blend.round().astype(np.uint8)), box)


@contextmanager
def _shared_channel_means(model: Enlarger | Upscaler, picture: Image.Image) -> Iterator[None]:
    """Makes every global pooling layer answer for the whole picture, whatever tile it is given."""
    pools = [module for module in model.modules() if isinstance(module, nn.AdaptiveAvgPool2d)]
    crops = _sample_crops(picture)
    # By the order of the calls: a network may use a layer twice, and the self-ensemble does.
    means: list[Tensor | None] = []

    def note(_pool: nn.Module, _inputs: tuple, pooled: Tensor) -> None:
        is_global = len(pooled) == len(crops) and pooled.shape[2:] == (1, 1)
        means.append(pooled.mean(dim=0, keepdim=True) if is_global else None)

    if pools:
        with _hooked(pools, note):
            model(_batch(model, crops))
    answers = itertools.cycle(means or [None])
    with _hooked(pools, lambda *_: None if (mean := next(answers)) is None else mean.clone()):
        yield


@contextmanager
def _hooked(modules: Sequence[nn.Module], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        yield


def _sample_crops(picture: Image.Image) -> list[np.ndarray]:
    def spread(length: int) -> list[range]:
        side = min(_SAMPLE_SIDE, length)
        centres = (np.arange(_SAMPLE_GRID) + 0.5) * length / _SAMPLE_GRID
        starts = (centres - side / 2).clip(0, length - side).astype(int).tolist()
        return [range(start, start + side) for start in starts]

    grid = itertools.product(spread(picture.height), spread(picture.width))
    return [np.asarray(picture.crop(_box(rows, columns))) for rows, columns in grid]
