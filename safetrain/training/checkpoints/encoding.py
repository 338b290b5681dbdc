"""A checkpoint's ``.pt`` files."""

import pickle
from pathlib import Path
from typing import Any

import torch

from safetrain import plain_state
from safetrain.errors import RunFolderError


def write(encoded: Any, path: Path) -> None:
    """Save what ``plain_state.encode`` returned."""
    with path.open("wb") as file:
        try:
            torch.save(encoded, file)
        except RuntimeError as error:
            # On a full disk, torch's attempt to close the archive hides the error that matters.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def read(path: Path) -> Any:
    """The state that ``write`` saved, on the CPU."""
    try:
        return plain_state.load(path)
    except pickle.UnpicklingError:
        raise RunFolderError(
            f"{path} holds more than data, so safetrain did not write it"
        ) from None
