"""Changing the dtype of the tensors in a call's arguments or a function's result."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

HALF = (torch.float16, torch.bfloat16)
# float64 is left alone everywhere: whoever asked for it meant it.
CASTABLE = (*HALF, torch.float32)
_CONSTANTS = frozenset({int, float, bool, str, type(None)})

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def map_call(
    convert: Callable[[Tensor], Tensor], args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """An operator's arguments with every tensor converted, also those in lists and tuples."""
    if kwargs:
        kwargs = dict(zip(kwargs, _map_operands(convert, kwargs.values()), strict=True))
    return tuple(_map_operands(convert, args)), kwargs


def widen_call(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """``map_call(widen, ...)``, which is spared where there is plainly nothing to widen."""
    if kwargs and _may_hold_half(kwargs.values()):
        return map_call(widen, args, kwargs)
    return (tuple(_map_operands(widen, args)) if _may_hold_half(args) else args), kwargs


def _may_hold_half(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if value.dtype in HALF:
                return True
        elif kind not in _CONSTANTS:
            return True
    return False


def _map_operands(convert: Callable[[Tensor], Tensor], values: Iterable[Any]) -> list[Any]:
    # On the path of most operators, so types are compared before the slower isinstance is asked.
    mapped = []
    for value in values:
        kind = type(value)
        if kind in _CONSTANTS:
            mapped.append(value)
        elif kind is tuple or kind is list:
            mapped.append(kind(_map_operands(convert, value)))
        else:
            mapped.append(convert(value) if isinstance(value, Tensor) else value)
    return mapped


def map_tuples(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Convert a tensor or a tuple's tensors. Lists and dicts stay, as their owner may edit them."""
    if isinstance(value, Tensor):
        return convert(value)
    if type(value) is tuple:
        return tuple([map_tuples(convert, item) for item in value])
    return value


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested tuples, lists, dicts and dataclasses with every tensor converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(convert, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = map_tensors(convert, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(convert, getattr(value, field.name)))
        return record
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and mappings."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
