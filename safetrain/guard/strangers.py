"""Finds the modules that a loss function uses but that were not registered, such as a criterion.

Their buffers have to be part of the transaction too, or one bad batch would spoil them for good.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

from safetrain.precision import torch_private
from safetrain.precision.tree import ModelTree, Slot

_DEPTH = 3  # A lambda, the function that it calls, and that function's `self`.


def buffer_slots(function: Any, tree: ModelTree) -> list[Slot]:
    """The buffers of unregistered modules within reach of ``function``'s variables."""
    slots: list[Slot] = []
    seen: set[int] = set()
    modules = _modules_in_reach([function], _DEPTH)
    for module in modules:
        if module is not None and id(module) not in tree.names and id(module) not in seen:
            seen.add(id(module))
            buffers = torch_private.own_buffers(module)
            slots += [(buffers, name, value) for name, value in buffers.items()]
            modules += torch_private.children(module).values()
    return slots


def _modules_in_reach(values: Iterable[Any], depth: int) -> list[nn.Module | None]:
    found: list[nn.Module | None] = []
    for value in values:
        if isinstance(value, nn.Module):
            found.append(value)
        elif depth and value is not None:
            found += _modules_in_reach(_references(value), depth - 1)
    return found


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, types.FunctionType):
        named = map(value.__globals__.get, value.__code__.co_names)
        return [*map(_contents, value.__closure__ or ()), *(value.__defaults__ or ()), *named]
    if isinstance(value, types.MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, type | types.ModuleType):
        return ()
    attributes = getattr(value, "__dict__", {}).values()
    return [each for each in attributes if isinstance(each, nn.Module)]


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # A variable that has not been assigned yet.
        return None
