"""Averaging and broadcasting many tensors in a few large messages."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from safetrain.runtime.ranks import Ranks

_BUCKET_BYTES = 25 * 2**20
_NO_GRADIENT, _DENSE, _SPARSE = range(3)


def average_gradients(parameters: Sequence[torch.Tensor], ranks: Ranks, group: Any = None) -> None:
    if not parameters:
        return
    # A parameter that no rank used keeps grad=None, as it would on one process.
    dense = []
    for parameter, kind in zip(parameters, ranks.largest(*map(_kind, parameters)), strict=True):
        if kind == _NO_GRADIENT:
            continue
        if parameter.grad is None:
            zeros = torch.zeros_like(parameter)
            parameter.grad = zeros.to_sparse(1) if kind == _SPARSE else zeros
        if kind == _SPARSE:
            dist.all_reduce(parameter.grad.div_(ranks.size), group=group)
        else:
            dense.append(parameter.grad)
    _in_buckets(dense, lambda flat: dist.all_reduce(flat.div_(ranks.size), group=group))


def broadcast(tensors: Iterable[torch.Tensor]) -> None:
    _in_buckets(tensors, lambda flat: dist.broadcast(flat.view(torch.uint8), src=0))


def _kind(parameter: torch.Tensor) -> int:
    if parameter.grad is None:
        return _NO_GRADIENT
    return _SPARSE if parameter.grad.is_sparse else _DENSE


@torch.no_grad()
def _in_buckets(tensors: Iterable[torch.Tensor], collective: Callable[[torch.Tensor], Any]) -> None:
    """Apply an in-place collective to many tensors in a few large messages."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    kinds = collections.defaultdict(list)
    for tensor in tensors:
        if tensor.numel() and tensor.layout is torch.strided:
            kinds[tensor.dtype, tensor.device].append(tensor)
    for same in kinds.values():
        ends = itertools.accumulate(tensor.nbytes for tensor in same)
        pairs = zip(ends, same, strict=True)
        for _, bucket in itertools.groupby(pairs, lambda pair: pair[0] // _BUCKET_BYTES):
            yield [tensor for _, tensor in bucket]
