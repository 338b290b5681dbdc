"""Stand-ins for the modules' ``forward``, which are there only while a pass needs them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from safetrain.compat import compiler, modules
from safetrain.precision import checkpoints
from safetrain.precision.mode import active_mode, thread
from safetrain.precision.scope import NOTHING, call_place, routed
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import Function


class _Owner:
    """Tells one model's stand-ins from another's, and keeps nothing alive."""


class Scopes:
    """Puts ``ScopedForward`` on a model's modules while passes run, so that it stays ordinary."""

    def __init__(self, tree: ModelTree) -> None:
        self.tree, self.owner = tree, _Owner()
        self.are_routed = False  # Whether every module has a stand-in of its own for that.
        self._all_names = frozenset[str]()
        self._listing: Any = None
        # Kept from pass to pass, since the compiler drops a graph with any object that it has seen.
        self._made: dict[str, ScopedForward] = {}
        self._groups: dict[frozenset[str], _Group] = {}
        self._installed: list[_Group] = []  # They stay until the last pass of any thread has ended.
        self._passes, self._lock = 0, threading.RLock()  # An interruption may leave it held.
        checkpoints.install()

    def clear(self) -> None:
        self._made, self._groups = {}, {}

    def remove_all(self) -> None:
        """Also after an interruption, which may have left any installed."""
        self._passes = 0
        while self._installed:
            self._installed[-1].remove()
            self._installed.pop()

    def at(self, names: frozenset[str]) -> contextlib.AbstractContextManager[None]:
        return self._at(names) if names else NOTHING

    @contextlib.contextmanager
    def _at(self, names: frozenset[str]) -> Iterator[None]:
        with self._lock:
            self._passes += 1
            if self._installed:
                names = names.difference(*(group.names for group in self._installed))
            self._installed.append(group := self._group(names))
            group.install()
        try:
            yield
        finally:
            with self._lock:
                self._passes -= 1
                if self._passes <= 0:
                    self.remove_all()

    def all_names(self) -> frozenset[str]:
        if (known := self.tree.modules) is not self._listing:
            self._listing, self._all_names = known, frozenset(known)
            self.clear()
        return self._all_names

    def _group(self, names: frozenset[str]) -> _Group:
        known, places = self.tree.modules, self.all_names()
        if (group := self._groups.get(names)) is None:
            for name in (places & names) - self._made.keys():
                self._made[name] = ScopedForward(self.owner, name, known[name])
            group = _Group(names, [self._made[name] for name in names if name in self._made])
            if len(self._groups) > 8:  # A search tries many plans, and a loop needs a few.
                self._groups.clear()
            self._groups[names] = group
        return group


class _Group:
    """Stand-ins that are installed together, in loops that run no Python for each."""

    def __init__(self, names: frozenset[str], stand_ins: list[ScopedForward]) -> None:
        self.names, self.stand_ins = names, stand_ins
        self._modules = [each.reference for each in stand_ins]
        self._replaced: list[Any] = []
        self._attributes: list[dict[str, Any]] = []

    def install(self) -> None:
        modules = list(map(operator.call, self._modules))
        attributes = list(map(vars, modules))
        replaced = list(map(dict.get, attributes, _FORWARD))
        forwards = list(map(getattr, modules, _FORWARD, _NONE))
        if forwards != list(map(_stands_for, self.stand_ins)) or replaced != self._replaced:
            for each, own, forward in zip(self.stand_ins, replaced, forwards, strict=True):
                each.replaced = own
                if forward != each.__wrapped__:
                    each.__wrapped__ = forward
        self._attributes, self._replaced = attributes, replaced
        list(map(dict.__setitem__, attributes, _FORWARD, self.stand_ins))

    def remove(self) -> None:
        if any(self._replaced):
            for attributes, own in zip(self._attributes, self._replaced, strict=False):
                attributes.pop("forward", None) if own is None else attributes.update(forward=own)
        else:
            list(map(dict.pop, self._attributes, _FORWARD, _NONE))
        self._attributes = []


_FORWARD, _NONE = itertools.repeat("forward"), itertools.repeat(None)
_stands_for = operator.attrgetter("__wrapped__")


def reduced_to_plain(module: nn.Module, replaced: Function | None) -> tuple[Any, ...]:
    """For ``__reduce__``: a copy or a pickle gets the ``forward`` that was there before."""
    if replaced is None:
        return getattr, (module, "forward")
    return functools.reduce, (max, [replaced])  # Of one item, that item.


@compiler.never_compile_alone
def of_a_shallow_copy(module: nn.Module) -> Function | None:
    """A shallow copy of a module has its stand-in too. If one is calling that, its own method."""
    caller = modules.being_called(sys._getframe(2))
    if caller is module or not isinstance(caller, type(module)):
        return None
    return functools.partial(type(caller).forward, caller)


class ScopedForward:
    """Takes the place of one module's ``forward`` while it is installed."""

    def __init__(self, owner: _Owner, place: str, module: nn.Module) -> None:
        self.owner, self.place, self.reference = owner, place, weakref.ref(module)
        self.replaced: Function | None = None
        self.__wrapped__: Any = None  # Libraries read its signature.
        self._id = id(module)
        self._unshared: str | None = place  # None once a shallow copy has called it.

    @property
    @compiler.never_compile_alone
    def module(self) -> Any:
        return self.reference()

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to_plain(self.module, self.replaced)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            mode = active_mode()
            if mode is None or mode.setup.scopes.owner is not self.owner:
                return self.__wrapped__(*args, **kwargs)
            return call_place(mode, self.place, self.__wrapped__, args, kwargs)
        if (mode := thread.resting) is not None and self._unshared in mode.trusted:
            forward = self.replaced or (mode.copies and mode.copies.forward_of(self._id))
            return (forward or self.__wrapped__)(*args, **kwargs)
        mode = active_mode()
        is_known = mode is not None and mode.trusted is not None and self._unshared
        if not is_known and (own := of_a_shallow_copy(self.module)):
            self._unshared = None
            return own(*args, **kwargs)
        if mode is None or mode.setup.scopes.owner is not self.owner:  # As in another thread.
            return self.__wrapped__(*args, **kwargs)
        if mode.module_handler is not None:
            return mode.module_handler(self.module, self.__wrapped__, args, kwargs)
        forward = self.replaced or (mode.copies and mode.copies.forward_of(self._id))
        call = call_place if self.place in mode.plan.boundaries else routed
        return call(mode, self.place, forward or self.__wrapped__, args, kwargs)
