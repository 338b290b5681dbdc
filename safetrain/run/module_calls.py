"""Lets ``safetrain.run`` see each module call that a script makes, whatever the module's class."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from safetrain.compat import compiler
from safetrain.precision.mode import active_mode
from safetrain.run.autocast_blocks import thread
from safetrain.runtime.tensors import Args, Function, Kwargs

# Makes a call in some way of its own. It is given the function and its arguments.
Runner = Callable[[Function, Args, Kwargs], Any]

# The classes of the modules that were called in a graph that could not be broken, outermost first.
out_of_reach: list[str] = []


def intercept_calls(choose: Callable[[nn.Module, Args, Kwargs], Runner | None]) -> None:
    """Ask ``choose`` before each call that is not inside a guarded or a plain one."""

    def patch(kind: type) -> None:
        original = vars(kind).get("__call__")
        if not inspect.isfunction(original):
            return

        @functools.wraps(original)
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if active_mode() is None:
                if is_dynamo_compiling():
                    is_left = compiler.is_exporting() or thread.is_plain
                    if not is_left and list(module.parameters()) and _may_break(type(module)):
                        compiler.break_graph()
                elif not thread.is_plain and (runner := choose(module, args, kwargs)):
                    return call_by(runner, original, (module, *args), kwargs)
            return original(module, *args, **kwargs)

        setattr(kind, "__call__", compiler.never_compile_alone(call, callees=False))  # noqa: B010

    def init_subclass(kind: Any, /, **kwargs: Any) -> None:
        super(nn.Module, kind).__init_subclass__(**kwargs)
        patch(kind)

    compiler.never_compile_alone(getattr(choose, "__func__", choose))
    compiler.trace_module_calls()
    for kind in _family(nn.Module):  # A `__call__` of a class's own may go straight to `forward`.
        patch(kind)
    setattr(nn.Module, "__init_subclass__", classmethod(init_subclass))  # noqa: B010


@functools.partial(compiler.never_compile_alone, callees=False)
def call_by(runner: Runner, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Under ``torch.compile``, only ``function`` is compiled, and not its runner."""
    return compiler.outside_compiler(_resumed, runner, function, args, kwargs)


def _resumed(
    resume: Function, runner: Runner, function: Function, args: Args, kwargs: Kwargs
) -> Any:
    return runner(resume(function), args, kwargs)


def is_loading_data() -> bool:
    """Whether a DataLoader without workers is running a transform."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.utils.data"):
        frame = frame.f_back
    return frame is not None


@compiler.constant_when_compiled
def _may_break(kind: type) -> bool:
    if needs_one_graph := compiler.needs_one_graph():
        out_of_reach.append(kind.__name__)
    return not needs_one_graph


def _family(kind: type) -> set[type]:
    return {kind}.union(*map(_family, kind.__subclasses__()))
