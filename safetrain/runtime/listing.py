"""Reads many containers at once, to tell later which of them have changed and what they held.

Items are compared by identity, and no loop runs in Python unless something has changed.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from safetrain.compat import cpython

UNSET = object()
_FORWARD = "forward"  # A pass puts its own there, so it is no part of a module's state.


class Variable:
    """A closure's cell, a global, a slot or an attribute of a class."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        namespace = vars(owner) if isinstance(owner, type) else owner
        self.get: Callable[[], Any] = (
            functools.partial(namespace.get, name, UNSET)
            if type(owner) is dict or namespace is not owner
            else functools.partial(_attribute, owner, name)
        )

    def set(self, value: Any) -> None:
        plain: Any = type if isinstance(self.owner, type) else object
        if type(self.owner) is dict and value is UNSET:
            del self.owner[self.name]
        elif type(self.owner) is dict:
            self.owner[self.name] = value
        elif value is UNSET:
            plain.__delattr__(self.owner, self.name)
        else:
            plain.__setattr__(self.owner, self.name, value)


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
        self.names = [tuple([name for name in each if name != _FORWARD]) for each in modules]
        self._by_name = list(itertools.starmap(operator.itemgetter, self.names))
        self._counts = list(map(len, self.names))
        self._getters = [each.get for each in variables]
        # Most of a module's dicts are empty, and cost less if they are only seen to stay so.
        sizes = list(map(len, containers))
        self._empty = list(itertools.compress(containers, map(operator.not_, sizes)))
        self._filled = list(itertools.compress(containers, sizes))
        views = list(map(_views, self._filled))
        self._views = list(itertools.chain.from_iterable(views))
        self._owners = [index for index, own in enumerate(views) for _ in own]

    def read(self) -> Reading:
        """If this arrangement no longer fits, the reading is of a new one."""
        reading = self.read_as_arranged()
        return reading or Listing(self.containers, self.variables, self.modules).read()

    def changes(self, before: Reading) -> list[tuple[Any, Any]]:
        """Each that has changed, with what it held: a dict of a dict's, a list of any other's."""
        now = self.read_as_arranged()
        if now is not None and now.key == before.key:
            return []
        found: list[tuple[Any, Any]] = [
            (each, {} if isinstance(each, Mapping) else [])
            for each in itertools.compress(self._empty, map(len, self._empty))
        ]
        old, new = before.parts, self._parts() if now is None else now.parts
        resized = map(operator.ne, map(len, old), map(len, new))
        replaced = map(any, map(map, itertools.repeat(operator.is_not), old, new))
        differs = list(map(operator.or_, resized, replaced))
        grown = map(operator.ne, self._present_counts(), self._counts)
        for index in itertools.compress(itertools.count(), map(operator.or_, differs, grown)):
            module = self.modules[index]
            saved = Attributes(zip(self.names[index], old[index], strict=True))
            saved.update({_FORWARD: module[_FORWARD]} if _FORWARD in module else {})
            found.append((module, saved))
        start = len(self.modules)
        for index in dict.fromkeys(itertools.compress(self._owners, differs[start:])):
            first, container = start + bisect_left(self._owners, index), self._filled[index]
            if isinstance(container, Mapping):
                found.append((container, dict(zip(old[first], old[first + 1], strict=True))))
            else:
                found.append((container, list(old[first])))
        pairs = zip(self.variables, old[-1], new[-1], strict=True)
        return found + [(each, [was]) for each, was, value in pairs if was is not value]

    def read_as_arranged(self) -> Reading | None:
        """None if an empty container has been filled, or a module has other attributes."""
        if any(map(len, self._empty)) or list(self._present_counts()) != self._counts:
            return None
        try:
            parts = list(map(operator.call, self._by_name, self.modules))
        except KeyError:
            return None
        parts += map(tuple, self._views)
        parts.append(tuple(map(operator.call, self._getters)))
        items: tuple[Any, ...] = tuple(functools.reduce(operator.iadd, parts, []))
        return Reading(self, parts, items, (list(map(len, parts)), cpython.ids(items)))

    def _parts(self) -> list[tuple[Any, ...]]:
        """As a reading has them, also after an attribute has been deleted."""
        pairs = zip(self.modules, self.names, strict=True)
        parts = [tuple(map(each.get, names, itertools.repeat(UNSET))) for each, names in pairs]
        return [*parts, *map(tuple, self._views), tuple(map(operator.call, self._getters))]

    def _present_counts(self) -> Iterable[int]:
        has_forward = map(operator.contains, self.modules, itertools.repeat(_FORWARD))
        return map(operator.sub, map(len, self.modules), has_forward)


class Reading(NamedTuple):
    """What a listing has held at one moment."""

    listing: Listing
    parts: list[tuple[Any, ...]]  # Of each module, each view of a container, and the variables.
    items: tuple[Any, ...]  # The same, end to end.
    key: tuple[list[int], bytes]  # Equal for the same items, as long as those are alive.

    def is_current(self) -> bool:
        now = self.listing.read_as_arranged()
        return now is not None and now.key == self.key


def plain_type(container: Any) -> Any:
    """A subclass's own methods may refuse an edit, or do more than make it."""
    kinds = collections.OrderedDict, dict, list, set, collections.deque
    return next((kind for kind in kinds if isinstance(container, kind)), type(container))


def _views(container: Any) -> Iterable[Iterable[Any]]:
    """Live ones."""
    if type(container) is dict:
        return container, container.values()
    if isinstance(container, Mapping):
        kind = plain_type(container)
        return kind.keys(container), kind.values(container)
    return (container,)


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name, UNSET)
    except ValueError:  # A cell that has not been assigned yet.
        return UNSET
