"""During a pass, compact parameters are plain bf16 ones, which cost nothing and compile."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn

from safetrain.compact.masters import hidden, is_rounded
from safetrain.compact.tensors import CompactParameter, with_low_bits
from safetrain.compat import modes


@contextlib.contextmanager
def rounded(parameters: Mapping[int, Tensor], exact: Collection[int]) -> Iterator[None]:
    """By id. Those in ``exact`` show their masters, also if an outer pass hides them."""
    inner = {key: parameters[key] for key in hidden.intersection(exact) if key in parameters}
    plain = {key: each for key, each in parameters.items() if type(each) is CompactParameter}
    for key in exact:
        plain.pop(key, None)
    try:
        _switch(inner, plain)
        yield
    finally:
        _switch(plain, inner)


def _switch(to_expose: Mapping[int, Tensor], to_hide: Mapping[int, Tensor]) -> None:
    for key in hidden.intersection(to_expose):
        to_expose[key].__class__ = CompactParameter
    hidden.difference_update(to_expose)
    hidden.update(to_hide)
    for each in to_hide.values():
        each.__class__ = nn.Parameter


def expose(parameter: Tensor) -> None:
    """Let a parameter that is ``rounded`` show its master again, as for an edit."""
    _switch({id(parameter): parameter}, {})


def before_write(target: Tensor) -> None:
    """An edit inside a pass, of a weight or of a view of it, is one of the master."""
    if is_rounded(target):
        expose(target)
    elif hidden and type(target) is Tensor and not modes.function_transforms_active():
        with modes.without_torch_function():
            if not target.is_nested:
                with_low_bits(target)
