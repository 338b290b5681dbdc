"""Marks the backward hooks that a pass meets, so that its backward can say how they are called."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import autograd, modules
from safetrain.precision.mode import PrecisionMode, active_mode
from safetrain.runtime.tensors import Function


def is_users(code: Any) -> bool:
    """Whether a hook or a class is not part of torch's or safetrain's own machinery."""
    module = getattr(getattr(code, "func", code), "__module__", None) or ""
    own = module.startswith(("torch.", "safetrain."))
    return not own or module.startswith((autograd.CUSTOM_OPERATORS, "safetrain.recipes."))


def marked(mode: PrecisionMode, hook: Function) -> Function:
    mode.setup.has_backward_hooks = True

    def call(*args: Any) -> Any:
        running = active_mode()
        if running is None or running.call_hook is None:
            return hook(*args)
        return running.call_hook(hook, *args)

    return call


class RetainedGradient:
    """``retain_grad`` as a hook."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)

    def __call__(self, gradient: Tensor | None) -> None:
        if (tensor := self.tensor()) is not None and gradient is not None:
            earlier, gradient = autograd.gradient_of(tensor), gradient.to(tensor.dtype, copy=True)
            tensor.grad = gradient if earlier is None else earlier + gradient


@functools.cache
def install() -> None:
    modules.wrap_backward_hooks(_of_a_module)


def _of_a_module(hook: Function) -> Function:
    mode = None if torch.compiler.is_dynamo_compiling() else active_mode()
    return marked(mode, hook) if mode is not None and is_users(hook) else hook
