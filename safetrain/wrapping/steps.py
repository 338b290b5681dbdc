"""What lasts from one call of a wrapped model to the next: which step it is, and what awaits."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safetrain.compact.gradients import WideSums
from safetrain.compat import autograd
from safetrain.guard import gradients
from safetrain.guard.guard import Guard
from safetrain.guard.tally import Tally
from safetrain.precision.trust import PERIOD
from safetrain.runtime.tensors import floats_in
from safetrain.wrapping import outside
from safetrain.wrapping.records import CallRecord

_STUCK = (
    "a gradient with create_graph=True has overflowed, and its call cannot be replayed to find the "
    "module"
)


class Steps:
    """We see no loop, so a step is a run of calls and then of backward passes."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.has_dropped = False  # In this step.
        self.needs_fp32 = (
            False  # From the next, as this one's other graphs still need a loss scale.
        )
        self.sums = WideSums()
        self.records: dict[str, CallRecord] = defaultdict(CallRecord)  # By place.
        self._has_differentiated, self._plan = False, guard.engine.plan
        self._counts, self._earlier = True, Tally()  # What had been counted before this step.
        self._shields: list[RemovableHandle] = []
        self._awaiting: dict[str, list[weakref.WeakMethod[Any]]] = defaultdict(list)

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
            self._earlier = dataclasses.replace(guard.history.tally)
            if guard.engine.plan is self._plan:
                guard.review_share()
            else:  # Only a part of the step has been counted.
                guard.history.tally = Tally()
            self._counts = not guard.history.tally.total or guard.history.step % PERIOD == 0
            self._plan, self._has_differentiated, self.has_dropped = guard.engine.plan, False, False
            self.remove_hooks()
            if self.needs_fp32 and guard.history.scales and guard.policy.on_overflow == "repair":
                guard.use_fp32(_STUCK)
            self.needs_fp32 = False

    def remove_hooks(self) -> None:
        while self._shields:
            self._shields.pop().remove()

    def note_backward(self, name: str) -> None:
        self.sums.clear()
        self._has_differentiated, self.records[name].calls_since_backward = True, 0

    def drop(self) -> None:
        self.has_dropped, self._counts = True, False
        self.guard.history.tally = self._earlier  # A part of a step would skew the count.
        self._shield()

    def withhold_gradients(self) -> None:
        """Of the running backward pass: what other calls add would be only a part of a gradient."""
        hook = functools.partial(_zero_in, autograd.running_backward())
        for parameter in self.guard.engine.tree.parameters.values():
            if parameter.requires_grad and parameter.is_leaf:
                self._shields.append(parameter.register_hook(hook))

    def watch(self, outputs: Any) -> None:
        """Of a split call, whose own parameters get gradients before any gate has seen a NaN."""
        for output in floats_in(outputs):
            if output.requires_grad:
                output.register_hook(functools.partial(self._check, output.detach().amax()))

    def before_next_call(self, name: str, method: Callable[[], None]) -> None:
        self._awaiting[name].append(weakref.WeakMethod(method))

    def expire(self, name: str) -> None:
        for reference in self._awaiting.pop(name, ()):
            if (method := reference()) is not None:
                method()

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


def _zero_in(backward: int | None, gradient: Tensor | None) -> Tensor | None:
    is_withheld = autograd.running_backward() == backward
    return torch.zeros_like(gradient) if is_withheld and gradient is not None else None


def _finite_or_zero(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or outside.is_scaling() or gradients.stored(gradient).isfinite().all():
        return None
    return torch.zeros_like(gradient, requires_grad=gradient.requires_grad)
