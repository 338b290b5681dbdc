"""What each class of the operator table does with a call.

The table is on where torch.autocast's flag is. Where the flag is off, in backward or under
``autocast(enabled=False)``, nothing is narrowed and only mixed operands are reconciled.
"""

import functools

from safetrain.precision import operators
from safetrain.precision.casting import Function
from safetrain.precision.mode import Rule
from safetrain.precision.rules import attentions, differentiation, in_place, matmuls, pure


@functools.cache
def rules() -> dict[Function, Rule]:
    """The operator table, with each class's name replaced by its function in this package."""
    named = vars(matmuls) | vars(attentions) | vars(pure) | vars(in_place) | vars(differentiation)
    return {function: named[name] for function, name in operators.classes().items()}
