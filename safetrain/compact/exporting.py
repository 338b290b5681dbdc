"""An exporter is given fp32 copies of the 16-bit weights of a model that has masters.

It would miss a compact weight's low bits, and mix frozen 16-bit weights with widened ones.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compact import bits, copies
from safetrain.compact.masters import has_low_bits, is_compact, is_plain_half
from safetrain.compat.modules import own_parameters
from safetrain.compat.subclasses import without_subclasses
from safetrain.runtime.tensors import Function

# Blocks in which a model is not guarded. A tracer's check would make the copies compact again.
unguarding: list[Function] = []


@functools.cache
def install() -> None:
    """``torch.onnx.export`` calls the first."""
    for owner, name in ((torch.export, "export"), (torch.jit, "trace")):
        setattr(owner, name, _given_masters(getattr(owner, name)))


def _given_masters(export: Function) -> Function:
    @functools.wraps(export)
    def given_masters(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("mod", kwargs.get("func"))
        with contextlib.ExitStack() as stack:
            if isinstance(model, nn.Module) and any(map(_is_master, model.parameters())):
                for context in unguarding:
                    stack.enter_context(context(model))
                stack.enter_context(widened(model))
            return export(*args, **kwargs)

    return given_masters


def _is_master(weight: Tensor) -> bool:
    return has_low_bits(weight) or copies.was_widened(weight)


@contextlib.contextmanager
def widened(model: nn.Module, *, only_frozen: bool = False) -> Iterator[None]:
    """Has fp32 copies stand in for 16-bit weights."""

    def is_due(weight: Tensor | None) -> bool:
        if weight is None or (only_frozen and weight.requires_grad):
            return False
        return is_compact(weight) or is_plain_half(weight)

    tables = map(own_parameters, model.modules())
    found = [(table, name, x) for table in tables for name, x in table.items() if is_due(x)]
    with without_subclasses():  # Tied weights stay tied.
        wide = {id(x): nn.Parameter(bits.master(x.detach()), x.requires_grad) for *_, x in found}
    try:
        for table, name, each in found:
            table[name] = wide[id(each)]
        yield
    finally:
        for table, name, each in found:
            table[name] = each
