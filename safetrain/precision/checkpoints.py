"""Has a checkpoint's recomputation run in the plan and the scope of its first run."""

from __future__ import annotations

import functools
from typing import Any

from safetrain.compat import autograd, checkpointing
from safetrain.precision.mode import PrecisionMode, active_mode, switched, thread
from safetrain.precision.scope import NOTHING, capturing
from safetrain.runtime.tensors import Function


@functools.cache
def install() -> None:
    checkpointing.intercept(_carried, capturing.get, _note_checkpoint)


def _note_checkpoint(first_node: int) -> None:
    if (mode := active_mode()) is not None:
        mode.notes.checkpoints.append((first_node, autograd.next_node_number()))


def _carried(function: Function, *, is_reentrant: bool) -> Function:
    """``function``, in the present plan and scope whenever it runs.

    A reentrant checkpoint's first run has no gradients, and so teaches too little of its second.
    """
    if (first := active_mode()) is None:
        return function
    setup, is_watched = first.setup, is_reentrant or thread.resting is not first
    state = (
        first.plan,
        first.fp32,
        first.module_handler,
        None if is_reentrant else first.trusted,
        None,
    )

    def carried(*args: Any, **kwargs: Any) -> Any:
        running = active_mode()
        ours = running is not None and running.setup is setup
        mode = running if running and ours else PrecisionMode(setup, state[0])
        before = mode.plan, mode.fp32, mode.module_handler, mode.trusted, mode.route
        mode.plan, mode.fp32, mode.module_handler, mode.trusted, mode.route = state
        names = frozenset[str]() if ours and before[0] is mode.plan else mode.plan.boundaries
        try:
            with NOTHING if ours else mode, setup.scopes.at(names):
                return switched(mode, is_watched or not ours, function, args, kwargs)
        finally:
            mode.plan, mode.fp32, mode.module_handler, mode.trusted, mode.route = before

    return carried
