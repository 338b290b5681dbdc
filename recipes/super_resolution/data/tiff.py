"""The TIFF layouts that Pillow misreads or does not open, read by tifffile.

Pillow keeps the usual ones, because it decodes LZW and JPEG with no further package.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    PHOTOMETRIC,
    PLANARCONFIG,
    SAMPLEFORMAT,
    TiffFile,
    TiffPage,
)

from . import depth

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_MODES: dict[int, str] = {
    **dict.fromkeys(_GREY, "L"),
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.SEPARATED: "CMYK",
}
# Pillow's letter for each kind of alpha: a small one if the colours are multiplied by it.
_ALPHAS: dict[int, str] = {EXTRASAMPLE.UNASSALPHA: "A", EXTRASAMPLE.ASSOCALPHA: "a"}


@contextmanager
def _as_value_error() -> Iterator[None]:
    """tifffile and each of its codecs fail in ways of their own on a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(error) from error


@_as_value_error()
def unusual_page(file: BinaryIO) -> TiffPage | None:
    """The first page, not yet decoded, if ``file`` is a TIFF that Pillow cannot be trusted with."""
    is_tiff = file.read(2) in (b"II", b"MM")
    file.seek(0)
    page = TiffFile(file).pages.first if is_tiff else None
    return None if page is None or _is_usual(page) else page


@_as_value_error()
def pixels_in(page: TiffPage) -> int:
    return int(page.imagewidth) * int(page.imagelength) * int(page.imagedepth)


def _is_usual(page: TiffPage) -> bool:
    unsigned = page.sampleformat == SAMPLEFORMAT.UINT and page.bitspersample in range(17)
    planar = page.planarconfig == PLANARCONFIG.SEPARATE and page.samplesperpixel > 1
    if page.photometric not in _GREY:
        # Pillow leaves compressed planes to libtiff, and takes the others for 8-bit RGB.
        raw_planes = planar and page.compression == COMPRESSION.NONE
        extra_inks = page.photometric == PHOTOMETRIC.SEPARATED and page.extrasamples
        return unsigned and not raw_planes and not extra_inks
    bits, black_is_zero = page.bitspersample, page.photometric == PHOTOMETRIC.MINISBLACK
    if page.extrasamples:
        alpha = page.extrasamples == (EXTRASAMPLE.UNASSALPHA,)
        return unsigned and bits == 8 and black_is_zero and alpha and not planar
    if page.sampleformat == SAMPLEFORMAT.IEEEFP:
        return bits == 32 and black_is_zero and page.parent.byteorder == "<"
    return unsigned and (bits <= 8 or (bits == 16 and black_is_zero))


@_as_value_error()
def decode(page: TiffPage, path: Path) -> Image.Image:
    """The page in 8 bits, with its colour profile and its orientation where Pillow keeps them."""
    mode = _MODES.get(page.photometric)
    if mode is None:
        colours = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"its colours are {colours}, in a layout that is read only for RGB")
    mode += _ALPHAS.get(page.extrasamples[0], "") if page.extrasamples else ""
    if mode.upper() == "CMYKA":
        raise ValueError("it has alpha beside CMYK")
    samples = _samples(page)[..., : len(mode)]
    if samples.dtype.kind == "c":
        raise ValueError("its samples are complex numbers")
    pixels = depth.to_8_bits(samples, depth.white_of(samples, page.bitspersample, path))
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels[..., 0] = 255 - pixels[..., 0]
    image = Image.merge(mode, [Image.fromarray(plane) for plane in pixels.transpose(2, 0, 1)])
    if mode.endswith("a"):
        image = image.convert(mode.upper())
    image.info["icc_profile"] = page.iccprofile
    image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    return image


def _samples(page: TiffPage) -> np.ndarray:
    """(height, width, samples), whether the file interleaves them or has a plane for each."""
    stored = page.asarray(squeeze=False)
    return np.moveaxis(stored[:, 0], 0, 2).reshape(page.imagelength, page.imagewidth, -1)
