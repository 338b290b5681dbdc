"""Rules for the functions that change a tensor's dtype, or the way that it is seen."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.asserting import suspect
from safetrain.precision.rules.calls import INTEGERS, is_compiling, is_on, masked
from safetrain.runtime.tensors import HALF, MASK, Args, Function, Kwargs


def conversion(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    # `x.to(self.weight.dtype)` means fp32 where the weights are read as fp32.
    means_fp32 = mode.fp32 and mode.setup.half_parameters and is_on(mode.device)
    if means_fp32 and kwargs.get("dtype") in HALF and not (args and isinstance(args[0], Tensor)):
        return func(*args, **{**kwargs, "dtype": torch.float32})
    result = func(*args, **kwargs)
    if not (args and isinstance(source := args[0], Tensor) and isinstance(result, Tensor)):
        return result
    if result.dtype in INTEGERS:
        suspect(mode, source)
    elif means_fp32 and result.dtype in HALF and source.dtype not in HALF:
        return source.to(result.device, torch.float32, copy=True)
    narrows = result.dtype is torch.float16 and source.dtype is torch.float32
    if narrows and is_on(mode.device) and (is_compiling() or mode.notes.masks):
        mode.note_mask(MASK)
        _saturate(source, result)
    return result


def _saturate(source: Tensor, result: Tensor) -> None:
    if source.layout is torch.strided and not source.is_nested:
        result.detach().masked_fill_(
            masked(source).to(result.device), torch.finfo(result.dtype).min
        )


def complex_view(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Few kernels take 16-bit complex numbers. So it looks into a copy, which writes keep equal."""
    source = args[0] if args else kwargs["input"]
    if source.dtype not in HALF or is_compiling():
        return func(source.float() if source.dtype in HALF else source)
    if source.is_inference():
        with torch.inference_mode(False):  # Only then does a view keep its base alive.
            copy = source.float()
    else:
        copy = source.float()
    if mode.notes.mirrors is None:
        mode.notes.mirrors = WeakIdKeyDictionary()
    mode.notes.mirrors[copy] = source
    return func(copy)


def to_numpy(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """NumPy has no bf16. And the array shares the tensor's memory, where no mode sees an edit."""
    if not is_compiling():
        mode.note_write(args[0])
    tensor = args[0].float() if args[0].dtype is torch.bfloat16 else args[0]
    return func(tensor, *args[1:], **kwargs)


def method(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Untouched, but called on the tensor: torch.compile cannot trace the unbound function."""
    return getattr(args[0], func.__name__)(*args[1:], **kwargs)
