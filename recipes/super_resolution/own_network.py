"""The network class that ``model._target_`` names."""

import inspect
import logging
import pydoc
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safetrain.errors import ConfigError

from .enlarger import Enlarger

logger = logging.getLogger("safetrain")


def find_class(name: str, folder: Path | None) -> type[nn.Module]:
    """``module.Class``, installed, in ``folder`` or in the working folder."""
    folders = list(dict.fromkeys(str(each) for each in (folder, Path.cwd()) if each))
    sys.path[:0] = [each for each in folders if each not in sys.path]
    found = pydoc.locate(name.replace(":", "."))
    if found is None:
        raise ConfigError(
            f"model._target_ is {name}, and there is no such module.Class among the installed "
            f"packages or in {' or '.join(folders)}; model.folder names another place"
        )
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ConfigError(f"model._target_ is {name}, which is not a subclass of torch.nn.Module")
    return found


def check_arguments(cls: type, arguments: Mapping[str, Any]) -> None:
    signature = inspect.signature(cls)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise ConfigError(
            f"{cls.__name__}{signature} cannot be built: {error}. It is given scale, and each "
            "model.NAME=VALUE"
        ) from None


def note_withheld(cls: type, withheld: Iterable[str]) -> None:
    """Names the built-in networks' keys that ``cls`` could take, but does not get."""
    if keys := [key for key in withheld if key in inspect.signature(cls).parameters]:
        logger.warning(
            f"{cls.__name__} keeps its own {' and '.join(keys)}: model.{keys[0]} shapes the "
            f"built-in networks, and model.kwargs.{keys[0]} yours"
        )


@torch.no_grad()
def try_odd_size(enlarger: Enlarger, patch: int) -> None:
    """Finds a network that takes patches but not pictures now, and not at the first evaluation."""
    device = next((parameter.device for parameter in enlarger.parameters()), None)
    height, width = 2 * patch + 1, 2 * patch + 3
    try:
        enlarger.eval()(torch.full((1, 3, height, width), 0.5, device=device))
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(
            f"{type(enlarger.network).__name__} fails on an RGB picture of {width} x {height} "
            f"({type(error).__name__}: {error}). If its input's sides must be multiples of N "
            "pixels, set tile.alignment=N"
        ) from error
