"""Finds the Python state that a call can reach: containers, variables, arrays and generators.

The walk starts from modules, arguments and functions, and goes through attributes, containers,
closures and the globals of the user's own code. docs/api.md states its limits.
"""

from __future__ import annotations

import collections
import copy
import dis
import functools
import io
import os
import queue
import random
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import modules as private
from safetrain.precision.tree import Slot

# Each object costs about a microsecond in every step. A list for each of ImageNet's classes fits
# in both limits, and a data set does not.
LONGEST, _MOST_OBJECTS = 1024, 4000
_LONGEST_MADE = 2**16  # What a call has made has cost it more than the walk will.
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
_LIBRARIES = (
    *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")},
    *(str(Path(each).parents[up]) + os.sep for each, up in ((__file__, 1), (torch.__file__, 0))),
    "<frozen",
)
_PACKAGES = sys.stdlib_module_names | {"torch"}  # Some of their modules have no file.
UNSET = object()


class Variable(NamedTuple):
    """A closure's cell, a global, a slot or an attribute of a class."""

    owner: Any
    name: str

    def get(self) -> Any:
        if type(self.owner) is dict:
            return self.owner.get(self.name, UNSET)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, UNSET)
        try:
            return getattr(self.owner, self.name, UNSET)
        except ValueError:  # A cell that has not been assigned yet.
            return UNSET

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


