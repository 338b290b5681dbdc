"""Rules for differentiation inside a pass, and the backward pass itself."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from safetrain.precision import torch_private
from safetrain.precision.casting import Args, Function, Kwargs
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.scope import scope

_backward = torch_private.opened(torch.autograd.backward)
_grad = torch_private.opened(torch.autograd.grad)


def tensor_backward(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    options = dict(kwargs)
    options["grad_tensors"] = options.pop("gradient", None)
    return backward(mode, func, args, options)


def backward(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    run = functools.partial(differentiating, mode, _backward, args, kwargs)
    return mode.differentiate(run, args[0], accumulates=True)


def grad(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    run = functools.partial(differentiating, mode, _grad, args, kwargs)
    return mode.differentiate(run, args[0], accumulates=False)


def run_backward(
    mode: PrecisionMode, loss: Tensor, seed: Tensor, *, retain_graph: bool, inputs: Any
) -> None:
    """``torch.autograd.backward`` with the mode on."""
    if inputs is None:
        differentiating(mode, torch_private.run_engine, (loss, seed, retain_graph), {})
    else:
        differentiating(mode, _backward, (loss, seed, retain_graph), {"inputs": inputs})


def differentiating(mode: PrecisionMode, engine: Function, args: Args, kwargs: Kwargs) -> Any:
    """Keep the mode on for checkpointing's recomputation and for custom backward functions."""
    with mode, scope(mode.device, mode.dtype, enabled=False, fp32=True):
        return engine(*args, **kwargs)
