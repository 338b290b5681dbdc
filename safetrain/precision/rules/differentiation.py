"""Rules for differentiation inside a pass, and for a traced checkpoint."""

from __future__ import annotations

import functools
from typing import Any

import torch

from safetrain.compat import autograd, compiler, modes
from safetrain.precision import hooks
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.scope import capturing, table
from safetrain.runtime.tensors import Args, Function, Kwargs

_backward = modes.opened(torch.autograd.backward)
_grad = modes.opened(torch.autograd.grad)
_TRACED_HOOK = (
    "inside a graph, a gradient hook would see fp16's loss scale; compile without fullgraph=True, "
    "or use bf16"
)


def tensor_backward(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    options = dict(kwargs)
    options["grad_tensors"] = options.pop("gradient", None)
    return backward(mode, func, args, options)


def backward(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return _observed(mode, functools.partial(_backward, *args, **kwargs), args[0], accumulates=True)


def grad(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    return _observed(mode, functools.partial(_grad, *args, **kwargs), args[0], accumulates=False)


def hooking(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, hook = *args, *kwargs.values()
    register = getattr(tensor, func.__name__)
    if torch.compiler.is_dynamo_compiling():
        if mode.dtype is torch.float16:
            compiler.break_graph(_TRACED_HOOK)
        return register(hook)
    if not tensor.is_leaf:
        mode.notes.hooked.append(autograd.node_number(tensor.grad_fn))
        return register(hooks.marked(mode, hook) if hooks.is_users(hook) else hook)
    handle = register(hook)
    for observer in mode.hooks["on_hook"]:
        observer(handle)
    return handle


def retaining(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> None:
    (tensor,) = args
    if torch.compiler.is_dynamo_compiling() or tensor.is_leaf or capturing.get():
        tensor.retain_grad()  # A wrapped call hands its tensors' flags on to the caller's.
    elif tensor not in (retained := mode.notes.retained):
        retained[tensor] = tensor.register_hook(hooks.marked(mode, hooks.RetainedGradient(tensor)))


def _observed(mode: PrecisionMode, engine: Function, roots: Any, *, accumulates: bool) -> Any:
    run = functools.partial(differentiating, mode, engine)
    for hook in mode.hooks["differentiate"]:
        run = functools.partial(hook, run, roots, accumulates=accumulates)
    return run()


def differentiating(mode: PrecisionMode, engine: Function) -> Any:
    """Keep the mode on for checkpointing's recomputation and for custom backward functions."""
    mode.setup.weights.before_backward()
    with mode, table(mode, on=False):
        return engine()


def checkpointed(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The compiler hands a whole checkpoint to the mode, which is off inside what it intercepts."""

    def body(*inputs: Any, **options: Any) -> Any:
        return mode.call_within(args[0], inputs, options)

    return func(body, *args[1:], **kwargs)
