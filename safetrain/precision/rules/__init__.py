"""What each class of the operator table does with a call.

The table is on where torch.autocast's flag is. Where the flag is off, in backward or under
``autocast(enabled=False)``, nothing is narrowed and only mixed operands are reconciled.
"""

import functools
from typing import Any

from safetrain.precision import operators
from safetrain.precision.mode import Rule
from safetrain.precision.rules import (
    asserting,
    attentions,
    conversions,
    differentiation,
    extensions,
    gates,
    in_place,
    matmuls,
    pure,
)
from safetrain.runtime.tensors import Function

_MODULES = asserting, attentions, conversions, differentiation, extensions, gates, in_place, matmuls
_NAMED: dict[str, Any] = {
    name: value for module in (*_MODULES, pure) for name, value in vars(module).items()
}
# An fp32 pass converts nothing, but has to see writes, to undo them for a batch that it drops.
_IN_FP32 = {
    **dict.fromkeys(operators.IN_PLACE, "editing"),
    "registered": "registered_in_fp32",
    **{name: name for name in ("editing_each", "embedding", "collective", "pointing")},
    **{name: name for name in ("tensor_backward", "backward", "grad", "method")},
}


@functools.cache
def by_name(*, mixed: bool) -> dict[str, Rule]:
    """The function in this package for each class of the operator table."""
    names = {*operators.classes().values(), "checkpointed", "registered"}
    chosen = {name: name for name in names} if mixed else _IN_FP32
    return {name: _NAMED[rule] for name, rule in chosen.items()}


@functools.cache
def by_function(*, mixed: bool) -> dict[Function, Rule]:
    rules, classes = by_name(mixed=mixed), operators.classes()
    return {function: rules[name] for function, name in classes.items() if name in rules}
