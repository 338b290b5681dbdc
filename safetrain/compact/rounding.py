"""During a pass, compact parameters are plain bf16 ones, which cost nothing and compile."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator

from torch import Tensor, nn

from safetrain.compact import gradients
from safetrain.compact.tensors import CompactParameter, with_low_bits
from safetrain.compat import modes

_rounded: set[int] = set()  # The ids of the parameters that a pass has made plain.


def is_rounded(parameter: Tensor) -> bool:
    return id(parameter) in _rounded


@contextlib.contextmanager
def rounded(parameters: Iterable[Tensor], exact: Collection[int]) -> Iterator[None]:
    """Those whose ids are in ``exact`` show their masters, also if an outer pass hides them."""
    parameters = list(parameters)
    inner = [each for each in parameters if id(each) in exact and id(each) in _rounded]
    plain = [
        each for each in parameters if type(each) is CompactParameter and id(each) not in exact
    ]
    try:
        _switch(inner, plain)
        yield
    finally:
        _switch(plain, inner)


def _switch(exposed: Iterable[Tensor], hidden: Iterable[Tensor]) -> None:
    for each in exposed:
        expose(each)
    for each in hidden:
        _rounded.add(id(each))
        each.__class__ = nn.Parameter


def expose(parameter: Tensor) -> None:
    """Let a parameter that is ``rounded`` show its master again, as for an edit."""
    if id(parameter) in _rounded:
        parameter.__class__ = CompactParameter
        _rounded.discard(id(parameter))


def before_write(target: Tensor) -> None:
    """An edit inside a pass, of a weight or of a view of it, is one of the master."""
    if is_rounded(target):
        expose(target)
    elif _rounded and type(target) is Tensor and not modes.function_transforms_active():
        with modes.without_torch_function():
            if not (target.is_nested or gradients.is_sum(target)):
                with_low_bits(target)
