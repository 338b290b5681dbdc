"""Takes a call apart: into tensors, which a graph copies in, and the rest, which it freezes."""

from __future__ import annotations

import collections
import copy
import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain.guard.state.reach import ATOMS, LONGEST
from safetrain.runtime.tensors import tensors_in

_CONTAINERS = tuple, list, dict, collections.UserDict, types.SimpleNamespace


class Slot(NamedTuple):
    """What a tensor must have to take another's place in a graph."""

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


class Call:
    """A function that takes no arguments, since it is a partial or a closure.

    Two calls with equal ``signature``s differ only in the values of their ``tensors``.
    """

    def __init__(self, function: Callable[[], Any], device: torch.device) -> None:
        self.function, self._device = function, device
        self.tensors: list[Tensor] = []
        self.signature: list[Any] = []
        self._positions: dict[int, tuple[int, Any]] = {}  # By id, of what has been described.
        self._describe(function)

    def given(self, tensors: Sequence[Any]) -> Callable[[], Any]:
        """The same call on other tensors."""
        made = dict(zip(map(id, self.tensors), tensors, strict=True))

        def rebuilt(value: Any) -> Any:
            if id(value) not in made:
                made[id(value)] = value  # For a container that holds itself.
                if parts := _parts(value):
                    made[id(value)] = _with_parts(value, list(map(rebuilt, parts[1])))
            return made[id(value)]

        return rebuilt(self.function)

    def _describe(self, value: Any) -> None:
        kind, signature = type(value), self.signature
        if kind in ATOMS or issubclass(kind, float) or (kind is tuple and not value):
            signature.append((kind, value))
        elif id(value) in self._positions:
            signature.append(self._positions[id(value)][0])
        else:
            self._positions[id(value)] = len(signature), value
            if kind is Tensor and self._is_data(value):
                self.tensors.append(value)
                signature.append(Slot(value.shape, value.stride(), value.dtype))
            elif parts := _parts(value):
                signature.append([kind, parts[0]])
                for part in parts[1]:
                    self._describe(part)
            else:  # `Frozen` keeps it alive, so its id is not used again.
                signature.append([kind, _identity(value)])

    def _is_data(self, tensor: Tensor) -> bool:
        dense = tensor.layout is torch.strided and not (tensor.is_nested or vars(tensor))
        return dense and tensor.device == self._device and not tensor.requires_grad


def difference(before: list[Any], now: list[Any]) -> str:
    """In words, between two signatures that differ."""
    old, new = next(pair for pair in zip(before, now, strict=False) if pair[0] != pair[1])
    if isinstance(old, Slot) and isinstance(new, Slot):
        return f"the batch's shapes keep changing, last from {[*old.shape]} to {[*new.shape]}"
    if type(old) is type(new) is tuple:
        return f"an argument keeps changing, last from {old[1]!r:.40} to {new[1]!r:.40}"
    kind = new[0].__name__ if isinstance(new, list) else "value"
    return (
        f"each call brings another {kind}, and a graph takes in only tensors that are on its "
        "device and need no gradient, also in tuples, lists, dicts and dataclasses"
    )


def _identity(value: Any) -> Hashable:
    """A bound method is made anew at each use."""
    return (
        (id(value.__self__), id(value.__func__)) if type(value) is types.MethodType else id(value)
    )


def _parts(value: Any) -> tuple[Any, list[Any]] | None:
    """A container's layout and its items."""
    if type(value) is functools.partial:
        return _identity(value.func), [value.args, value.keywords]
    if type(value) is types.FunctionType:
        try:
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
        except ValueError:  # One has not been assigned yet.
            return None
        return value.__code__, [value.__defaults__, value.__kwdefaults__, *cells]
    is_record = hasattr(type(value), "__dataclass_fields__") and not isinstance(value, nn.Module)
    if not (is_record or isinstance(value, _CONTAINERS)) or len(items := _items(value)) > LONGEST:
        return None
    attributes = _attributes(value)
    return (list(items), list(attributes)), [*items.values(), *attributes.values()]


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value[: LONGEST + 1]))
    return dict(value.items()) if isinstance(value, dict) else {}


def _attributes(value: Any) -> dict[str, Any]:
    """Without private notes, such as a tokenizer leaves on its batch."""
    found = dict(getattr(value, "__dict__", ()))
    found |= {
        name: getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ())
    }
    return {k: v for k, v in found.items() if k[0] != "_" or next(tensors_in(v), None) is not None}


def _with_parts(value: Any, parts: list[Any]) -> Any:
    if type(value) is functools.partial:
        return functools.partial(value.func, *parts[0], **parts[1])
    if type(value) is types.FunctionType:
        cells = tuple(map(types.CellType, parts[2:]))
        function = types.FunctionType(value.__code__, value.__globals__, None, parts[0], cells)
        function.__kwdefaults__ = parts[1]
        return function
    keys = list(_items(value))
    items, attributes = parts[: len(keys)], parts[len(keys) :]
    if isinstance(value, tuple):
        other = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    else:
        other = copy.copy(value)
        for key, item in zip(keys, items, strict=True):
            other[key] = item
    for name, item in zip(_attributes(value), attributes, strict=True):
        object.__setattr__(other, name, item)
    return other
