"""What a wrapped model has to know of the loop around it: its scaler, optimizers and ranks."""

from __future__ import annotations

import functools
import types
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from safetrain.compact.copies import was_widened
from safetrain.compact.optimizers import widen_state
from safetrain.compat import dispatch
from safetrain.guard.guard import Guard
from safetrain.runtime.tensors import tensors_in
from safetrain.scaling.adam import raise_eps
from safetrain.scaling.scaler import GradScaler

_scaling = types.SimpleNamespace(is_on=False)  # Ctrl-C could leave an Event locked.
_stepping: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
# For each wrapped model, the optimizers that have been looked at.
_guards: weakref.WeakKeyDictionary[Guard, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


def is_scaling() -> bool:
    """Whether this backward pass is of a loss that a GradScaler has scaled, and will check."""
    return bool(_scaling.is_on)


def forget_scaling() -> None:
    _scaling.is_on = False


def stepping() -> torch.optim.Optimizer | None:
    """The optimizer whose ``step`` is running."""
    return next(iter(_stepping)) if _stepping else None


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def watch_for(guard: Guard) -> None:
    install()
    _guards[guard] = weakref.WeakSet()


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(lambda *step: _stepping.clear())
    for kind in (torch.amp.GradScaler, GradScaler):
        setattr(kind, "scale", _noting(kind.scale))  # noqa: B010


def _noting(scale: Any) -> Any:
    @functools.wraps(scale)
    def noting(self: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(self, outputs)
        for each in tensors_in(scaled) if self.is_enabled() else ():
            if each.requires_grad:
                each.register_hook(_begin_scaling)
        return scaled

    return noting


def _begin_scaling(gradient: Tensor) -> None:
    _scaling.is_on = True
    dispatch.after_backward(forget_scaling)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    _stepping.clear()
    _stepping.add(optimizer)
    for guard, seen in list(_guards.items()):
        if optimizer not in seen:
            engine = guard.engine
            seen.add(optimizer)
            listed = (each for group in optimizer.param_groups for each in group["params"])
            if own := [each for each in listed if id(each) in engine.tree.parameters]:
                widen_state(filter(was_widened, own), optimizer)  # It may be older than that.
                if isinstance(engine.policy.adam_eps, int | float):
                    raise_eps(optimizer, engine.policy.adam_eps, wording=engine.wording)
