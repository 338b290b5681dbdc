"""Runs an elementwise function of flat tensors, compiled if it can be, in few calls."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from safetrain.compact import callers
from safetrain.compat import compiler, foreach
from safetrain.compat.flat_graphs import FlatGraph

Item = TypeVar("Item")
Row = Sequence[Tensor]  # A function's operands for one weight.

# Eager operators need about 40 bytes for each element, so pieces of this share of all the weights
# add under a byte to each. A piece has some thirty kernels to launch, hence the floor.
_PIECE_SHARE, _LEAST_PIECE = 1 / 64, 2**12
# Joining rows takes about ten launches, so it pays if more than that fit in a piece. It also
# triples the bytes moved, which at a million elements costs a GPU what a call costs the host.
_LEAST_JOINED, _LARGEST_JOINED = 16, 2**20
_uncompiled: set[str] = set()  # The types of device on which compiling has failed.


def piece_of(total: int) -> int:
    """How many elements may have temporaries at once, in a model of this many."""
    return max(int(total * _PIECE_SHARE), _LEAST_PIECE)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    if tensor.is_contiguous():
        return True
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(order).is_contiguous()


def flattened(tensors: Row) -> list[Tensor]:
    """In the order of their memory, which must be dense and alike."""
    size = (tensors[0].numel(),)
    return [each.as_strided(size, (1,)) for each in tensors]


def chunks(
    items: Iterable[Item], size: Callable[[Item], int], limit: float
) -> Iterator[list[Item]]:
    chunk: list[Item] = []
    total = 0
    for item in items:
        if chunk and total + size(item) > limit:
            yield chunk
            chunk, total = [], 0
        chunk.append(item)
        total += size(item)
    yield from [chunk] if chunk else []


def run(function: Callable[..., None], rows: Iterable[Row], piece: int, *numbers: Tensor) -> None:
    """On one device. The function writes to each operand of a row but the first."""
    limit, small = min(piece // _LEAST_JOINED, _LARGEST_JOINED), []
    for row in rows:  # The device works on each while the host prepares the next.
        if _size(row) > limit:
            _call(function, row, piece, numbers)
        else:
            small.append(row)
    for chunk in chunks(small, _size, piece):
        if len(chunk) == 1:
            _call(function, chunk[0], piece, numbers)
            continue
        columns, sizes = list(zip(*chunk, strict=True)), list(map(_size, chunk))
        joined = list(map(torch.cat, columns))
        _call(function, joined, piece, numbers)
        for column, values in zip(columns[1:], joined[1:], strict=True):
            foreach.copy_(column, values.split_with_sizes(sizes))


def _size(row: Row) -> int:
    return row[0].numel()


def _call(function: Callable[..., None], row: Row, piece: int, numbers: Row) -> None:
    device = row[0].device
    if device.type not in _uncompiled and FlatGraph.serves(_size(row)):
        try:
            return _compiled(function, device)(row, numbers)
        except Exception as error:
            if not compiler.is_compiler_error(error):
                raise
            _uncompiled.add(device.type)
            cause = str(error).strip().partition("\n")[0]
            text = f"the update of compact weights runs uncompiled, and slower: {cause}"
            callers.logger.warning(callers.about(row, text))
    for part in zip(*(each.split(piece) for each in row), strict=True):
        function(*part, *numbers)
    return None


@functools.cache
def _compiled(function: Callable[..., None], device: torch.device) -> FlatGraph:
    return FlatGraph(function)
