"""Keeps track of whether the running place is a 16-bit or an fp32 one.

That scope is ``mode.fp32``. It changes when a module is called, and a checkpoint's recomputation
goes back to the scope of its first run. torch.autocast's flag only switches the table on and off.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import operator
import sys
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from safetrain.compat import autograd, checkpointing, compiler, modes, modules, operators
from safetrain.precision.mode import PrecisionMode, active_mode, switched, thread
from safetrain.precision.plan import LOSS
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, floats_in, map_tuples, widen

NOTHING = contextlib.nullcontext()
# Whether the graph being built is for ``autograd.grad``, which reentrant checkpoints refuse.
capturing: ContextVar[bool] = ContextVar("capturing", default=False)


class _Flag:
    """Sets autocast's state for a block, at a fraction of the cost of ``torch.autocast``."""

    __slots__ = ("_before", "_device", "_state")

    def __init__(self, device: str, dtype: torch.dtype, on: bool) -> None:
        self._device, self._state = device, (on, dtype, False)

    def __enter__(self) -> None:
        device, caches = self._device, torch.is_autocast_cache_enabled()
        self._before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), caches
        self._set(*self._state)

    def __exit__(self, *exception: object) -> None:
        self._set(*self._before)

    def _set(self, on: bool, dtype: torch.dtype, caches: bool) -> None:
        torch.set_autocast_enabled(self._device, on)
        torch.set_autocast_dtype(self._device, dtype)
        torch.set_autocast_cache_enabled(caches)  # The 16-bit copy does that cache's job.


def table(mode: PrecisionMode, *, on: bool) -> Any:
    """A context manager that switches the operator table, for eager or compiled code."""
    if is_dynamo_compiling():
        return torch.autocast(mode.device, mode.dtype, enabled=on, cache_enabled=False)
    return _Flag(mode.device, mode.dtype, on)


def call_in_scope(
    mode: PrecisionMode, fp32: bool, function: Function, args: Args, kwargs: Kwargs
) -> Any:
    outer = mode.fp32
    mode.set_scope(fp32)
    try:
        if fp32 and not is_dynamo_compiling():
            return switched(mode, True, function, args, kwargs)
        return function(*args, **kwargs)
    finally:
        mode.set_scope(outer)


def call_place(
    mode: PrecisionMode, place: str, forward: Function, args: Args, kwargs: Kwargs
) -> Any:
    """Call a module's ``forward`` in the scope that the plan gives it."""
    if is_dynamo_compiling():
        return _call_scoped(mode, place, forward, *args, **kwargs)
    if mode.fp32 or place in mode.plan.places:
        forward = functools.partial(_call_scoped, mode, place, forward)
    return routed(mode, place, forward, args, kwargs)


