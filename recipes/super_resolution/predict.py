"""Decides which files ``task=predict`` reads and writes, before any of the slow work."""

import itertools
import logging
import math
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import safetrain
from safetrain.errors import ConfigError

from .data.images import MAX_PIXELS, check_image, list_images

# The result is in memory whole, at four bytes a pixel.
MAX_RESULT_PIXELS = 16 * MAX_PIXELS

logger = logging.getLogger("safetrain")


def find_inputs(source: Path | None, scale: int = 1) -> list[Path]:
    """The checked pictures of ``source``, a file or a folder."""
    if source is None:
        raise ConfigError("task=predict needs input=FILE or input=FOLDER")
    if not source.exists():
        raise ConfigError(f"input={source} does not exist")
    inputs = list_images(source) if source.is_dir() else [source]
    if not inputs:
        raise ConfigError(f"input={source} has no pictures; name the folder that holds them")
    for path in inputs:
        if math.prod(check_image(path).size) * scale**2 > MAX_RESULT_PIXELS:
            raise ConfigError(
                f"{path} at x{scale} would have more than {MAX_RESULT_PIXELS:,} pixels, the limit; "
                "crop or split it"
            )
    return inputs


def plan_outputs(
    inputs: Sequence[Path], claim: Callable[[str, Path], safetrain.ResultFile]
) -> dict[Path, safetrain.ResultFile]:
    """Where each input's result goes."""
    outputs = {path: claim(name, path) for path, name in _result_names(inputs).items()}
    # An earlier result may be an input now.
    originals = {path.resolve() for path in inputs}
    for output in outputs.values():
        if output.path.resolve() in originals:
            raise ConfigError(
                f"the result would overwrite {output.path}; choose another output_dir"
            )
    return outputs


def _result_names(inputs: Sequence[Path]) -> dict[Path, str]:
    """``<stem>.png`` for each input; a second input with one stem gets ``<stem>_2.png``."""
    owners: dict[str, Path] = {}
    for path in inputs:
        owners.setdefault(_folded(path.stem), path)
    names = {}
    for path in inputs:
        stems = itertools.chain([path.stem], (f"{path.stem}_{n}" for n in itertools.count(2)))
        stem = next(stem for stem in stems if owners.setdefault(_folded(stem), path) == path)
        if stem != path.stem:
            logger.warning("%s shares its stem with another input; writing %s.png", path.name, stem)
        names[path] = f"{stem}.png"
    return names


def _folded(stem: str) -> str:
    """Names that differ in case or Unicode form alone are one file on macOS and Windows."""
    return unicodedata.normalize("NFC", stem).casefold()
