"""Keeps the walk of a module from call to call, since checking it costs far less than making it."""

from __future__ import annotations

import marshal
import operator
from collections.abc import Iterable, Sequence, Set
from itertools import compress, count, filterfalse, repeat
from typing import Any, NamedTuple

from torch import Tensor, nn

from safetrain.compat import cpython, modes
from safetrain.compat import modules as private
from safetrain.guard.state.arrays import DataSet, is_small_array
from safetrain.guard.state.buffers import Grouping
from safetrain.guard.state.reach import ATOMS, LONGEST, LONGEST_COPIED, Reach, is_leaf
from safetrain.precision.engine import Engine
from safetrain.precision.tree import ModelTree
from safetrain.runtime.listing import Reading

_NUMBERS = frozenset({bool, int, float})
_dtype, _device, _requires_grad = map(operator.attrgetter, ("dtype", "device", "requires_grad"))


class ModelState(NamedTuple):
    """What some modules can reach at one moment."""

    walk: Walk
    reading: Reading
    tensors: list[Tensor]
    leaves: list[Tensor]
    kinds: tuple[Any, ...]  # The tensors' dtypes, and which parameters are trained.


def refresh(engine: Engine, part: nn.Module | None, *, trains: bool = True) -> ModelState | None:
    """``engine.refresh`` before a call, with one reading that also serves ``reach_of``."""
    tree, revision = engine.tree, engine.tree.revision
    modules = list(tree.roots.values()) if part is None else [part]
    walk = tree.walks.get(tuple(map(id, modules)), _NO_RECORD).walk
    with modes.without_torch_function():
        state = walk and walk.present_state()
        if state:
            modules += walk.children
            places = list(map(_device, state.tensors)), cpython.ids(tuple(map(vars, modules)))
            facts = revision, state.kinds, places, list(map(type, modules))
    engine.refresh(trains=trains, part=part, is_unchanged=bool(state) and facts == walk.refreshed)
    if not state or tree.revision != revision:
        return None
    walk.refreshed = facts
    return state


def reach_of(
    tree: ModelTree,
    modules: Sequence[nn.Module],
    others: Iterable[Any],
    state: ModelState | None = None,
) -> Reach:
    """What a call of some of a tree's modules can reach, with its arguments or its function.

    ``state`` is what ``refresh`` has returned, if none of the user's code has run since.
    """
    if state is None:
        key = tuple(map(id, modules))
        record = tree.walks.get(key, _NO_RECORD)
        with modes.without_torch_function():
            if (state := record.walk and record.walk.present_state()) is None:
                state, tree.walks[key] = _walk_anew(modules, record)
    return _CallReach([*others, *private.parametrization_caches()], state)


class _Record(NamedTuple):
    """Of the latest walk of some modules."""

    walk: Walk | None  # If it is worth keeping.
    owned: bytes  # The ids of what it would keep alive.
    attributes: frozenset[int]  # The ids of the attributes that are collections of tensors.


_NO_RECORD = _Record(None, b"", frozenset())


def _walk_anew(modules: Sequence[nn.Module], before: _Record) -> tuple[ModelState, _Record]:
    """A walk is kept once two in a row have found the same containers.

    So it passes over a collection of tensors that each call replaces, such as an LSTM's state.
    """
    reach = Reach(modules)
    attributes = frozenset(map(id, filter(_has_only_tensors, reach.attributes)))
    is_unsettled = before.walk is None and before is not _NO_RECORD
    if replaced := attributes - before.attributes if is_unsettled else frozenset():
        reach = Reach(modules, replaced)
    reading = reach.listing(with_read_only=True).read()
    walk = Walk(reach, reading, replaced)
    lasts = walk.owned == before.owned and walk.can_be_kept()
    return walk.state_in(reading), _Record(walk if lasts else None, walk.owned, attributes)


def _has_only_tensors(value: Any) -> bool:
    items = value.values() if type(value) is dict else value
    return type(value) in (tuple, list, dict) and set(map(type, items)) <= {Tensor, type(None)}


class _CallReach(Reach):
    """Adds to the walk of the called modules what the arguments lead to."""

    def __init__(self, roots: list[Any], state: ModelState) -> None:
        walk, own = state.walk, state.walk.reach
        roots += map(state.reading.items.__getitem__, walk.replaced_places)
        super().__init__(roots, own.seen)
        self.reading, self.restored, self.edits = state.reading, walk.restored, walk.edits
        self.version, self.data_set = hash((walk.values, state.kinds)), walk.data_set
        self.grouping = None if self.buffers else walk.grouping
        self.buffers[:0] = own.buffers
        self.tensors += state.tensors
        self.leaves += state.leaves
        self.long += own.long
        self.stateful += own.stateful
        self.holders += own.holders
        self.lazy += own.lazy


