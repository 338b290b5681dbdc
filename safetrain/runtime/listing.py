"""Reads many containers at once, to tell later which of them have changed and what they held.

Items are compared by identity, and no loop runs in Python unless something has changed.
"""

from __future__ import annotations

import collections
import functools
import operator
import types
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count, filterfalse, repeat, starmap
from typing import Any, NamedTuple

from safetrain.compat import cpython
from safetrain.compat import modules as private

UNSET = object()
_UNREAD = private.CONSTANT | {"forward"}  # A pass puts its own there.
_MAPS = frozenset({dict, collections.OrderedDict, types.MappingProxyType})
_PLAIN = _MAPS | {list, tuple, set, collections.deque}
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType


class Variable:
    """A closure's cell, a global, a slot or an attribute of a class."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        namespace = vars(owner) if isinstance(owner, type) else owner
        is_named = type(owner) is dict or namespace is not owner
        kind: type = type(owner)
        self._slot = None if is_named else _slot(kind, name)
        self.get: Callable[[], Any] = (
            functools.partial(namespace.get, name, UNSET)
            if is_named
            else functools.partial(_read_slot, self._slot, owner)
        )

    def set(self, value: Any) -> None:
        if self._slot is not None and value is UNSET:
            self._slot.__delete__(self.owner)
        elif self._slot is not None:
            self._slot.__set__(self.owner, value)
        elif type(self.owner) is dict and value is UNSET:
            del self.owner[self.name]
        elif type(self.owner) is dict:
            self.owner[self.name] = value
        elif value is UNSET:
            type.__delattr__(self.owner, self.name)
        else:
            type.__setattr__(self.owner, self.name, value)


class Attributes(dict[str, Any]):
    """A copy of a module's ``__dict__``."""


class Listing:
    """Containers, variables, and the ``__dict__`` of modules, arranged to be read quickly."""

    def __init__(
        self,
        containers: Sequence[Any],
        variables: Sequence[Variable] = (),
        modules: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.containers, self.variables, self.modules = containers, variables, modules
        self.names = [tuple(filterfalse(_UNREAD.__contains__, each)) for each in modules]
        self._by_name = list(starmap(operator.itemgetter, self.names))
        self._counts = list(self._present_counts())
        self._getters = [each.get for each in variables]
        # Most of a module's dicts are empty, and cost less if they are only seen to stay so.
        is_empty = [type(each) in _PLAIN and not each for each in containers]
        self._empty = list(compress(containers, is_empty))
        self._filled = list(compress(containers, map(operator.not_, is_empty)))
        self._views: list[Iterable[Any]] = []  # Live ones: a dict's keys and values, or the items.
        self._starts: list[int] = []  # For each container, the number of its first part.
        for each in self._filled:
            self._starts.append(len(modules) + len(self._views))
            kind = dict if type(each) is dict else plain_type(each)
            self._views += (kind.keys(each), kind.values(each)) if kind in _MAPS else (each,)

    def read(self) -> Reading:
        """If this arrangement no longer fits, the reading is of a new one."""
        reading = self.read_as_arranged()
        return reading or Listing(self.containers, self.variables, self.modules).read()

    def read_as_arranged(self) -> Reading | None:
        """None if an empty container has been filled, or a module has other attributes."""
        if any(self._empty) or list(self._present_counts()) != self._counts:
            return None
        try:
            parts = list(map(operator.call, self._by_name, self.modules))
        except KeyError:
            return None
        parts += map(tuple, self._views)
        parts.append(tuple(map(operator.call, self._getters)))
        items: tuple[Any, ...] = tuple(functools.reduce(operator.iadd, parts, []))
        return Reading(self, parts, items, (list(map(len, parts)), cpython.ids(items)))

    def changes(self, before: Reading) -> list[tuple[Any, Any]]:
        """Each that has changed, with what it held: a dict of a dict's, a list of any other's."""
        now = self.read_as_arranged()
        if now is not None and now.key == before.key:
            return []
        old, new = before.parts, self._parts() if now is None else now.parts
        resized = map(operator.ne, map(len, old), map(len, new))
        replaced = map(any, map(map, repeat(operator.is_not), old, new))
        differs = list(map(operator.or_, resized, replaced))
        found: list[tuple[Any, Any]] = []
        grown = map(operator.ne, self._present_counts(), self._counts)
        for index in compress(count(), map(operator.or_, differs, grown)):
            module, saved = self.modules[index], zip(self.names[index], old[index], strict=True)
            unread = {name: module[name] for name in module.keys() & _UNREAD}
            found.append((module, Attributes(saved, **unread)))
        parts = compress(count(len(self.modules)), differs[len(self.modules) : -1])
        for index in dict.fromkeys(bisect_right(self._starts, part) - 1 for part in parts):
            each, start = self._filled[index], self._starts[index]
            is_map = plain_type(each) in _MAPS
            items = dict(zip(*old[start : start + 2], strict=True)) if is_map else list(old[start])
            found.append((each, items))
        found += [(x, {} if type(x) in _MAPS else []) for x in filter(None, self._empty)]
        values = zip(self.variables, old[-1], new[-1], strict=True)
        return found + [(each, [was]) for each, was, value in values if was is not value]

    def _parts(self) -> list[tuple[Any, ...]]:
        """As a reading has them, also after an attribute has been deleted."""
        pairs = zip(self.modules, self.names, strict=True)
        parts = [tuple(map(each.get, names, repeat(UNSET))) for each, names in pairs]
        return [*parts, *map(tuple, self._views), tuple(map(operator.call, self._getters))]

    def _present_counts(self) -> Iterable[int]:
        has_forward = map(operator.contains, self.modules, repeat("forward"))
        return map(operator.sub, map(len, self.modules), has_forward)


class Reading(NamedTuple):
    """What a listing has held at one moment."""

    listing: Listing
    parts: list[tuple[Any, ...]]  # Of each module, each view of a container, and the variables.
    items: tuple[Any, ...]  # The same, end to end.
    key: tuple[list[int], bytes]  # Equal for the same items, as long as those are alive.


def plain_type(container: Any) -> Any:
    """A subclass's own methods may refuse an edit, or do more than make it."""
    return next(kind for kind in type(container).__mro__ if kind in _PLAIN)


@functools.lru_cache(maxsize=4096)
def _slot(kind: type, name: str) -> Any:
    """Past a property that hides it in a subclass, as one of ``Path`` does in Python 3.13."""
    found = (vars(base).get(name) for base in kind.__mro__)
    return next(each for each in found if isinstance(each, _SLOTS))


def _read_slot(slot: Any, owner: Any) -> Any:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):  # A slot or a cell that has not been assigned yet.
        return UNSET
