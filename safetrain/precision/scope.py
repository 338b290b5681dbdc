"""Keeps track of whether the running place is a 16-bit or an fp32 one.

That scope is ``mode.fp32``, and it changes when a module is called. torch.autocast's flag only
switches the table on and off.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from safetrain.compat import autograd, modes, modules, operators
from safetrain.precision.mode import PrecisionMode, switched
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
