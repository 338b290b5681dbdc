"""What lasts from one call of a wrapped model to the next: which step it is, and what awaits."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from safetrain.compat import autograd
from safetrain.guard import gradients
from safetrain.guard.guard import Guard
from safetrain.guard.passes import Tally
from safetrain.runtime.tensors import floats_in
from safetrain.wrapping import outside
from safetrain.wrapping.habits import Habits

_PERIOD = 17  # A prime, so that it meets each step of a cycle.

_NEVER_REPLAYED = (
    "the comparison with fp32 has to replay a call, but by backward an input had been edited or "
    "the model called again; precision.audit_every=0 turns it off"
)


class Steps:
    """We see no loop, so a step is a run of calls and then of backward passes."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.has_dropped = False  # In this step.
        self.habits: dict[str, Habits] = defaultdict(Habits)  # By place.
        self._has_differentiated, self._plan = False, guard.engine.plan
        self._counts, self._earlier = True, Tally()  # What had been counted before this step.
        self._audits_when_overdue: int | None = None
        self._shields: list[RemovableHandle] = []
        self._awaiting: dict[nn.Module, list[Callable[[], None]]] = defaultdict(list)

    @property
    def counts(self) -> bool:
        """Whether this step's arithmetic is counted."""
        return self._counts or self.guard.engine.plan is not self._plan

    def note_call(self) -> None:
        if autograd.running_backward() is not None:  # A checkpoint is recomputing.
            return
        outside.forget_scaling()
        if self._has_differentiated:
            guard = self.guard
            guard.history.updates[0] += 1
            self._note_missed_audits()
            self._earlier = dataclasses.replace(guard.history.tally)
            if guard.engine.plan is self._plan:
                guard.review_share()
            else:  # Only a part of the step has been counted.
                guard.history.tally = Tally()
            self._counts = not guard.history.tally.total or guard.history.step % _PERIOD == 0
            self._plan, self._has_differentiated, self.has_dropped = guard.engine.plan, False, False
            while self._shields:
                self._shields.pop().remove()

    def note_backward(self) -> None:
        self._has_differentiated = True

    def drop(self) -> None:
        self.has_dropped, self._counts = True, False
        self.guard.history.tally = self._earlier  # A part of a step would skew the count.
        self._shield()

    def watch(self, outputs: Any) -> None:
        """Of a shell, whose own parameters get their gradients before any gate has seen a NaN."""
        for output in floats_in(outputs):
            if output.requires_grad:
                output.register_hook(functools.partial(self._check, output.detach().amax()))

    def before_next_call(self, module: nn.Module, action: Callable[[], None]) -> None:
        self._awaiting[module].append(action)

    def expire(self, module: nn.Module) -> None:
        for action in self._awaiting.pop(module, ()):
            action()

    def _note_missed_audits(self) -> None:
        guard = self.guard
        is_overdue = any(loss.overdue for loss in guard.history.losses.values())
        if is_overdue and self._audits_when_overdue == guard.audits:
            guard.history.record("audit_skipped", _NEVER_REPLAYED)
        self._audits_when_overdue = guard.audits if is_overdue else None

    def _check(self, largest: Tensor, gradient: Tensor | None) -> None:
        if gradient is not None and not largest + gradient.abs().amax() < math.inf:
            self._shield()

    def _shield(self) -> None:
        """Keep the step's NaN from the parameters that are also used outside a guarded call."""
        for parameter in () if self._shields else self.guard.engine.tree.parameters.values():
            if parameter.requires_grad and parameter.is_leaf:
                self._shields.append(parameter.register_hook(_finite_or_zero))
                if (mended := _finite_or_zero(parameter.grad)) is not None:
                    parameter.grad = mended


def _finite_or_zero(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or outside.is_scaling() or gradients.stored(gradient).isfinite().all():
        return None
    return torch.zeros_like(gradient)