class Reach:
    """What one walk has found.

    A walk that comes ``after`` another is for what a call has made: it passes over what that
    one found, and over code and modules. Walks that share ``seen`` find each thing once.
    """

    def __init__(
        self, roots: Iterable[Any], after: Reach | None = None, seen: set[int] | None = None
    ) -> None:
        self.modules: list[nn.Module] = []
        self.buffers: list[Slot] = []
        self.containers: list[Any] = []  # Without the modules' own dicts.
        self.stateful: list[Any] = []  # Generators and arrays.
        self.held: list[tuple[Any, Iterable[Any]]] = []  # Containers that may hold tensors.
        self.leaves: list[Tensor] = []  # The tensors that are part of no graph.
        self.tensors: list[Tensor] = []  # All of them, with the parameters and buffers.
        self.parameters: list[Tensor] = []
        self.version = 0
        self.has_graphs = False  # Whether it has met another.
        # All that it has read: live views of values, variables, and containers that were too long.
        self.views: list[Iterable[Any]] = []
        self.variables: list[Variable] = []
        self.long: list[Any] = []
        self._seen = set(map(id, after.containers if after else ())) if seen is None else seen
        self._longest = _LONGEST_MADE if after else LONGEST
        self._walk(roots, after=after is not None)

    def extended(self, roots: Iterable[Any]) -> Reach:
        """Another, which also has what these roots lead to."""
        more = copy.copy(self)
        for name in ("modules", "buffers", "containers", "stateful", "held", "leaves", "_seen"):
            vars(more)[name] = vars(self)[name].copy()
        more.tensors, more.parameters = self.tensors.copy(), []
        more.views, more.variables, more.long = [], [], []
        more._walk([*roots, *private.parametrization_caches()], after=False)
        more.parameters = self.parameters
        return more

    def _walk(self, roots: Iterable[Any], *, after: bool) -> None:
        ignored = (None, *_CODE) if after else (None,)
        level, depth, limit = list(roots), 0, sys.maxsize
        while level:
            if depth == 3:  # The roots and their own attributes are never cut short.
                limit = len(self._seen) + (_LONGEST_MADE if after else _MOST_OBJECTS)
            following: list[Any] = []
            for value in level:
                kind: type = type(value)
                visit = _visitor(kind)
                if visit not in ignored and id(value) not in self._seen and len(self._seen) < limit:
                    self._seen.add(id(value))
                    following += visit(self, value)  # type: ignore[misc]
            level, depth = following, depth + 1

    def _module(self, root: nn.Module) -> list[Any]:
        found: list[Any] = []
        subtree, seen = [root], self._seen
        for module in subtree:
            attributes = private.attributes(module)
            children, parameters, buffers = private.members(attributes)
            self.views.append(attributes.values())
            for child in children.values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    subtree.append(child)
            if isinstance(children, dict):
                self.views += children.values(), parameters.values(), buffers.values()
            self.parameters += [each for each in parameters.values() if each is not None]
            self.tensors += [x for x in (*parameters.values(), *buffers.values()) if x is not None]
            if isinstance(module, DistributedDataParallel) or private.is_compiled_wrapper(module):
                continue
            if buffers:
                self.buffers += [(buffers, name, value) for name, value in buffers.items()]
            if not isinstance(buffers, dict):  # TorchScript keeps its state out of sight.
                continue
            self.modules.append(module)
            own = [v for k, v in attributes.items() if k not in _SKIPPED and type(v) not in ATOMS]
            if own:
                self.held.append((attributes, own))
                found += own
            for hooks in private.forward_hooks(attributes):
                found += hooks.values()
                self.views.append(hooks.values())
            if any(private.all_hooks(attributes)):  # They may keep their notes on the parameters.
                found += [vars(each) for each in parameters.values() if each is not None]
            kind: type = type(module)
            if _is_users(kind):
                found.append(kind)
        return found

    def _container(self, container: Any) -> Iterable[Any]:
        self.containers.append(container)
        if len(container) > self._longest:
            self.long.append(container)
            return ()
        values = dict.values(container) if isinstance(container, dict) else container
        self.views.append(values)
        own = [value for value in list(values) if type(value) not in ATOMS]
        if own and not isinstance(container, set):
            self.held.append((container, own))
        attributes = getattr(container, "__dict__", None)
        return [*own, attributes] if attributes else own

    def _tuple(self, values: tuple[Any, ...]) -> Iterable[Any]:
        return tuple.__iter__(values) if tuple.__len__(values) <= self._longest else ()

    def _tensor(self, tensor: Tensor) -> Iterable[Any]:
        self.tensors.append(tensor)
        if tensor.is_leaf:
            self.leaves.append(tensor)
        else:
            self.has_graphs = True
        return (vars(tensor),) if type(tensor) is Tensor and vars(tensor) else ()

    def _object(self, value: Any) -> Iterable[Any]:
        attributes = getattr(value, "__dict__", {})
        if any(isinstance(each, _SIGNS_OF_THREADS) for each in list(attributes.values())):
            self.views.append(attributes.values())
            return [each for each in list(attributes.values()) if isinstance(each, nn.Module)]
        kind: type = type(value)
        slots = [self._variable(Variable(value, name), True) for name in _slots(kind)]
        return [attributes, *slots, kind]

    def _class(self, kind: type) -> Iterable[Any]:
        found = []
        for base in filter(_is_users, kind.__mro__):
            self.views.append(vars(base).values())
            for name, value in list(vars(base).items()):
                if type(value) in _FUNCTIONS:
                    found.append(getattr(value, _FUNCTIONS[type(value)], value))
                elif not (
                    name.startswith(("__", "_abc_", "_field")) or hasattr(type(value), "__get__")
                ):
                    found.append(self._variable(Variable(base, name), True))
        return found

    def _function(self, function: types.FunctionType) -> Iterable[Any]:
        code = function.__code__
        names, assigned = _variables(code)
        found = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        found.append(vars(function) or None)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            found.append(self._variable(Variable(cell, "cell_contents"), name in assigned))
        for name in names:
            found.append(self._variable(Variable(function.__globals__, name), name in assigned))
        # Of a module of the user's own, such as `config`, only what the code names.
        for each in [each for each in found if type(each) is types.ModuleType and _is_own(each)]:
            named = vars(each).keys() & code.co_names
            found += [self._variable(Variable(vars(each), name), True) for name in sorted(named)]
        return found

    def _variable(self, variable: Variable, assigned: bool) -> Any:
        value = variable.get()
        self.variables.append(variable)
        if assigned or (isinstance(value, Tensor) and value.grad_fn is not None):
            self.containers.append(variable)
            self.held.append((variable, [value]))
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
    return None if machinery or not (kind.__dictoffset__ or _slots(kind)) else Reach._object


@functools.lru_cache(maxsize=4096)
def _slots(kind: type) -> list[str]:
    declared = (vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base))
    members = (each for values in declared for each in values)
    return [each.__name__ for each in members if isinstance(each, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=4096)
def _is_users(kind: type) -> bool:
    return _is_own(sys.modules.get(kind.__module__) or types.ModuleType(kind.__module__))


def _is_own(module: types.ModuleType) -> bool:
    file, package = vars(module).get("__file__") or "", module.__name__.partition(".")[0]
    return package not in _PACKAGES and not file.startswith(_LIBRARIES)


@functools.lru_cache(maxsize=4096)
def _variables(code: types.CodeType) -> tuple[list[str], set[str]]:
    """The globals that the user's code uses, and the globals and cells that any code assigns."""
    instructions = list(_instructions(code))
    followed = not code.co_filename.startswith(_LIBRARIES)
    used = (each.argval for each in instructions if each.opname.endswith("_GLOBAL") and followed)
    stores = "STORE_GLOBAL", "STORE_DEREF"
    return list(dict.fromkeys(used)), {e.argval for e in instructions if e.opname in stores}


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
