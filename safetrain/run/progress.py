"""Follows a loop that knows nothing of it: its updates, their losses and their times."""

from __future__ import annotations

import functools
import itertools
import math
import os
import statistics
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from safetrain.compat import autograd, compiler, optimizers
from safetrain.runtime.tensors import Function, tensors_in, to_host
from safetrain.scaling.scaler import GradScaler

_UNREAD = 64  # Losses stay on their device until there are this many, since a read is a wait.
_TORCH_SCALER = torch.amp.GradScaler


class Progress:
    """An update is a step of an optimizer, taken or skipped; with no optimizer, a ``backward()``.

    Its loss is the sum of what ``backward()`` was called on since the one before. Of several
    optimizers, one that steps most often counts.
    """

    def __init__(self, updated: Callable[[int], None], *, is_timed: bool) -> None:
        self._updated, self._is_timed = updated, is_timed
        self.rank = int(os.environ.get("RANK", "0"))
        self.updates = self.skipped = 0
        self._losses: list[float] = []
        self._unread: list[list[Tensor]] = []  # For each of the latest updates.
        self._pending: list[Tensor] = []
        self._times: list[float] = []
        self._before_scaling: list[Tensor] | None = None
        self._before_closure: int | None = None  # How many were pending when a step began.
        self._steps = 0  # Of any optimizer.
        self._has_optimizer = False
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._followers: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Since the leader's step.
        self._install()

    def _install(self) -> None:
        autograd.around_backward(self._backward)
        register_optimizer_step_pre_hook(lambda optimizer, *call: self._before_step())
        register_optimizer_step_post_hook(lambda optimizer, *call: self._after_step(optimizer))
        _patch(Optimizer, "__init__", self._create_optimizer)
        for kind in (_TORCH_SCALER, GradScaler):
            _patch(kind, "scale", self._scale)
            _patch(kind, "step", self._scaler_step)

    def _create_optimizer(self, create: Function, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        create(*args, **kwargs)

    def _scale(self, scale: Function, scaler: Any, outputs: Any) -> Any:
        if isinstance(outputs, Tensor) and outputs.requires_grad:
            self._before_scaling = [outputs.detach()]
        return scale(scaler, outputs)

    def _scaler_step(
        self, step: Function, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        steps, result = self._steps, step(scaler, optimizer, *args, **kwargs)
        if self._steps == steps:
            self.skipped += 1
            self._after_step(optimizers.innermost(optimizer))
        return result

    @compiler.never_compile_alone
    def _backward(self, run: Function, roots: Sequence[Any], seeds: Sequence[Any]) -> Any:
        if autograd.running_backward() is not None:  # A checkpoint's.
            return run(seeds)
        found, self._before_scaling = self._before_scaling or tensors_in(roots), None
        if self._before_closure is not None:  # Of a closure's evaluations, the last one counts.
            del self._pending[self._before_closure :]
        scalars = (each for each in found if each.numel() == 1 and each.is_floating_point())
        self._pending += [each.detach().reshape(()).clone() for each in scalars]
        result = run(seeds)
        if not self._has_optimizer:
            self._update()
        return result

    def _before_step(self) -> None:
        self._before_closure = len(self._pending)

    @compiler.never_compile_alone
    def _after_step(self, optimizer: Optimizer) -> None:
        self._steps += 1
        self._before_closure = None
        if getattr(optimizer, "found_inf", 0) > 0:  # A fused optimizer skips the step by itself.
            self.skipped += 1
        if self._leader() in (None, optimizer) or optimizer in self._followers:
            self._leader = weakref.ref(optimizer)
            self._followers.clear()
            self._update()
        else:
            self._followers.add(optimizer)

    def _update(self) -> None:
        self.updates += 1
        self._unread.append(self._pending)
        self._pending = []
        if dist.is_available() and dist.is_initialized():
            self.rank = dist.get_rank()
        if self._is_timed and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if len(self._unread) >= _UNREAD:
            self._read()
        self._times.append(time.perf_counter())
        self._updated(self.updates)

    def _read(self) -> None:
        values = iter(to_host([each for update in self._unread for each in update]))
        for update in self._unread:
            self._losses.append(sum(next(values) for _ in update) if update else math.nan)
        self._unread = []

    def summary(self) -> dict[str, Any]:
        self._read()
        later = self._times[len(self._times) // 2 - 1 :]  # The first steps compile and warm up.
        durations = [end - start for start, end in itertools.pairwise(later)]
        return {
            "rank": self.rank,
            "updates": self.updates,
            "losses": [each if math.isfinite(each) else None for each in self._losses],
            "skipped_steps": self.skipped,
            "seconds_per_step": statistics.median(durations) if durations else None,
            "peak_memory_bytes": _peak_memory(),
        }


def _patch(owner: type, name: str, around: Function) -> None:
    original = vars(owner)[name]

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, patched)


def _peak_memory() -> int | None:
    """Of the GPU if one is in use, and otherwise of the process."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):
        return peak
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
