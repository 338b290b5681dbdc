"""Finds a private name of torch's, or says which feature its absence costs."""

import functools
import pkgutil
from typing import Any, NoReturn

import torch

from safetrain.errors import SafetrainError


def require(name: str, feature: str) -> Any:
    """The object with this dotted name."""
    owner, _, attribute = name.rpartition(".")
    try:
        return getattr(pkgutil.resolve_name(owner), attribute)
    except (AttributeError, ImportError):
        _refuse(name, feature)


def function(name: str, feature: str) -> Any:
    """A function of a module that is loaded with torch, or one that refuses to be called."""
    try:
        return functools.reduce(getattr, name.split(".")[1:], torch)
    except AttributeError:
        return functools.partial(_refuse, name, feature)


def _refuse(name: str, feature: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise SafetrainError(
        f"safetrain needs {name} for {feature}, and torch {torch.__version__} does not have it; "
        "upgrade safetrain, or install a torch version that its README names"
    ) from None
