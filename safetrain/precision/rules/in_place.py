"""Rules for operators that write to a tensor, which is never replaced by a copy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from safetrain.precision.casting import HALF, Args, Function, Kwargs, tensors_in
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import cast, is_compiling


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
            mode.note_edit(target)
    return func(*args, **kwargs)


def editing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    target = args[0] if args else next(tensors_in(kwargs))  # nn.init passes it by keyword.
    if not is_compiling() and (target.grad_fn is None or not torch.is_grad_enabled()):
        mode.note_edit(target)
    return func(*args, **kwargs)
