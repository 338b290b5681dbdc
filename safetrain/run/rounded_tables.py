"""Remembers the tables that ``model.half()`` rounds, such as rotary frequencies.

Training repairs a weight that has been rounded. Nothing repairs a table, and in a rotary one the
error grows with the position.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.runtime.tensors import HALF, Function

_originals: weakref.WeakKeyDictionary[nn.Module, dict[str, Tensor]] = weakref.WeakKeyDictionary()


def watch() -> None:
    for name in ("half", "bfloat16", "to", "type"):
        setattr(nn.Module, name, _remembering(getattr(nn.Module, name)))


@torch.inference_mode(False)  # The first call may be a validation.
def restore_tables(model: nn.Module) -> None:
    """Give the fp32 values back to each table that still holds what the cast made of them."""
    trains = any(each.requires_grad for each in model.parameters())
    for module in model.modules():
        for name, original in _originals.pop(module, {}).items():
            table = getattr(module, name, None)
            if not isinstance(table, Tensor) or table.is_meta or table.requires_grad:
                continue
            original = original.to(table.device)
            if table.dtype in HALF and torch.equal(table, original.to(table.dtype)):
                if not isinstance(table, nn.Parameter):
                    setattr(module, name, original)
                elif trains:
                    table.data = original


def _remembering(cast: Function) -> Function:
    @functools.wraps(cast)
    def remembering(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        before = list(_tables(model))
        result = cast(model, *args, **kwargs)
        for module, name, original in before:
            if (table := getattr(module, name)).is_meta:
                continue
            # A mask or an empty cache has lost nothing, and may be large.
            if table.dtype in HALF and not torch.equal(table.to(original), original):
                _originals.setdefault(module, {})[name] = original
        return result

    return remembering


def _tables(model: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Buffers, and frozen vectors. Frozen matrices are what the cast is meant to shrink."""
    for module in () if isinstance(model, torch.jit.ScriptModule) else model.modules():
        frozen = (x for x in module.named_parameters(recurse=False) if not x[1].requires_grad)
        vectors = (x for x in frozen if type(x[1]) is nn.Parameter and x[1].dim() == 1)
        for name, table in (*module.named_buffers(recurse=False), *vectors):
            is_plain = type(table) in (Tensor, nn.Parameter) and table.layout is torch.strided
            if is_plain and table.dtype is torch.float32 and not table.is_meta:
                yield module, name, table.detach()
