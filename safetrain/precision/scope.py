"""Keeps track of whether the running place is a 16-bit or an fp32 one.

That scope is ``mode.fp32``. It changes when a module is called, and a checkpoint's recomputation
goes back to the scope of its first run. torch.autocast's flag only switches the table on and off.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from safetrain.compat import autograd, checkpointing, compiler, modes, modules, operators
from safetrain.precision.mode import PrecisionMode, active_mode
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
        return function(*args, **kwargs)
    finally:
        mode.set_scope(outer)


def call_place(
    mode: PrecisionMode, place: str, forward: Function, args: Args, kwargs: Kwargs
) -> Any:
    """Call a module's ``forward`` in the scope that the plan gives it."""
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
        if place in mode.signals.watched and not modes.function_transforms_active():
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
        self._listing: Any = None
        self._users: Counter[ScopedForward] = Counter()
        # Kept from pass to pass, since the compiler drops a graph with any object that it has seen.
        self._made: dict[str, ScopedForward] = {}
        self._lock = threading.Lock()
        _carry_through_checkpoints()

    def clear(self) -> None:
        self._made = {}

    def remove_all(self) -> None:
        """After an interruption, which may have left any installed."""
        self._users.clear()
        for each in self._made.values():
            if each.module is not None and vars(each.module).get("forward") is each:
                each.remove()

    def at(self, names: Sequence[str]) -> contextlib.AbstractContextManager[None]:
        return self._at(names) if names else NOTHING

    @contextlib.contextmanager
    def _at(self, names: Sequence[str]) -> Iterator[None]:
        known, users = self.tree.modules, self._users
        with self._lock:
            if known is not self._listing:
                self._listing, self._made = known, {}
            for name in set(names) - self._made.keys():
                if name in known:
                    self._made[name] = ScopedForward(self.owner, name, known[name])
            found = [self._made[name] for name in names if name in self._made]
            for each in found:
                users[each] += 1
                if users[each] == 1:
                    each.install()
        try:
            yield
        finally:
            with self._lock:
                for each in found:
                    users[each] -= 1
                    if users[each] <= 0 and users.pop(each) == 0:
                        each.remove()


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
        self.owner, self.place, self._module = owner, place, weakref.ref(module)
        self.replaced: Function | None = None
        self.__wrapped__: Any = None  # Libraries read its signature.

    @property
    @compiler.never_compile_alone
    def module(self) -> Any:
        return self._module()

    def install(self) -> None:
        self.replaced = vars(self.module).get("forward")
        if (forward := getattr(self.module, "forward", None)) != self.__wrapped__:
            self.__wrapped__ = forward
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        if self.replaced is None:
            vars(self.module).pop("forward", None)
        else:
            vars(self.module)["forward"] = self.replaced

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to_plain(self.module, self.replaced)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling() and (own := of_a_shallow_copy(self.module)):
            return own(*args, **kwargs)
        mode = active_mode()
        if mode is None or mode.setup.scopes.owner is not self.owner:  # As in another thread.
            return self.__wrapped__(*args, **kwargs)
        if mode.door is not None and not is_dynamo_compiling():
            return mode.door(self.module, self.__wrapped__, args, kwargs)
        return call_place(mode, self.place, self.__wrapped__, args, kwargs)


@functools.cache
def _carry_through_checkpoints() -> None:
    checkpointing.intercept(_carried, capturing.get)


def _carried(function: Function) -> Function:
    """``function``, in the present plan and scope whenever it runs."""
    if (first := active_mode()) is None:
        return function
    setup, state = first.setup, (first.plan, first.fp32, first.door)

    def carried(*args: Any, **kwargs: Any) -> Any:
        running = active_mode()
        ours = running is not None and running.setup is setup
        mode = running if running and ours else PrecisionMode(setup, state[0])
        before = mode.plan, mode.fp32, mode.door
        mode.plan, mode.fp32, mode.door = state
        names = () if ours and before[0] is mode.plan else mode.plan.boundaries
        try:
            with NOTHING if ours else mode, setup.scopes.at(names):
                return function(*args, **kwargs)
        finally:
            mode.plan, mode.fp32, mode.door = before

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
