"""Rules for operators that write to a tensor, which is never replaced by a copy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetrain.compat import operators
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import cast, is_compiling
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, tensors_in


def drawing_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    target = args[0]
    if target.dtype not in HALF:
        return editing(mode, func, args, kwargs)
    drawn = func(torch.empty_like(target, dtype=torch.float32), *args[1:], **kwargs)
    if func is Tensor.exponential_:  # Gumbel noise takes its logarithm.
        drawn = drawn.clamp(min=torch.finfo(target.dtype).tiny)
    return target.copy_(drawn)


def writing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    sources, kwargs = cast(args[0].dtype, args[1:], kwargs)
    return editing(mode, func, (args[0], *sources), kwargs)


def masking_in_place(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if args[0].dtype in HALF and len(args) == 3 and type(args[2]) in (float, int):
        lowest = torch.finfo(args[0].dtype).min
        if float("-inf") < args[2] < lowest:  # Either hides a score from a softmax.
            args = (args[0], args[1], lowest)
    return editing(mode, func, args, kwargs)


def editing_each(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_compiling():
        for target in args[0]:
            mode.note_write(target)
    return func(*args, **kwargs)


def editing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_compiling():  # nn.init passes the target by keyword.
        mode.note_write(args[0] if args else next(tensors_in(kwargs)))
    return func(*args, **kwargs)


def aliasing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_compiling():
        mode.setup.weights.invalidate(args[0])
    return func(*args, **kwargs)


def embedding(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if kwargs.get("max_norm") is not None and not is_compiling():
        mode.note_write(args[1])
    return func(*args, **kwargs)


def registered(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """An operator of ``torch.ops``, whose schema says what it writes to."""
    if written := operators.written_arguments(func):
        given = dict(enumerate(args)) | kwargs
        for target in tensors_in([given.get(key) for key in written]):
            mode.note_write(target)
    return func(*args, **kwargs)


def collective(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if not is_compiling():
        for hook in mode.hooks["before_collective"]:
            hook()
        for target in tensors_in(args[:1]):
            mode.note_write(target)
    return func(*args, **kwargs)