def routed(mode: PrecisionMode, place: str, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call a module's ``forward`` with the function mode on, unless the module is trusted."""
    if mode.route is not None:
        return mode.route(mode, place, forward, args, kwargs)
    if mode.trusted is None:
        return forward(*args, **kwargs)
    return switched(mode, place not in mode.trusted, forward, args, kwargs)


def _call_scoped(
    mode: PrecisionMode, place: str, forward: Function, /, *args: Any, **kwargs: Any
) -> Any:
    fp32 = place in mode.plan.places
    if not (fp32 or mode.fp32) or not torch.is_autocast_enabled(mode.device):
        return forward(*args, **kwargs)
    if not fp32:
        return map_tuples(widen, call_in_scope(mode, False, forward, args, kwargs))
    # An in-place operator cannot widen its target, so the place's inputs arrive widened.
    inputs = _WidenedInputs()
    args = map_tuples(inputs.widen, args)
    kwargs = {name: map_tuples(inputs.widen, value) for name, value in kwargs.items()}
    # No mode reaches into TorchScript, where only the flag decides.
    scripted = not is_dynamo_compiling() and isinstance(_own(forward), torch.ScriptMethod)
    with table(mode, on=False) if scripted else NOTHING:
        result = call_in_scope(mode, True, forward, args, kwargs)
    if not is_dynamo_compiling():
        inputs.write_back()
        if place in mode.signals.measured and not modes.function_transforms_active():
            with modes.without_torch_function(), torch.no_grad():
                sizes = operators.norms(floats_in((args[:1], result)), math.inf)
            mode.signals.sizes += [(place, size) for size in sizes]
    return result


def _own(forward: Function) -> Function:
    """A module's own method, behind any stand-ins."""
    return inspect.unwrap(forward, stop=lambda each: isinstance(each, torch.ScriptMethod))


def running_place(tree: ModelTree) -> str:
    """The innermost running module, read from the stack so that healthy passes pay nothing."""
    frame, name = inspect.currentframe(), ""
    while frame is not None:
        # A module's call goes through `inner` to run hooks, which are in the caller's place.
        name, called = frame.f_code.co_name, name
        if name == "forward" or (name == modules.CALL and called != "inner"):
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and id(module) in tree.names:
                return tree.names[id(module)]
        frame = frame.f_back
    return LOSS


class _Owner:
    """Tells one model's stand-ins from another's, and keeps nothing alive."""


class Scopes:
    """Puts ``ScopedForward`` on a model's modules while passes run, so that it stays ordinary."""

    def __init__(self, tree: ModelTree) -> None:
        self.tree, self.owner = tree, _Owner()
        self.are_routed = False  # Whether every module has a stand-in of its own for that.
        self._everywhere = frozenset[str]()
        self._listing: Any = None
        # Kept from pass to pass, since the compiler drops a graph with any object that it has seen.
        self._made: dict[str, ScopedForward] = {}
        self._groups: dict[frozenset[str], _Group] = {}
        self._installed: list[_Group] = []  # They stay until the last pass of any thread has ended.
        self._passes, self._lock = 0, threading.RLock()  # An interruption may leave it held.
        _carry_through_checkpoints()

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

    def everywhere(self) -> frozenset[str]:
        if (known := self.tree.modules) is not self._listing:
            self._listing, self._everywhere = known, frozenset(known)
            self.clear()
        return self._everywhere

    def _group(self, names: frozenset[str]) -> _Group:
        known, places = self.tree.modules, self.everywhere()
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


@functools.cache
def _carry_through_checkpoints() -> None:
    checkpointing.intercept(_carried, capturing.get, _note_checkpoint)


def _note_checkpoint(first_node: int) -> None:
    if (mode := active_mode()) is not None:
        mode.notes.checkpoints.append((first_node, autograd.next_node_number()))


def _carried(function: Function, *, is_reentrant: bool) -> Function:
    """``function``, in the present plan and scope whenever it runs.

    A reentrant checkpoint's first run has no gradients, and so teaches too little of its second.
    """
    if (first := active_mode()) is None:
        return function
    setup, is_watched = first.setup, is_reentrant or thread.resting is not first
    state = (
        first.plan,
        first.fp32,
        first.module_handler,
        None if is_reentrant else first.trusted,
        None,
    )

    def carried(*args: Any, **kwargs: Any) -> Any:
        running = active_mode()
        ours = running is not None and running.setup is setup
        mode = running if running and ours else PrecisionMode(setup, state[0])
        before = mode.plan, mode.fp32, mode.module_handler, mode.trusted, mode.route
        mode.plan, mode.fp32, mode.module_handler, mode.trusted, mode.route = state
        names = frozenset[str]() if ours and before[0] is mode.plan else mode.plan.boundaries
        try:
            with NOTHING if ours else mode, setup.scopes.at(names):
                return switched(mode, is_watched or not ours, function, args, kwargs)
        finally:
            mode.plan, mode.fp32, mode.module_handler, mode.trusted, mode.route = before

    return carried


class _WidenedInputs:
    """fp32 copies of a call's 16-bit inputs. What is written to a copy reaches its original."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def widen(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALF:
            return tensor
        for original, copy in self.pairs:
            if original is tensor:  # Attention layers ask whether `query is key`.
                return copy
        if not is_dynamo_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # Only an ordinary tensor counts its writes.
                self.pairs.append((tensor, tensor.detach().float()))
        else:
            self.pairs.append((tensor, tensor.float()))
        return self.pairs[-1][1]

    def write_back(self) -> None:
        for original, copy in self.pairs:
            if autograd.version(copy):
                original.copy_(copy)
