"""The bicubic / ours / truth picture of a run."""

import numpy as np
from PIL import Image, ImageDraw

_CROP = 128
_ZOOM = 3
_GAP = 4
# A phone shows the sheet at under a third of its size.
_FONT, _CAPTION = 38, 52


def side_by_side(panels: dict[str, np.ndarray], truth: np.ndarray) -> Image.Image:
    """Captioned close-ups of ``panels`` and ``truth``, where the first panel is furthest off."""
    window = _worst_window(next(iter(panels.values())), truth)
    crops = {name: pixels[window] for name, pixels in {**panels, "truth": truth}.items()}
    step = _CROP * _ZOOM + _GAP
    height = truth[window].shape[0] * _ZOOM + _CAPTION
    sheet = Image.new("RGB", (step * len(crops) - _GAP, height), "white")
    for index, (caption, crop) in enumerate(crops.items()):
        zoomed = crop.repeat(_ZOOM, axis=0).repeat(_ZOOM, axis=1)
        sheet.paste(Image.fromarray(zoomed), (index * step, _CAPTION))
        ImageDraw.Draw(sheet).text((index * step + _GAP, 2), caption, "black", font_size=_FONT)
    return sheet


def _worst_window(pixels: np.ndarray, truth: np.ndarray) -> tuple[slice, slice]:
    def slices(length: int) -> list[slice]:
        starts = range(0, max(1, length - _CROP + 1), _CROP // 2)
        return [slice(start, start + _CROP) for start in starts]

    windows = [(rows, columns) for rows in slices(len(truth)) for columns in slices(truth.shape[1])]
    return max(windows, key=lambda at: np.abs(pixels[at].astype(np.int16) - truth[at]).sum())
