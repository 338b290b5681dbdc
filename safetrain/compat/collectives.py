"""Shows function modes and tensor subclasses the collectives that torch 2.11 keeps from them."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

_NAMES = "all_to_all broadcast gather reduce reduce_scatter scatter send recv isend irecv"


@functools.cache
def reveal() -> None:
    """Each function is changed in place, since a program may have imported it by name."""
    for public in (getattr(dist, name) for name in _NAMES.split() if dist.is_available()):
        inner = inspect.unwrap(public)
        if "handle_torch_function" not in inner.__code__.co_names:
            original = types.FunctionType(inner.__code__, inner.__globals__)
            original.__defaults__ = inner.__defaults__
            original.__kwdefaults__ = inner.__kwdefaults__
            inner.__signature__ = inspect.signature(inner)
            inner.__code__, inner.__defaults__ = _forwarding.__code__, None
            inner.__kwdefaults__ = {"_to": functools.partial(_offered, public, original)}


def _forwarding(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
    """It runs with the globals of torch's module."""
    return _to(*args, **kwargs)


def _offered(public: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    lists = (each if isinstance(each, list) else [each] for each in (*args, *kwargs.values()))
    tensors = [each for values in lists for each in values if isinstance(each, Tensor)]
    if not has_torch_function(tensors):
        return original(*args, **kwargs)
    call = inspect.signature(public).bind(*args, **kwargs)  # What it writes to comes first.
    return handle_torch_function(public, tensors, *call.args, **call.kwargs)
