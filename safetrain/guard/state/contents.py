"""Copies and puts back what a walk has found, one level deep."""

from __future__ import annotations

import collections
import itertools
import operator
import random
from collections.abc import Iterable
from typing import Any

import torch

from safetrain.compat import modules as private
from safetrain.guard.state.reach import Reach, Variable
from safetrain.runtime.tensors import map_tuples, widen

# Copying this many items takes about 0.2 ms. A longer list or dict only loses what was added.
_LONGEST = 2**16
_flat = itertools.chain.from_iterable


class Contents:
    """The items of each container within reach, and the state of each generator and array."""

    def __init__(self, reach: Reach) -> None:
        self._modules = reach.modules
        self._attributes = list(map(vars, reach.modules))
        self._attribute_copies = list(map(dict.copy, self._attributes))
        self._members = list(_flat(map(private.members, self._attributes)))
        self._member_copies = list(map(dict, self._members))
        hooked = map(any, map(private.forward_hooks, self._attributes))
        self._hooks = {
            id(each): list(map(dict, private.hook_settings(each)))
            for each in itertools.compress(self._attributes, hooked)
        }
        self._containers = [(each, items_of(each)) for each in reach.containers]
        self._states = [(each, _state_of(each)) for each in reach.stateful]

    def add(self, container: Any, items: Any) -> None:
        self._containers.append((container, items))

    def restore(self) -> None:
        for module, now, saved in zip(
            self._modules, self._attributes, self._attribute_copies, strict=True
        ):
            if not private.is_lazy(saved):
                # Never emptied, as another thread may be running it. `forward` is a pass's own.
                for name in now.keys() - saved.keys() - {"forward"}:
                    del now[name]
                now.update(item for item in saved.items() if item[0] != "forward")
                if id(now) in self._hooks or any(private.forward_hooks(now)):
                    hooks: Any = self._hooks.get(id(now), itertools.repeat({}))
                    for container, items in zip(private.hook_settings(now), hooks, strict=False):
                        refill(container, items)
            elif not private.is_lazy(now):  # It stays initialised, but has seen no data.
                getattr(module, "reset_running_stats", lambda: None)()
        for container, items in (
            *zip(self._members, self._member_copies, strict=True),
            *self._containers,
        ):
            refill(container, items)
        for value, state in self._states:
            _set_state(value, state)

    def changed(self) -> list[tuple[Any, Any]]:
        """Each container that holds something else now, with the items that it had."""
        found = [(each, items) for each, items in self._containers if _has_changed(each, items)]
        for now, saved in (
            (self._attributes, self._attribute_copies),
            (self._members, self._member_copies),
        ):
            if _differ(now, saved):
                found += [pair for pair in zip(now, saved, strict=True) if _has_changed(*pair)]
        return found

    def widen_new_attributes(self) -> None:
        """State that forward leaves on a module, as a stateful RNN does, must suit fp32 code."""
        for each, items in self._containers:
            if isinstance(each, Variable) and (value := each.get()) is not items[0]:
                refill(each, [map_tuples(widen, value)])
        if not _differ(self._attributes, self._attribute_copies):
            return
        for now, saved in zip(self._attributes, self._attribute_copies, strict=True):
            if _differ([now], [saved]):
                for name in [name for name in now if now[name] is not saved.get(name)]:
                    now[name] = map_tuples(widen, now[name])


def items_of(container: Any) -> Any:
    """A dict of a dict's items and a list of any other's; of a very long one, only the length."""
    if isinstance(container, Variable):
        return [container.get()]
    if len(container) > _LONGEST and isinstance(container, list | dict):
        return len(container)
    if isinstance(container, dict):
        return dict(_plain_type(container).items(container))
    return list(container)


def values_in(items: Any) -> Iterable[Any]:
    """Of what ``items_of`` has given."""
    return () if isinstance(items, int) else items.values() if isinstance(items, dict) else items


def _has_changed(container: Any, items: Any) -> bool:
    now, before = list(values_in(items_of(container))), values_in(items)
    return len(now) != len(list(before)) or any(map(operator.is_not, now, before))


def refill(container: Any, items: Any) -> None:
    """Undo ``items_of``. Nothing unchanged is written to, as another thread may be reading."""
    if isinstance(container, Variable):
        if container.get() is not items[0]:
            container.set(items[0])
        return
    plain = _plain_type(container)
    if isinstance(items, int):
        for _ in range(len(container) - items):
            (plain.popitem if isinstance(container, dict) else plain.pop)(container)
    elif isinstance(container, dict):
        for key in [key for key in container if key not in items]:
            plain.__delitem__(container, key)
        if not all(map(operator.is_, container, items)):
            plain.clear(container)  # For the order.
        for key, value in items.items():
            if dict.get(container, key, plain) is not value:
                plain.__setitem__(container, key, value)
    elif len(container) != len(items) or not all(map(operator.is_, container, items)):
        plain.clear(container)
        (plain.update if plain is set else plain.extend)(container, items)


def _plain_type(container: Any) -> Any:
    """A subclass's own methods may refuse an edit, or do more than make it."""
    kinds = collections.OrderedDict, dict, list, set, collections.deque
    return next(kind for kind in kinds if isinstance(container, kind))


def _state_of(value: Any) -> Any:
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator) or hasattr(value, "get_state"):
        return value.get_state()
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    return value.tobytes() if _is_small_array(value) else None


def _set_state(value: Any, state: Any) -> None:
    if isinstance(value, random.Random):
        value.setstate(state)
    elif hasattr(value, "set_state"):
        value.set_state(state)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = state
    elif state is not None and value.tobytes() != state:
        value[...] = type(value)(value.shape, value.dtype, state)


def _is_small_array(array: Any) -> bool:
    plain = type(array).__name__ == "ndarray" and not array.dtype.hasobject
    return plain and array.flags.writeable and array.size <= _LONGEST


def _values(dicts: list[dict[str, Any]]) -> Iterable[Any]:
    return _flat(map(dict.values, dicts))


def _differ(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> bool:
    if sum(map(len, first)) != sum(map(len, second)):
        return True
    return any(map(operator.is_not, _values(first), _values(second)))
