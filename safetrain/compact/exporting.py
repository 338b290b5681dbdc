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
from safetrain.runtime.tensors import Args, Function, Kwargs, widen_call

# Blocks in which a model is not guarded. A tracer runs the model again, to check its graph.
unguarding: list[Function] = []


@functools.cache
def install() -> None:
    exporters = {torch.export: "export", torch.onnx: "export", torch.jit: "trace trace_module"}
    for owner, names in exporters.items():
        for name in names.split():
            setattr(owner, name, _given_masters(getattr(owner, name)))


def _given_masters(export: Function) -> Function:
    @functools.wraps(export)
    def given_masters(*args: Any, **kwargs: Any) -> Any:
        model = args[0] if args else kwargs.get("mod", kwargs.get("func", kwargs.get("model")))
        with contextlib.ExitStack() as stack:
            for context in unguarding if isinstance(model, nn.Module) else ():
                stack.enter_context(context(model))
            if isinstance(model, nn.Module) and has_masters(model):
                stack.enter_context(widened(model))
                hook = model.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
                stack.callback(hook.remove)
            return export(*args, **kwargs)

    return given_masters


def _widen_inputs(model: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """This becomes a part of the graph, which so takes inputs of the examples' dtype."""
    return widen_call(args, kwargs)


def has_masters(model: nn.Module) -> bool:
    return any(has_low_bits(each) or copies.was_widened(each) for each in model.parameters())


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
