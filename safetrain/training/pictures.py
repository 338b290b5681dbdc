"""Pictures that a Trainer saves to the run folder."""

import io
import itertools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from safetrain.errors import ConfigError
from safetrain.report.records import PICTURE_LIST, own_pictures
from safetrain.runtime.ranks import Ranks
from safetrain.training import run_folder

_FRAME_MILLISECONDS = 100


class Pictures:
    """Collects pictures on any rank until the main rank writes them."""

    def __init__(self) -> None:
        self.waiting: dict[str, bytes] = {}

    def add(self, name: str, image: Any) -> None:
        """Encode one image as PNG, or a list of frames as GIF."""
        stem, content = re.sub(r'^\.|[/\\:*?"<>|]', "_", name), io.BytesIO()
        if isinstance(image, list | tuple):
            first, *rest = map(_as_image, image)
            options = {"append_images": rest, "duration": _FRAME_MILLISECONDS, "loop": 0}
            first.save(content, "GIF", save_all=True, **options)
            self.waiting[f"{stem}.gif"] = content.getvalue()
        else:
            _as_image(image).save(content, "PNG")
            self.waiting[f"{stem}.png"] = content.getvalue()

    def collect(self, ranks: Ranks) -> dict[str, bytes]:
        """All ranks' files, the lowest rank's of each name. Every rank must call this."""
        gathered, self.waiting = ranks.gather(self.waiting), {}
        return {name: content for share in reversed(gathered) for name, content in share.items()}


def begin_list(run: Path, *, is_new: bool) -> None:
    """From now on, tell the run's pictures from whatever else is in its ``pictures/``."""
    _write_list(run, [] if is_new else own_pictures(run))


def write_pictures(run: Path, files: Mapping[str, bytes]) -> list[Path]:
    """Save a run's pictures over its earlier ones, but beside a user's file of the same name."""
    if not files:
        return []
    folder, own = run / run_folder.PICTURES, set(own_pictures(run))

    def place(wanted: Path) -> Path:
        others = (wanted.with_stem(f"{wanted.stem}-{n}") for n in itertools.count(2))
        paths = itertools.chain([wanted], (path for path in others if path.name not in files))
        return next(path for path in paths if path in own or not os.path.lexists(path))

    contents = {place(folder / name): content for name, content in files.items()}
    if not own.issuperset(contents):
        run_folder.create(folder, run_folder.PICTURES)
        _write_list(run, own.union(contents))
    for path, content in contents.items():
        with run_folder.replacing(path) as partial:
            partial.write_bytes(content)
    return list(contents)


def _write_list(run: Path, pictures: Iterable[Path]) -> None:
    run_folder.write_json(run / PICTURE_LIST, {"pictures": sorted(path.name for path in pictures)})


def _as_image(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    pixels = np.asarray(image.detach().cpu() if isinstance(image, torch.Tensor) else image)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise ConfigError(
            f"save_picture got {pixels.dtype} of shape {pixels.shape}; it takes a PIL image, or "
            "uint8 of shape (height, width) or (height, width, 3 or 4)"
        )
    return Image.fromarray(pixels)
