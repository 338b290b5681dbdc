"""Keeps the walk of a model from call to call, since checking it costs far less than making it."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from safetrain.guard.state.reach import ATOMS, LONGEST, Reach, Variable
from safetrain.precision.tree import ModelTree

_is_leaf = operator.attrgetter("is_leaf")


def reach_of(tree: ModelTree, modules: Sequence[nn.Module], others: Iterable[Any]) -> Reach:
    """What a call of some of a tree's modules can reach, with its arguments or its function."""
    key = tuple(map(id, modules))
    kept = tree.walks.get(key)
    if isinstance(kept, _Walk) and kept.is_current():
        reach = kept.reach.extended(others)
        reach.modules += [each for each in modules if id(each) in kept.called]
        return reach
    reach = Reach(modules)
    reach.version = _version_of(reach)
    # State that each call replaces is not worth keeping, and would hold on to memory.
    tensors = list(map(id, reach.leaves))
    lasts = kept == tensors and not reach.has_graphs
    tree.walks[key] = _Walk(reach, key) if lasts else tensors
    return reach.extended(others)


def _version_of(reach: Reach) -> int:
    forwards = {id(vars(each).get("forward", reach)) for each in reach.modules}
    values = [each for view in reach.views for each in view if id(each) not in forwards]
    values += map(Variable.get, reach.variables)
    return hash(tuple(map(_described, values)))


def _described(value: Any) -> Any:
    if type(value) in ATOMS:
        return repr(value)
    if isinstance(value, nn.Parameter):
        return id(value), value.dtype, value.requires_grad
    if isinstance(value, Tensor):
        return value.dtype
    if type(value) is tuple:
        return tuple(map(_described, value))
    return id(value) if callable(value) else type(value)


class _Walk:
    def __init__(self, reach: Reach, key: tuple[int, ...]) -> None:
        # Without the modules that are called: one of them may own the tree, and so this walk.
        self.reach, self.called = copy.copy(reach), {*key} & {*map(id, reach.modules)}
        self.reach.modules = [each for each in reach.modules if id(each) not in self.called]
        named = [each for each in reach.variables if type(each.owner) is dict]
        distinct = {(id(each.owner), each.name): each for each in named}.values()
        self._globals = [each.owner for each in distinct], [each.name for each in distinct]
        # A class's attributes are among the views.
        self._others = [v for v in reach.variables if not isinstance(v.owner, dict | type)]
        self._values = self._read()

    def is_current(self) -> bool:
        reach, values = self.reach, self._read()
        return (
            len(values) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and all(map(_is_leaf, reach.leaves))
            and all(len(each) > LONGEST for each in reach.long)
        )

    def _read(self) -> list[Any]:
        variables = map(dict.get, *self._globals), map(Variable.get, self._others)
        return functools.reduce(operator.iadd, (*self.reach.views, *variables), [])
