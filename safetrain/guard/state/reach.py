"""Finds the Python state that a call can reach: containers, variables, arrays and generators.

The walk starts from modules, arguments and functions, and goes through attributes, containers,
closures and the globals of the user's own code. docs/api.md states its limits.
"""

from __future__ import annotations

import collections
import dis
import functools
import io
import itertools
import operator
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import modes
from safetrain.compat import modules as private
from safetrain.guard.state.buffers import Grouping
from safetrain.precision.tree import Slot
from safetrain.runtime import sources
from safetrain.runtime.listing import Listing, Reading, Variable

# Every call reads each object again. A list for each of ImageNet's classes fits in both limits,
# and a data set does not.
LONGEST, _MOST_OBJECTS = 1024, 4000
# Copying this many items takes about 0.2 ms, and making them in a call takes far longer.
LONGEST_COPIED = 2**16
ATOMS = frozenset({int, float, bool, str, bytes, type(None), torch.dtype, torch.device})
_SKIPPED = private.BOOKKEEPING | {"forward"}
# What runs the training is no part of the batch, and putting it back would break it.
_MACHINERY = ("torch.", "safetrain.", "lightning.", "pytorch_lightning.", "logging.", "tqdm.")
_NOT_MACHINERY = (
    "torch.distributions.",
    "torch.quasirandom.",
    "safetrain.recipes.",
    "safetrain.guard.ranges.",
)
# An object that has one of these is shared with another thread, whose work must not be undone.
_SIGNS_OF_THREADS = (
    *(type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Event),
    *(threading.Thread, queue.Queue, queue.SimpleQueue),
)
_PARAMETER = nn.Parameter | None
is_leaf = operator.attrgetter("is_leaf")


