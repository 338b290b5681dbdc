"""Keeping a large picture's floats few, and naming the picture when memory still runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from safetrain.errors import ConfigError

_BAND_PIXELS = 2**20  # 24 MiB as float64 RGB.


def bands(height: int, width: int) -> list[slice]:
    """Slices that cover ``height`` rows of ``width`` pixels, to work on one at a time."""
    rows = max(1, _BAND_PIXELS // width)
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


@contextmanager
def enough_memory(picture: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise ConfigError(
            f"there is not enough memory for the pixels of {picture}; crop or split it"
        ) from error
    except RuntimeError as error:
        # On the CPU, torch has no class for it.
        if not (isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error)):
            raise
        raise ConfigError(
            f"there is not enough memory for the network on {picture}; lower tile.size"
        ) from error
