"""Pairs each HR picture with its LR version, in the folder layouts that people have."""

import re
import unicodedata
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Literal

import numpy as np
from tqdm import tqdm

from safetrain.errors import ConfigError

from . import bicubic
from .images import ImageFile, check_image, list_images, read_rgb

Split = Literal["train", "eval"]

# The name of an HR folder, and the folder beside it that holds its LR files.
_LAYOUTS = {
    r"HR": "LR_bicubic/X{scale}",  # EDSR's benchmarks
    r"GTmod\d+": "LRbicx{scale}",  # BasicSR
    r"(.+)_HR": r"\1_LR_bicubic/X{scale}",  # DIV2K
}
# At scale 1, what a network learns to undo where no LR files say otherwise, as SRCNN did.
_BLUR = 2
# How DIV2K's root folder tells its two HR folders apart.
_SPLIT_MARKS = {"train": "_train_", "eval": "_valid_"}
# Photographs inside the scikit-image package, for a run with no download.
_BUILT_IN = {
    "train": ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"),
    "eval": ("motorcycle_left.png", "camera.png", "ihc.png"),
}


@dataclass(frozen=True)
class Pair:
    """An HR file with its LR file, or with none if the LR picture is to be made from it."""

    high: ImageFile
    low: ImageFile | None
    scale: int
    set_name: str = ""

    def load(self) -> tuple[np.ndarray, np.ndarray]:
        """The LR and HR pixels, with HR cropped to exactly ``scale`` times LR."""
        if self.low is None:
            high = read_rgb(self.high.path)
            low = bicubic.downscale(high, _BLUR if self.scale == 1 else self.scale)
            low = bicubic.upscale(low, _BLUR) if self.scale == 1 else low
        else:
            # Benchmark LR files were resized from HR's stored values and lost its profile.
            use_profile = self.high.has_profile and self.low.has_profile
            high, low = read_rgb(self.high.path, use_profile), read_rgb(self.low.path, use_profile)
            self.check_sizes(low.shape[1::-1], high.shape[1::-1])
        return low, high[: low.shape[0] * self.scale, : low.shape[1] * self.scale]

    def check_sizes(self, low: Sequence[int], high: Sequence[int]) -> None:
        if self.low and list(low) != [side // self.scale for side in high]:
            raise ConfigError(
                f"{self.low.path} ({low[0]} x {low[1]}) is not {self.high.path} "
                f"({high[0]} x {high[1]}) reduced {self.scale} times; replace or remove the pair"
            )


def find_pairs(folder: Path | None, split: Split, scale: int) -> list[Pair]:
    """The checked pictures of ``data.<split>``; the built-in photographs if it is not set."""
    if folder is None:
        photographs = Path(str(files("skimage"))) / "data"
        return [Pair(check_image(photographs / name), None, scale) for name in _BUILT_IN[split]]
    if not folder.is_dir():
        raise ConfigError(f"data.{split}={folder} is not a folder")
    high_folder = _high_folder(folder, split)
    highs = list_images(high_folder)
    if not highs:
        raise ConfigError(
            f"data.{split}={folder} has no pictures; name the folder that holds them, "
            "or one with an HR, GTmod12 or DIV2K_train_HR folder in it"
        )
    low_folder = _low_folder(high_folder, scale)
    lows = _match(highs, low_folder, scale) if low_folder else {}
    progress = tqdm(highs, f"checking data.{split}", leave=False, delay=2, disable=None)
    return [_checked_pair(high, lows.get(high), split, scale) for high in progress]


def by_name(folders: Sequence[Path]) -> dict[str, Path]:
    """Folders that share a name, as ``Set5/HR`` and ``Set14/HR`` do, get their parent's too."""
    names = [folder.name for folder in folders]
    named = {
        folder.name if names.count(folder.name) == 1 else "_".join(folder.parts[-2:]): folder
        for folder in folders
    }
    if len(named) < len(folders):
        raise ConfigError("two folders of data.eval have one name and one parent's; rename one")
    return named


def fingerprint(pairs: Sequence[Pair]) -> int:
    """A checksum of the pictures' names and sizes, which is the same wherever their folder is."""
    listing = [(_stem(pair.high.path), pair.high.size, pair.low is None) for pair in pairs]
    return zlib.crc32(ascii(listing).encode())


def _high_folder(root: Path, split: Split) -> Path:
    found = [
        folder
        for folder in sorted(root.glob("*/"))
        if any(re.fullmatch(name, folder.name) for name in _LAYOUTS)
    ]
    found = [folder for folder in found if _SPLIT_MARKS[split] in folder.name] or found
    if len(found) > 1:
        names = " and ".join(folder.name for folder in found)
        raise ConfigError(f"{root} holds {names}; set data.{split} to one of them")
    return found[0] if found else root


def _low_folder(high_folder: Path, scale: int) -> Path | None:
    for name, sibling in _LAYOUTS.items():
        if match := re.fullmatch(name, high_folder.name):
            folder = high_folder.parent / match.expand(sibling.format(scale=scale))
            return folder if folder.is_dir() else None
    return None


def _match(highs: Sequence[Path], low_folder: Path, scale: int) -> dict[Path, Path]:
    """Each HR file's LR file, named like ``baby.png`` or ``babyx2.png``."""
    lows = list_images(low_folder)
    by_stem = {_stem(path): path for path in lows}
    matches = {}
    for high in highs:
        low = by_stem.pop(f"{_stem(high)}x{scale}", None) or by_stem.pop(_stem(high), None)
        if low is None:
            raise ConfigError(f"{high} has no LR file in {low_folder}; add one or remove it")
        matches[high] = low
    if spare := set(lows).difference(matches.values()):
        raise ConfigError(f"{min(spare)} has no HR file in {highs[0].parent}; add one or remove it")
    return matches


def _stem(path: Path) -> str:
    # macOS and Linux spell one accented name with different code points.
    return unicodedata.normalize("NFC", path.stem)


def _checked_pair(high: Path, low: Path | None, split: Split, scale: int) -> Pair:
    pair = Pair(check_image(high), check_image(low) if low else None, scale)
    # Scoring shaves `scale` from every edge.
    least = max(scale, _BLUR) * (1 if split == "train" else 3)
    if min(pair.high.size) < least:
        raise ConfigError(f"{high} is under {least} pixels high or wide; remove it")
    if pair.low:
        # Long side first, since a rotation is known only once the picture is decoded.
        pair.check_sizes(sorted(pair.low.size, reverse=True), sorted(pair.high.size, reverse=True))
    return pair
