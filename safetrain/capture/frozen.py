"""The Python values that a graph has frozen, and whether one has changed since.

Those are all the attributes of modules, dataclasses, and torch's and Python's objects. Of anything
else they are what the code mentions by name, so a Trainer's step counts only if its loss reads it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
import pickle
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compact.tensors import ORDINARY
from safetrain.compat import cuda_graphs
from safetrain.compat import modules as private
from safetrain.guard.state.reach import ATOMS, LONGEST, slots_of
from safetrain.runtime import sources
from safetrain.runtime.listing import Listing, Variable

# Methods that run with no mention.
_IMPLICIT = {"forward", "backward", "__call__", "__getitem__", "__getattr__", "__enter__"}
_PLAIN = "builtins", "collections"
_MEMBERS = "_modules", "_parameters", "_buffers"  # They are no part of a dotted name.
_CODE = types.FunctionType, types.MethodType, functools.partial, nn.Module
_requires_grad = operator.attrgetter("requires_grad")


class Change(NamedTuple):
    name: str
    old: Any = None
    new: Any = None

    @property
    def is_number(self) -> bool:
        return {type(self.old), type(self.new)} <= {int, float}

    def __str__(self) -> str:
        values = f", from {self.old!r} to {self.new!r}" if self.is_number else ""
        return f"{self.name}{values}"


class Frozen:
    """What ``roots`` lead to, as it is now. It keeps all of that alive."""

    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self.tensors: list[Tensor] = []  # The dense ones.
        self.replicas: list[DistributedDataParallel] = []
        self._tensor_names: list[str] = []
        self._containers: list[tuple[str, Any]] = []
        self._getters: list[tuple[str, Callable[[], Any]]] = []
        self._seen: dict[int, Any] = {}
        self._mentioned = set(_IMPLICIT)
        # Objects and classes, each with its attributes that no code has mentioned so far.
        self._unmentioned: list[tuple[str, Any, set[str]]] = []
        self._walk(roots)
        self._names = {id(each): name for name, each in self._containers}
        self._long = [each for _, each in self._containers if len(each) > LONGEST]
        self._reading = Listing([x for _, x in self._containers if len(x) <= LONGEST]).read()
        self._values = self._read()

    def change(self) -> Change | None:
        """The first value that differs. When none does, the loops are all in C."""
        for container, before in self._reading.listing.changes(self._reading):
            name = self._names[id(container)]
            old, new = _named_items(name, before), _named_items(name, container)
            if [key for key, _ in old] != [key for key, _ in new]:
                return Change(name)
            for (key, was), (_, value) in zip(old, new, strict=True):
                if not _is_same(was, value):
                    return Change(key, was, value)
        (got, *others), (had, *earlier) = self._read(), self._values
        if others != earlier:
            names = [*(self._names[id(each)] for each in self._long), *self._tensor_names]
            return Change(names[list(map(operator.eq, others, earlier)).index(False)])
        for index in itertools.compress(itertools.count(), map(operator.is_not, got, had)):
            if not _is_same(got[index], had[index]):
                return Change(self._getters[index][0], had[index], got[index])
        return None

    def _read(self) -> list[Any]:
        """What the getters give, each long container's length, and each tensor's place."""
        tensors = self.tensors
        hooked = map(any, map(cuda_graphs.gradient_hooks, tensors))
        places = map(Tensor.data_ptr, tensors), map(_requires_grad, tensors), hooked
        got = [get() for _, get in self._getters]
        return [got, *map(len, self._long), *zip(*places, strict=True)]

    def _walk(self, roots: Iterable[tuple[str, Any]]) -> None:
        pending = collections.deque(roots)
        while pending:
            name, value = pending.popleft()
            if type(value) not in ATOMS and id(value) not in self._seen:
                self._seen[id(value)] = value
                pending.extend(self._visit(name, value))
            if not pending:
                pending.extend(self._newly_mentioned())

    def _visit(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, nn.Module):
            return self._module(name, value)
        if issubclass(kind, Tensor):
            return self._tensor(name, value)
        if issubclass(kind, dict | list | set | collections.deque):
            self._containers.append((name, value))
        if issubclass(kind, dict | list | tuple | collections.deque):
            items = _named_items(name, value) if _length(value) <= LONGEST else []
            return items if kind.__module__ in _PLAIN else [*items, *self._object(name, value)]
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.MethodType:
            return ("self", value.__self__), (name, value.__func__)
        if issubclass(kind, functools.partial):
            return [(name, each) for each in (value.func, value.args, value.keywords)]
        if issubclass(kind, staticmethod | classmethod | property):
            return [(name, value.fget if isinstance(value, property) else value.__func__)]
        if kind is torch.Generator:
            self._watch(name, lambda: bytes(value.get_state().tolist()))
        elif kind is random.Random or kind.__module__.startswith("numpy"):
            if getattr(value, "size", 0) <= LONGEST and not callable(value):
                self._watch(name, functools.partial(pickle.dumps, value))
        else:
            return self._object(name, value)
        return ()

    def _module(self, name: str, module: nn.Module) -> Iterable[tuple[str, Any]]:
        if isinstance(module, torch.jit.ScriptModule):  # It keeps its attributes out of sight.
            self._watch(name, lambda: bytes(each.training for each in module.modules()))
            return [(name, each) for each in (*module.parameters(), *module.buffers())]
        if isinstance(module, DistributedDataParallel):
            self.replicas.append(module)
        elif not private.is_compiled_wrapper(module):
            return (name, vars(module)), (name, type(module))
        return [(name, child) for child in module.children()]

    def _tensor(self, name: str, tensor: Tensor) -> Iterable[tuple[str, Any]]:
        plain = type(tensor) in ORDINARY and tensor.layout is torch.strided
        if plain and not tensor.is_nested:
            self.tensors.append(tensor)
            self._tensor_names.append(name)
            if tensor.is_cpu and tensor.numel() <= LONGEST:  # A kernel takes it as a number.
                self._watch(name, lambda: repr(tensor.tolist()))
        hooks = [(f"a hook of {name}", each) for each in cuda_graphs.gradient_hooks(tensor)]
        return [*hooks, (name, vars(tensor))] if plain else hooks

    def _function(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, file = function.__code__, function.__code__.co_filename
        yield from (
            (code.co_name, each) for each in (function.__defaults__, function.__kwdefaults__)
        )
        is_machinery = sources.is_machinery(file) and not sources.is_safetrains(file)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            get = Variable(cell, "cell_contents").get
            if not is_machinery or isinstance(get(), _CODE):  # What a decorator has wrapped.
                yield self._watch(name, get)
        if not is_machinery:
            self._mentioned |= (names := _names_in(code))
            if sources.is_users(file):
                for name in sorted(names & function.__globals__.keys()):
                    yield self._watch(name, functools.partial(function.__globals__.get, name))

    def _object(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(value, type):
            if sources.is_machinery(sources.file_of(value)):
                return ()
            self._unmentioned.append((value.__name__, value, set(vars(value))))
            return [(name, base) for base in value.__bases__]
        if isinstance(value, types.ModuleType) and not sources.is_users(sources.file_of(value)):
            return ()
        if (attributes := _attributes(value)) and _is_read_whole(type(value)):
            return (name, attributes), (name, type(value))
        kind: type = type(value)
        self._unmentioned.append((name, value, {*attributes, *slots_of(kind)}))
        self._watch(f"the number of attributes of {name}", attributes.__len__)
        return [(name, type(value))]

    def _newly_mentioned(self) -> Iterator[tuple[str, Any]]:
        for name, owner, keys in self._unmentioned:
            attributes = _attributes(owner)
            for key in sorted(keys & self._mentioned):
                keys.remove(key)
                get: Any = (
                    attributes.get if key in attributes else functools.partial(getattr, owner)
                )
                yield self._watch(f"{name}.{key}", functools.partial(get, key, None))

    def _watch(self, name: str, get: Callable[[], Any]) -> tuple[str, Any]:
        self._getters.append((name, get))
        return name, get()


def _is_read_whole(kind: type) -> bool:
    """Whether its attributes may be read by code that the walk does not follow."""
    if kind is types.ModuleType or issubclass(kind, logging.Filterer):
        return False
    file = sources.file_of(kind)
    is_foreign = sources.is_machinery(file) and not sources.is_safetrains(file)
    return is_foreign or dataclasses.is_dataclass(kind)


def _attributes(value: Any) -> Any:
    """Past a ``__getattr__``, which may do anything."""
    with contextlib.suppress(AttributeError):
        return (
            vars(value) if isinstance(value, type) else object.__getattribute__(value, "__dict__")
        )
    return {}


def _length(container: Any) -> int:
    """A subclass of tuple may refuse to tell."""
    return tuple.__len__(container) if isinstance(container, tuple) else len(container)


def _named_items(name: str, container: Any) -> list[tuple[str, Any]]:
    pairs = dict.items(container) if isinstance(container, dict) else enumerate(container)
    return [
        (name if type(key) is str and key in _MEMBERS else f"{name}.{key}", each)
        for key, each in pairs
    ]


def _is_same(first: Any, second: Any) -> bool:
    kind = type(first)
    return first is second or (kind is type(second) and kind in ATOMS and first == second)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """Its globals and attributes, and its strings, which ``getattr`` may be given."""
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    strings = (each for each in code.co_consts if isinstance(each, str))
    return frozenset(code.co_names).union(strings, *inner)
