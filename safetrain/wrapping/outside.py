"""What a wrapped model has to know of the loop around it: its scaler, optimizers and ranks."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safetrain.precision.engine import Engine
from safetrain.precision.weights import widen_state
from safetrain.scaling.adam import raise_eps
from safetrain.scaling.scaler import GradScaler

_scaling = threading.Event()
# For each wrapped model, the optimizers that have been looked at.
_engines: weakref.WeakKeyDictionary[Engine, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def is_scaling() -> bool:
    """Whether a GradScaler has scaled a loss since the last call, and so will look for NaN."""
    return _scaling.is_set()


def forget_scaling() -> None:
    _scaling.clear()


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def watch_for(engine: Engine) -> None:
    _install()
    _engines[engine] = weakref.WeakSet()


@functools.cache
def _install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    for kind in (torch.amp.GradScaler, GradScaler):
        setattr(kind, "scale", _noting(kind.scale))  # noqa: B010


def _noting(scale: Any) -> Any:
    @functools.wraps(scale)
    def noting(self: torch.amp.GradScaler, outputs: Any) -> Any:
        if self.is_enabled():
            _scaling.set()
        return scale(self, outputs)

    return noting


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    for engine, seen in list(_engines.items()):
        if optimizer not in seen:
            seen.add(optimizer)
            listed = (each for group in optimizer.param_groups for each in group["params"])
            if own := [each for each in listed if id(each) in engine.tree.parameters]:
                widen_state(own, optimizer)  # It may have been loaded for 16-bit weights.
                if isinstance(engine.policy.adam_eps, int | float):
                    raise_eps(optimizer, engine.policy.adam_eps)
