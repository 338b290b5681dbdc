"""Calls with ``out=``, whose tensor has to stay the caller's own and so cannot be converted."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, tensors_in


def into_out(rule: Function, mode: Any, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Compute by the function's own rule, and round only the result."""
    out, options = kwargs["out"], {key: value for key, value in kwargs.items() if key != "out"}
    sources, targets = list(tensors_in((args, options))), list(tensors_in(out))
    if not (sources and any(each.dtype in HALF for each in sources + targets)):
        return func(*args, **kwargs)
    result = rule(mode, func, args, options)
    for target, value in zip(targets, tensors_in(result), strict=True):
        if target.shape != value.shape:
            target.resize_(value.shape)
        target.copy_(value)
    return out if isinstance(result, Tensor) else type(result)(targets)