class Walk:
    """It stays true while numbers change, and attributes and buffers are bound to other tensors.

    It holds no attribute's tensor, which would stay alive, and no called module, which may own it.
    """

    def __init__(self, reach: Reach, reading: Reading, replaced: Set[int]) -> None:
        self.reach, self._listing, items = reach, reading.listing, reading.items
        self.restored, self.grouping = reach.own_ids(), Grouping(reach.buffers)
        self.refreshed: object = None  # The modules' classes and the like, as the engine has them.
        self.edits: set[bool] = set()  # For the calls that were looked at: did they change it?
        self.data_set, arrays = None, list(filter(is_small_array, reach.stateful))
        if sum(each.size for each in arrays) > LONGEST_COPIED:
            self.data_set = DataSet(arrays)
            reach.stateful = list(filterfalse(is_small_array, reach.stateful))
        kinds, ids = list(map(type, items)), list(map(id, items))
        self.children = list(compress(items, map(issubclass, kinds, repeat(nn.Module))))
        # A variable's tensor decides whether a replay puts the variable back.
        pinned = set(map(id, reading.parts[-1]))
        pinned.update(id(x) for each in reach.modules for x in private.members(each)[1].values())
        loose = {id(x) for x in reach.tensors if type(x) is Tensor and not vars(x)} - pinned
        is_tensor = list(map(loose.__contains__, ids))
        loose = set(compress(ids, is_tensor))  # Not a function's default value.
        self._tensor_places = list(compress(count(), is_tensor))
        self._number_places = list(compress(count(), map(_NUMBERS.__contains__, kinds)))
        self.replaced_places = list(compress(count(), map(replaced.__contains__, ids)))
        self._loose_places = self._tensor_places + self.replaced_places
        self._loose_kinds = list(map(kinds.__getitem__, self._loose_places))
        self._number_kinds = list(map(kinds.__getitem__, self._number_places))
        self._is_fixed = [True] * len(items)
        for place in self._loose_places + self._number_places:
            self._is_fixed[place] = False
        self._fixed = tuple(compress(items, self._is_fixed))
        reach.seen -= loose
        reach.attributes.clear()
        reach.tensors, reach.leaves = [x for x in reach.tensors if id(x) not in loose], []
        self._parameters = [each for each in reach.tensors if isinstance(each, nn.Parameter)]
        tuples = compress(self._fixed, map(issubclass, map(type, self._fixed), repeat(tuple)))
        self.owned = cpython.ids((*reach.tensors, *reach.containers, *tuples))
        self._structure = self._hash_structure()
        self._note(reading)

    def can_be_kept(self) -> bool:
        reach = self.reach
        return reach.is_complete and not reach.lazy and all(map(is_leaf, reach.tensors))

    def present_state(self) -> ModelState | None:
        """None if the walk has to be made again."""
        reach, reading = self.reach, self._listing.read_as_arranged()
        if reading is None or reading.key[0] != self._key[0]:
            return None
        # Even at the same address, as one that has been freed may have made room for another.
        loose = list(map(reading.items.__getitem__, self._loose_places))
        is_short = reach.long and min(map(len, reach.long)) <= LONGEST
        if is_short or list(map(type, loose)) != self._loose_kinds:
            return None
        if reading.key != self._key:
            tensors = loose[: len(self._tensor_places)]
            if not self._has_same_structure(reading) or any(map(vars, tensors)):
                return None
            self._note(reading)
            if self.grouping.rebound():
                reach.buffers = [(own, name, own[name]) for own, name, _ in reach.buffers]
                self.grouping = Grouping(reach.buffers)
        state = self.state_in(reading)
        return state if len(state.leaves) == len(state.tensors) or self.can_be_kept() else None

    def state_in(self, reading: Reading) -> ModelState:
        tensors = [*self.reach.tensors, *map(reading.items.__getitem__, self._tensor_places)]
        kinds = *map(_dtype, tensors), *map(_requires_grad, self._parameters)
        return ModelState(self, reading, tensors, list(filter(is_leaf, tensors)), kinds)

    def _has_same_structure(self, reading: Reading) -> bool:
        numbers = map(reading.items.__getitem__, self._number_places)
        fixed = tuple(compress(reading.items, self._is_fixed))
        is_same = cpython.ids(fixed) == cpython.ids(self._fixed)
        return is_same and list(map(type, numbers)) == self._number_kinds

    def _note(self, reading: Reading) -> None:
        self._key = reading.key
        self.edits.discard(False)  # A call that was not looked at may have done this.
        self._numbers = list(map(reading.items.__getitem__, self._number_places))  # For their ids.
        # As bytes, since -1 and -2 have one hash. Later formats depend on reference counts.
        self.values = hash((self._structure, marshal.dumps(self._numbers, 2)))

    def _hash_structure(self) -> int:
        """What the walk has entered counts by its items, and code and parameters by identity."""
        listing, entered = self._listing, self.reach.seen | set(map(id, self.reach.tensors))
        entered.difference_update(map(id, (*self._parameters, *filter(callable, self._fixed))))
        described = [
            each if type(each) in ATOMS else type(each) if id(each) in entered else id(each)
            for each in self._fixed
        ]
        return hash((*described, *listing.names, *map(bool, map(len, listing.containers))))
