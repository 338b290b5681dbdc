"""Finds the bf16 copies of weights that are about to train, so that an average in one can move.

A copy that was made before the weights had masters shares nothing with them, and an update such as
``mean.copy_(0.999 * mean + 0.001 * weight)`` shows no operator both. So it is known by its values.
It takes no more memory until it is edited, and its own model computes as before.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

from safetrain.compact import bits, traced
from safetrain.compact.masters import is_near
from safetrain.compact.rounding import is_rounded
from safetrain.compact.tensors import CopiedParameter, CopiedTensor
from safetrain.compat import autograd, modes

_CLASSES: dict[type, type[Tensor]] = {Tensor: CopiedTensor, nn.Parameter: CopiedParameter}
_SAMPLE = 256  # Elements of each tensor, so that a search of a large model reads little.


def adopt_copies(weights: Collection[Tensor]) -> None:
    """Every plain bf16 tensor that is near one of these weights keeps low bits from now on."""
    with modes.without_torch_function(), torch.no_grad():
        by_shape = defaultdict(list)
        for each in filter(_is_dense_bf16, weights):
            by_shape[each.shape].append(each)
        if not by_shape:
            return
        samples: dict[torch.Size, Tensor] = {}
        for each in _candidates(weights):
            if each.shape not in by_shape:
                continue
            if each.shape not in samples:
                samples[each.shape] = torch.stack(list(map(_sample, by_shape[each.shape])))
            is_resumed = bits.low_of(each) is not None  # And may lag far behind.
            if is_resumed or is_near(_sample(each), samples[each.shape]).any():
                traced.install()
                each.__class__ = _CLASSES[type(each)]


def _candidates(weights: Collection[Tensor]) -> Iterator[Tensor]:
    """Not the weights' own memory, a gradient, or a tensor that is being trained."""
    plain = [each for each in gc.get_objects() if type(each) in _CLASSES]
    leaves = [each for each in plain if _is_dense_bf16(each) and each.is_leaf]
    taken = [*weights, *(each.grad for each in (*leaves, *weights) if each.grad is not None)]
    storages = set(map(autograd.storage_id, filter(_is_dense_bf16, taken)))
    for each in leaves:
        if each.grad is None and not is_rounded(each) and autograd.storage_id(each) not in storages:
            yield each


def _is_dense_bf16(tensor: Tensor) -> bool:
    """With memory of its own, which FSDP may have freed, and a ``torch.func`` transform lacks."""
    if tensor.dtype is not torch.bfloat16 or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.is_meta:
        return False
    try:
        return tensor.data_ptr() != 0 and tensor.untyped_storage().size() > 0
    except RuntimeError:
        return False


def _sample(tensor: Tensor) -> Tensor:
    return tensor.flatten()[:: max(tensor.numel() // _SAMPLE, 1)].to("cpu", torch.float32)
