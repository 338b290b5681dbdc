"""Copies and puts back what a walk has found, one level deep."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterable
from typing import Any

from safetrain.compat import modules as private
from safetrain.guard.state.arrays import set_state, state_of
from safetrain.guard.state.reach import LONGEST_COPIED, Reach
from safetrain.runtime.listing import Attributes, Listing, Variable, plain_type


class Contents:
    """The items of each container within reach, and the state of each generator and array."""

    def __init__(self, reach: Reach) -> None:
        self._reach, self._readings = reach, [reach.reading] if reach.reading else []
        self._own: set[int] = set()
        if reach.containers or reach.assigned or reach.long:
            self._own = reach.own_ids()
            self._readings.append(reach.listing().read())
        self._copies: list[tuple[Any, Any]] = []  # As `items_of` gives them.
        if reach.long:
            self._copies = [(each, len(each)) for each in filter(_is_too_long, reach.long)]
            self._readings.append(Listing([x for x in reach.long if not _is_too_long(x)]).read())
        self._states = list(zip(reach.stateful, map(state_of, reach.stateful), strict=True))
        self.uncopied = reach.data_set
        if self.uncopied and not self.uncopied.is_constant:
            self.copy_data_set()

    def copy_data_set(self) -> bool:
        """False if it has changed since it was last copied, perhaps in this call."""
        data, self.uncopied = self.uncopied, None
        self._states += data.copy() if data else ()
        return not data or data.is_constant

    def __contains__(self, key: object) -> bool:
        """Whether the container with this id is put back."""
        return key in self._own or key in self._reach.restored

    def add(self, container: Any, items: Any) -> None:
        self._own.add(id(container))
        self._copies.append((container, items))

    def present(self) -> Contents:
        """The same containers as they are now."""
        now = copy.copy(self)
        now._readings = [each.listing.read() for each in self._readings]
        now._copies = [(each, items_of(each)) for each, _ in self._copies]
        now._states = [(each, state_of(each)) for each, _ in self._states]
        return now

    def changed(self, *, is_trusted: bool = False) -> list[tuple[Any, Any]]:
        """Each container that holds something else now, with the items that it had.

        A trusted call is taken to leave its modules alone if every other call has done so.
        """
        found = [pair for pair in self._copies if _has_changed(*pair)] if self._copies else []
        for reading in self._readings:
            edits = self._reach.edits if reading is self._reach.reading else set()
            if not (is_trusted and edits == {False}):
                changes = reading.listing.changes(reading)
                edits.add(bool(changes))
                found += [pair for pair in changes if id(pair[0]) in self] if changes else ()
        return found

    def restore(self) -> None:
        changed = self.changed()
        born = [x for x, items in changed if type(items) is Attributes and private.is_lazy(items)]
        # A lazy module stays initialised, without its hook, but has seen no data.
        kept = {
            id(each)
            for own in born
            for each in (own, *private.all_hooks(own), *private.hook_settings(own))
        }
        for container, items in changed:
            if id(container) not in kept:
                refill(container, items)
        for module in self._reach.lazy:
            if id(vars(module)) in kept and not private.is_lazy(vars(module)):
                getattr(module, "reset_running_stats", lambda: None)()
        for value, state in self._states:
            set_state(value, state)


def _is_too_long(container: Any) -> bool:
    """Such a list or dict only loses what was added."""
    return len(container) > LONGEST_COPIED and isinstance(container, list | dict)


def items_of(container: Any) -> Any:
    """A dict of a dict's items and a list of any other's; of a very long one, only the length."""
    if type(container) in (dict, list) and len(container) <= LONGEST_COPIED:
        return container.copy()
    if isinstance(container, Variable):
        return [container.get()]
    if _is_too_long(container):
        return len(container)
    if isinstance(container, dict):
        return dict(plain_type(container).items(container))
    return list(container)


def values_in(items: Any) -> Iterable[Any]:
    """Of what ``items_of`` has given."""
    return () if isinstance(items, int) else items.values() if isinstance(items, dict) else items


def _has_changed(container: Any, items: Any) -> bool:
    if isinstance(items, int):
        return len(container) != items
    now, before = list(values_in(items_of(container))), values_in(items)
    return len(now) != len(list(before)) or any(map(operator.is_not, now, before))


def refill(container: Any, items: Any) -> None:
    """Undo ``items_of``. Nothing unchanged is written to, as another thread may be reading."""
    if isinstance(container, Variable):
        if container.get() is not items[0]:
            container.set(items[0])
        return
    plain = plain_type(container)
    if isinstance(items, int):
        for _ in range(len(container) - items):
            (plain.popitem if isinstance(container, dict) else plain.pop)(container)
    elif isinstance(container, dict):
        for key in [key for key in container if key not in items]:
            plain.__delitem__(container, key)
        # For the order. But another thread may be running a module.
        if not (isinstance(items, Attributes) or all(map(operator.is_, container, items))):
            plain.clear(container)
        for key, value in items.items():
            if dict.get(container, key, plain) is not value:
                plain.__setitem__(container, key, value)
    elif len(container) != len(items) or not all(map(operator.is_, container, items)):
        plain.clear(container)
        (plain.update if plain is set else plain.extend)(container, items)
