"""Pictures that a Trainer saves to the run folder."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from safetrain.errors import ConfigError
from safetrain.runtime.ranks import Ranks
from safetrain.training import run_folder

_FRAME_MILLISECONDS = 100


class Pictures:
    """Collects pictures on any rank until the main rank writes them."""

    def __init__(self) -> None:
        self.waiting: dict[str, bytes] = {}

    def add(self, name: str, image: Any) -> None:
        """Encode one image as PNG, or a list of frames as GIF."""
        stem, content = re.sub(r'[/\\:*?"<>|]', "_", name), io.BytesIO()
        if isinstance(image, list | tuple):
            first, *rest = map(_as_image, image)
            options = {"append_images": rest, "duration": _FRAME_MILLISECONDS, "loop": 0}
            first.save(content, "GIF", save_all=True, **options)
            self.waiting[f"{stem}.gif"] = content.getvalue()
        else:
            _as_image(image).save(content, "PNG")
            self.waiting[f"{stem}.png"] = content.getvalue()

    def write(self, folder: Path, ranks: Ranks) -> list[Path]:
        """Write all ranks' pictures, the lowest rank's of each name. Every rank must call this."""
        gathered, self.waiting = ranks.gather(self.waiting), {}
        files = {name: content for share in reversed(gathered) for name, content in share.items()}
        for name, content in files.items():
            run_folder.create(folder, run_folder.PICTURES)
            with run_folder.replacing(folder / name) as partial:
                partial.write_bytes(content)
        return [folder / name for name in files]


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
