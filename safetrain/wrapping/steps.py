"""What lasts from one call of a wrapped model to the next: which step it is, and what awaits."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from safetrain.compat import autograd
from safetrain.guard import gradients
from safetrain.guard.guard import Guard
from safetrain.wrapping import outside


class Steps:
    """We see no loop, so a step is a run of calls and then of backward passes."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
        self.has_dropped = False  # In this step.
        self._has_differentiated, self._plan = False, guard.engine.plan
        self._shields = contextlib.ExitStack()
        self._awaiting: dict[nn.Module, list[Callable[[], None]]] = defaultdict(list)

    def note_call(self) -> None:
        if autograd.in_backward():  # A checkpoint is recomputing.
            return
        outside.forget_scaling()
        if self._has_differentiated:
            guard = self.guard
            guard.history.updates[0] += 1
            if guard.engine.plan is self._plan:  # Or only a part of the step has been counted.
                guard.review_share()
            self._plan, self._has_differentiated, self.has_dropped = guard.engine.plan, False, False
            self._shields.close()

    def note_backward(self) -> None:
        self._has_differentiated = True

    def drop(self) -> None:
        """Keep the step's NaN from the parameters that are also used outside a guarded call."""
        if not self.has_dropped:
            self.has_dropped = True
            for parameter in self.guard.engine.tree.parameters.values():
                if parameter.requires_grad and parameter.is_leaf:
                    self._shields.enter_context(parameter.register_hook(_finite_or_zero))

    def before_next_call(self, module: nn.Module, action: Callable[[], None]) -> None:
        self._awaiting[module].append(action)

    def expire(self, module: nn.Module) -> None:
        for action in self._awaiting.pop(module, ()):
            action()


def _finite_or_zero(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or outside.is_scaling() or gradients.stored(gradient).isfinite().all():
        return None
    return torch.zeros_like(gradient)
