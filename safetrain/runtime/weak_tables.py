"""Notes on tensors that outlast a call. torch refuses to swap a tensor that has a weak reference.

``Module.to``, ``load_state_dict`` and parametrizations may all swap, so the notes step aside then.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_tables: list[WeakIdKeyDictionary] = []
_swap = torch.utils.swap_tensors


def weak_table() -> WeakIdKeyDictionary:
    _tables.append(WeakIdKeyDictionary())
    return _tables[-1]


@functools.wraps(_swap)
def _swap_tensors(t1: Tensor, t2: Tensor) -> None:
    notes = [(table, x, table.pop(x)) for table in _tables for x in (t1, t2) if x in table]
    try:
        _swap(t1, t2)
    finally:
        for table, tensor, note in notes:
            table[tensor] = note


setattr(torch.utils, "swap_tensors", _swap_tensors)  # noqa: B010
