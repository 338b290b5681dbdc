"""Gives transformers' Trainer a wrapped model's events to log, and its state to checkpoint."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from safetrain.guard.controls import Controls

_KEY = "safetrain"


def join(controls: Controls) -> None:
    """If a Trainer is making this call, become one of its callbacks."""
    frame = inspect.currentframe() if "transformers.trainer" in sys.modules else None
    while frame is not None and frame.f_code.co_name != "training_step":
        frame = frame.f_back
    trainer = frame and frame.f_locals.get("self")
    if trainer is None or not isinstance(trainer, sys.modules["transformers.trainer"].Trainer):
        return
    callbacks = trainer.callback_handler.callbacks
    found = (each for each in callbacks if isinstance(each, SafetrainCallback))
    if (callback := next(found, None)) is None:
        callbacks.append(callback := SafetrainCallback(controls))
    if callback.controls is controls:
        callback.follow(trainer.state)


class SafetrainCallback:
    """A ``TrainerCallback`` in all but its class, which would mean importing transformers."""

    def __init__(self, controls: Controls) -> None:
        self.controls, self._logged = controls, controls.event_count
        self._state: Any = None

    def follow(self, state: Any) -> None:
        """Each ``train()`` has a state of its own, which on resuming is the checkpoint's."""
        if state is not self._state:
            self._state = state
            if _KEY in state.stateful_callbacks:
                self.controls.load_state_dict(state.stateful_callbacks[_KEY])
                self._logged = self.controls.event_count

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.stateful_callbacks[_KEY] = self.controls.state_dict()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if new := self.controls.event_count - self._logged:
            state.log_history[-1][_KEY] = list(map(str, self.controls.events[-new:]))
            self._logged += new

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None