class Reach:
    """What one walk has found.

    It passes over what has its id in ``known``, and adds the ids of the rest to ``seen``. One for
    what a call ``has_made`` also passes over code and modules.
    """

    # If it continues the walk of some modules: what that one's containers hold, the ids of those
    # that a replay puts back, its buffers in groups, its `DataSet`, and `Snapshot.version`.
    reading: Reading | None = None
    restored: Collection[int] = ()
    grouping: Grouping | None = None
    data_set: Any = None
    version = 0
    edits: set[bool]

    def __init__(
        self,
        roots: Iterable[Any],
        known: Container[int] = (),
        seen: set[int] | None = None,
        *,
        has_made: bool = False,
    ) -> None:
        # What a replay puts back.
        self.modules: list[dict[str, Any]] = []  # The `__dict__` of each.
        self.containers: list[Any] = []
        self.long: list[Any] = []  # Containers whose items the walk has passed over.
        self.assigned: dict[tuple[int, str], Variable] = {}
        self.buffers: list[Slot] = []
        self.stateful: list[Any] = []  # Generators and arrays.
        # What the walk has only read.
        self.read_only: list[Any] = []
        self.variables: dict[tuple[int, str], Variable] = {}  # With the assigned ones.
        self.tensors: list[Tensor] = []  # Parameters and buffers too.
        self.holders: list[Any] = []  # The containers in which one with a graph may be.
        self.attributes: list[Any] = []  # The values of the modules' own.
        self.lazy: list[nn.Module] = []
        self.is_complete = True  # False if TorchScript keeps some state out of sight.
        self.seen, self._known = set() if seen is None else seen, known
        self._longest = LONGEST_COPIED if has_made else LONGEST
        ignored = (None, *_CODE) if has_made else (None,)
        with modes.without_torch_function():
            self._walk(list(roots), ignored, LONGEST_COPIED if has_made else _MOST_OBJECTS)
            self.leaves = list(filter(is_leaf, self.tensors))  # Those that are part of no graph.

    @property
    def has_graphs(self) -> bool:
        return len(self.leaves) < len(self.tensors)

    def own_ids(self) -> set[int]:
        """Of the containers that a replay puts back, without those in ``restored``."""
        return set(map(id, (*self.modules, *self.containers, *self.long, *self.assigned.values())))

    def listing(self, *, with_read_only: bool = False) -> Listing:
        if with_read_only:
            containers = self.containers + self.read_only
            return Listing(containers, list(self.variables.values()), self.modules)
        return Listing(self.containers, list(self.assigned.values()), self.modules)

    def read_again(self) -> None:
        """After tensors in its containers have been replaced by leaves."""
        self.reading = self.reading and self.reading.listing.read()
        self.buffers = [(owner, name, owner[name]) for owner, name, _ in self.buffers]
        self.leaves += [each for _, _, each in self.buffers if each is not None and each.is_leaf]
        self.grouping = None

    def _walk(self, level: list[Any], ignored: Collection[Any], most: int) -> None:
        depth, limit, seen, known = 0, sys.maxsize, self.seen, self._known
        while level:
            if depth == 3:  # The roots and their own attributes are never cut short.
                limit = len(seen) + most
            following: list[Any] = []
            for value in level:
                kind: type = type(value)
                visit, key = _visitor(kind), id(value)
                if not (visit in ignored or key in seen or key in known or len(seen) >= limit):
                    seen.add(key)
                    following += visit(self, value)  # type: ignore[misc]
            level, depth = following, depth + 1

    def _module(self, root: nn.Module) -> list[Any]:
        found: list[Any] = []
        subtree, seen = [root], self.seen
        for module in subtree:
            attributes = private.attributes(module)
            members = children, parameters, buffers = private.members(attributes)
            for child in children.values():
                if not (child is None or id(child) in seen or id(child) in self._known):
                    seen.add(id(child))
                    subtree.append(child)
            if isinstance(module, DistributedDataParallel) or private.is_compiled_wrapper(module):
                self.read_only.append(children)
                continue
            if parameters or buffers:
                tensors = *parameters.values(), *buffers.values()
                self.tensors += [each for each in tensors if each is not None]
                self.buffers += [(buffers, name, value) for name, value in buffers.items()]
            if not isinstance(buffers, dict):
                self.is_complete = False
                self.read_only.append([module.training])
                continue
            self.modules.append(attributes)
            self.containers += *members, *(hooks := private.all_hooks(attributes))
            self.holders += [buffers] if buffers else []
            if not all(map(isinstance, parameters.values(), itertools.repeat(_PARAMETER))):
                self.holders.append(parameters)  # `functional_call` has put its tensors there.
            self.lazy += [module] if private.is_lazy(attributes) else []
            own = [v for k, v in attributes.items() if k not in _SKIPPED and type(v) not in ATOMS]
            if own:
                found += self._held_by(attributes, own)
                self.attributes += own
            if any(hooks):  # They may keep their notes on the parameters.
                self.containers += private.hook_settings(attributes)
                found += [vars(each) for each in parameters.values() if each is not None]
                found += [x for each in private.forward_hooks(attributes) for x in each.values()]
            kind: type = type(module)
            if _is_users(kind):
                found.append(kind)
        return found

    def _held_by(self, container: Any, values: list[Any]) -> list[Any]:
        if any(map(isinstance, values, itertools.repeat((Tensor, tuple)))):
            self.holders.append(container)
        return values

    def _container(self, container: Any) -> Iterable[Any]:
        if len(container) > self._longest:
            self.long.append(container)
            return ()
        self.containers.append(container)
        values = dict.values(container) if isinstance(container, dict) else container
        own = [value for value in list(values) if type(value) not in ATOMS]
        own = self._held_by(container, own) if own and not isinstance(container, set) else own
        attributes = getattr(container, "__dict__", None)
        return [*own, attributes] if attributes else own

    def _tuple(self, values: tuple[Any, ...]) -> Iterable[Any]:
        if tuple.__len__(values) > self._longest:
            return ()
        self.read_only.append(plain := tuple.__getitem__(values, slice(None)))
        return plain

    def _tensor(self, tensor: Tensor) -> Iterable[Any]:
        self.tensors.append(tensor)
        return (vars(tensor),) if type(tensor) is Tensor and vars(tensor) else ()

    def _object(self, value: Any) -> Iterable[Any]:
        attributes = getattr(value, "__dict__", {})
        if any(isinstance(each, _SIGNS_OF_THREADS) for each in list(attributes.values())):
            self.read_only.append(attributes)
            return [each for each in list(attributes.values()) if isinstance(each, nn.Module)]
        kind: type = type(value)
        slots = [self._variable(value, name, True) for name in slots_of(kind)]
        return [attributes, *slots, kind]

    def _class(self, kind: type) -> Iterable[Any]:
        found = []
        for base in filter(_is_users, kind.__mro__):
            self.read_only.append(vars(base))
            for name, value in list(vars(base).items()):
                if type(value) in _FUNCTIONS:
                    found.append(getattr(value, _FUNCTIONS[type(value)], value))
                elif not (
                    name.startswith(("__", "_abc_", "_field")) or hasattr(type(value), "__get__")
                ):
                    found.append(self._variable(base, name, True))
        return found

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        code = function.__code__
        names, assigned = _variables(code)
        found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        found.append(vars(function) or None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            found.append(self._variable(cell, "cell_contents", name in assigned))
        for name in names:
            found.append(self._variable(function.__globals__, name, name in assigned))
        # Of a module of the user's own, such as `config`, only what the code names.
        for each in [each for each in found if type(each) is types.ModuleType and _is_users(each)]:
            named = vars(each).keys() & code.co_names
            found += [self._variable(vars(each), name, True) for name in sorted(named)]
        return found

    def _variable(self, owner: Any, name: str, is_assigned: bool) -> Any:
        if (key := (id(owner), name)) not in self.variables:
            self.variables[key] = Variable(owner, name)
        value = (variable := self.variables[key]).get()
        has_graph = isinstance(value, Tensor) and value.grad_fn is not None
        if (is_assigned or has_graph) and key not in self.assigned:
            self.assigned[key] = variable
            self._held_by(variable, [value])
        return value

    def _method(self, method: types.MethodType) -> Iterable[Any]:
        return method.__self__, method.__func__

    def _builtin(self, method: types.BuiltinMethodType) -> Iterable[Any]:
        return (method.__self__,)  # As a list is of its `append`.

    def _partial(self, partial: functools.partial[Any]) -> Iterable[Any]:
        return partial.func, *partial.args, *partial.keywords.values()

    def _state(self, value: Any) -> Iterable[Any]:
        self.stateful.append(value)
        return ()


_CODE = Reach._module, Reach._class, Reach._function, Reach._method, Reach._builtin, Reach._partial
_FUNCTIONS = {
    types.FunctionType: "",
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
}


@functools.lru_cache(maxsize=4096)
def _visitor(kind: type) -> Callable[[Reach, Any], Iterable[Any]] | None:
    numpy = sys.modules.get("numpy")
    arrays = (numpy.ndarray, numpy.random.Generator, numpy.random.RandomState) if numpy else ()
    visitors: list[tuple[Any, Callable[[Reach, Any], Iterable[Any]] | None]] = [
        (nn.Module, Reach._module),
        (Tensor, Reach._tensor),
        ((types.ModuleType, random.SystemRandom, *_SIGNS_OF_THREADS), None),
        ((dict, list, set, collections.deque), Reach._container),
        (tuple, Reach._tuple),
        (types.FunctionType, Reach._function),
        (types.MethodType, Reach._method),
        (types.BuiltinMethodType, Reach._builtin),
        (functools.partial, Reach._partial),
        (type, Reach._class),
        (threading.local, Reach._object),
        ((torch.Generator, random.Random, *arrays), Reach._state),
        ((Iterator, io.IOBase), None),  # What they have given cannot be taken back.
    ]
    for kinds, visit in visitors:
        if issubclass(kind, kinds):
            return visit
    package = f"{kind.__module__}."
    machinery = package.startswith(_MACHINERY) and not package.startswith(_NOT_MACHINERY)
    return None if machinery or not (kind.__dictoffset__ or slots_of(kind)) else Reach._object


@functools.lru_cache(maxsize=4096)
def slots_of(kind: type) -> list[str]:
    declared = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    members = (each for values in declared for each in values)
    return [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=4096)
def _is_users(value: type | types.ModuleType) -> bool:
    return sources.is_users(sources.file_of(value))


@functools.lru_cache(maxsize=4096)
def _variables(code: types.CodeType) -> tuple[list[str], set[str]]:
    """The globals that the user's code uses, and the globals and cells that any code assigns."""
    instructions = list(_instructions(code))
    followed = sources.is_users(code.co_filename)
    used = (each.argval for each in instructions if each.opname.endswith("_GLOBAL") and followed)
    stores = "STORE_GLOBAL", "STORE_DEREF"
    return list(dict.fromkeys(used)), {e.argval for e in instructions if e.opname in stores}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
