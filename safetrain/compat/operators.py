"""Operators' schemas, and the operators that have no public name."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import foreach
from safetrain.compat.lookup import function

_schemas = function("torch._C._jit_get_schemas_for_operator", "the operator table")
_norms = function("torch._foreach_norm", "checking gradients")
_FLASH = "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu"
_attention_choice = function("torch._fused_sdp_choice", "attention on this CPU")
cpu_flash = function(f"{_FLASH}.default", "attention on this CPU")
cpu_flash_backward = function(f"{_FLASH}_backward.default", "attention on this CPU")

# The types of what ``torch.ops`` holds.
REGISTERED = frozenset({type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)})


def is_pure(name: str) -> bool:
    """Whether ``aten::name`` maps tensors to new tensors, with no alias annotation."""
    schemas = [
        schema
        for schema in _schemas(f"aten::{name}")
        if not any(argument.is_out for argument in schema.arguments)
    ]
    arguments = [argument for schema in schemas for argument in schema.arguments]
    returns = [result for schema in schemas for result in schema.returns]
    return all(
        any("Tensor" in str(value.type) for value in values)
        and all(value.alias_info is None for value in values)
        for values in (arguments, returns)
    )


@functools.cache
def written_arguments(operator: Any) -> frozenset[int | str]:
    """The positions and names of the arguments that an operator of ``torch.ops`` may write to."""
    packet = hasattr(operator, "overloads")
    overloads = [getattr(operator, name) for name in operator.overloads()] if packet else [operator]
    return frozenset(
        key
        for overload in overloads
        for position, argument in enumerate(overload._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
        for key in ([argument.name] if argument.kwarg_only else [argument.name, position])
    )


def fused_edits() -> list[Callable[..., Any]]:
    """The functions that write to each tensor of a list."""
    names = (name for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_"))
    return [getattr(torch, name) for name in names]


def norms(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    """The norm of each tensor, in one fused call."""
    return list(_norms(list(tensors), order)) if tensors else []


def multiply_(tensors: Sequence[Tensor], factor: float | Tensor) -> None:
    if isinstance(factor, Tensor):
        for device in {tensor.device for tensor in tensors}:
            foreach.mul_([each for each in tensors if each.device == device], factor.to(device))
        return
    # Where the call is not fused, torch would convert a Python number anew for each tensor.
    exact = math.frexp(factor)[0] == 0.5 and 2.0**-126 <= factor <= 2.0**127
    dtype = torch.float32 if exact else torch.float64
    foreach.mul_(list(tensors), torch.full((), factor, dtype=dtype, device="cpu"))


def uses_cpu_flash_attention(query: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether ``scaled_dot_product_attention`` would hand these arguments to ``cpu_flash``."""
    flash = torch.nn.attention.SDPBackend.FLASH_ATTENTION.value
    return query.is_cpu and _attention_choice(query, *args, **kwargs) == flash
