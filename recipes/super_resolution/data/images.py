"""Finds pictures and reads them, however they were saved, as upright 8-bit sRGB."""

import io
import logging
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from safetrain.errors import ConfigError

from . import depth, tiff
from .memory import enough_memory

MAX_PIXELS = 80_000_000

# Pillow opens more, but some of those formats hand the file to another program.
_FORMATS = {"PNG", "JPEG", "BMP", "TIFF", "WEBP", "AVIF", "GIF", "PPM", "JPEG2000", "TGA"}
_SUFFIXES = {
    suffix: name for suffix, name in Image.registered_extensions().items() if name in _FORMATS
}
# What lies beside pictures, and is none. Anything else may be one, in some camera's own format.
_COMPANIONS = {".txt", ".md", ".json", ".csv", ".xml", ".yaml", ".xmp", ".aae", ".db", ".ini"}
# Pillow's decoders raise all of these on damaged files.
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error)
_NAMED = 8  # Of the files that are left out, in a line.

logger = logging.getLogger("safetrain")


@dataclass(frozen=True)
class ImageFile:
    """A picture that has been checked but not kept in memory."""

    path: Path
    size: tuple[int, int]  # As stored: an EXIF rotation may swap the two.
    has_profile: bool


def list_images(folder: Path) -> list[Path]:
    """The pictures directly in ``folder``, without hidden files such as macOS's ``._x.png``."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        files = [path for path in paths if not path.is_dir()]
        folders = [path for path in paths if path.is_dir()]
    except OSError as error:
        raise ConfigError(f"cannot list the folder {folder}: {error.strerror}") from error
    known = {*_SUFFIXES, *_COMPANIONS}
    others = [path for path in files if path.suffix.lower() not in known]
    _note_left_out(others, "files", "convert pictures to PNG or JPEG to use them")
    _note_left_out(folders, "subfolders", "only the pictures directly in a folder are used")
    return [path for path in files if path.suffix.lower() in _SUFFIXES]


def _note_left_out(paths: list[Path], what: str, remedy: str) -> None:
    if paths:
        names = ", ".join(path.name for path in paths[:_NAMED]) + ", ..." * (len(paths) > _NAMED)
        logger.warning(f"leaving out {len(paths)} {what} of {paths[0].parent} ({names}); {remedy}")


def check_image(path: Path) -> ImageFile:
    """Refuses a damaged or oversized picture, at a fraction of the cost of decoding it."""
    with _opened(path) as image:
        file = ImageFile(path, image.size, bool(image.info.get("icc_profile")))
        # A phone's JPEG may carry a preview or a depth map, which nobody would miss.
        if image.format != "MPO" and getattr(image, "is_animated", False):
            logger.warning("%s has several frames or pages, and only the first is used", path)
        if image.format == "PNG":
            image.verify()
        else:
            image.draft(None, (1, 1))  # A JPEG is then decoded at an eighth of its size.
            image.load()
    return file


def read_image(path: Path, use_profile: bool = True) -> Image.Image:
    """The picture in mode RGB, or RGBA if it has transparency."""
    with _opened(path) as image:
        image.load()
        # Lab values are colours already, and Pillow converts them itself.
        profile = image.info.get("icc_profile") if use_profile and image.mode != "LAB" else None
        _turn_upright(image, path)
        picture = _to_8_bits(image)
        alpha = picture.convert("RGBA").getchannel("A") if picture.has_transparency_data else None
        picture = _to_srgb(picture, profile, path) if profile else _without_alpha(picture, "RGB")
    if alpha is not None:
        picture.putalpha(alpha)
    return picture


def read_rgb(path: Path, use_profile: bool = True) -> np.ndarray:
    """The picture's colours as a uint8 array of (height, width, 3)."""
    with enough_memory(path):
        return np.ascontiguousarray(np.asarray(read_image(path, use_profile))[..., :3])


def to_tensor(pixels: np.ndarray) -> Tensor:
    """uint8 (height, width, channels) to what the networks take: channels first, in 0-1."""
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy()) / 255


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"{path} has more than {MAX_PIXELS:,} pixels, the limit; crop or split it"
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory and garbles a rotated one.
        with path.open("rb") as file, enough_memory(path):
            yield _open(file, path)
    except Image.DecompressionBombError as error:
        raise ConfigError(too_large) from error
    except _DECODING_ERRORS as error:
        cause = "not a known image format" if isinstance(error, UnidentifiedImageError) else error
        raise ConfigError(f"cannot read {path} ({cause}); replace or remove it") from error


def _open(file: BinaryIO, path: Path) -> Image.Image:
    if (page := tiff.unusual_page(file)) is not None:
        _require_within_limit(tiff.pixels_in(page))
        return tiff.decode(page, path)
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        image = Image.open(file, formats=list(_SUFFIXES.values()))
    _require_within_limit(image.width * image.height)
    return image


def _require_within_limit(pixels: int) -> None:
    if pixels > MAX_PIXELS:
        raise Image.DecompressionBombError


def _turn_upright(image: Image.Image, path: Path) -> None:
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except (*_DECODING_ERRORS, TypeError) as error:
        logger.warning("%s has damaged EXIF data (%s); it may come out rotated", path, error)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Rescales deep greyscale, which Pillow would clip to white. Pillow rescales deep colour."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    grey = Image.fromarray(depth.to_8_bits(values, 1 if image.mode == "F" else 65535))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _without_alpha(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data:
        # Pillow warns about a palette's transparency unless it passes through RGBA.
        return image.convert("RGBA").convert(mode)
    return image if image.mode == mode else image.convert(mode)  # Converting always copies.


def _to_srgb(image: Image.Image, profile: bytes, path: Path) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Converting between two makers' sRGB profiles would only add rounding errors.
        if not ImageCms.getProfileDescription(source).startswith("sRGB IEC61966"):
            mode = {"GRAY": "L", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip(), "RGB")
            transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
            return transform.apply(_without_alpha(image, mode))
    except (OSError, ImageCms.PyCMSError) as error:
        logger.warning("%s has an unusable colour profile (%s); reading it as sRGB", path, error)
    return _without_alpha(image, "RGB")
