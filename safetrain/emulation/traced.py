"""The widened kernel under ``torch.compile``, where the compiler decides what to save."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from safetrain.emulation.recomputed import call_widened
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, map_call, widen


def traced(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    return call_widened(func, *map_call(_widened_twice, args, kwargs), dtype)


def _widened_twice(tensor: Tensor) -> Tensor:
    """Once in forward and again in backward. Unasked, the compiler would save the wide tensor."""
    if tensor.dtype not in HALF or not torch.is_grad_enabled():
        return tensor
    return checkpoint(widen, tensor, use_reentrant=False)
