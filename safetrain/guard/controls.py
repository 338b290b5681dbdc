"""What a user may ask of a guard, whichever entry point it serves."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from safetrain.guard import ranges, saved_state
from safetrain.guard.events import Event
from safetrain.guard.guard import Guard


class Controls:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._engine, self._history = guard, guard.engine, guard.history
        self.policy = guard.policy

    @property
    def promoted(self) -> list[str]:
        """The places that were found to need fp32, as ``fp32_modules`` entries."""
        return list(self._engine.promoted)

    @property
    def events(self) -> list[Event]:
        """The latest thousand events, oldest first."""
        return list(self._history.log.recent)

    @property
    def event_count(self) -> int:
        """How many events there have been, including those that ``events`` has forgotten."""
        return self._history.log.counts.total()

    @property
    def loss_scale(self) -> float:
        """That of the latest loss."""
        return self._history.latest_scale.value if self._history.scales else 1.0

    def summary(self) -> dict[str, Any]:
        """The ``precision`` part of a run's ``summary.json``."""
        history = self._history
        uncured = max((loss.error for loss in history.losses.values()), default=0.0)
        return {
            "dtype": self._engine.dtype,
            "half_fraction": round(history.tally.half_fraction, 4),
            "replayed_steps": history.counters.replayed,
            "dropped_steps": history.counters.dropped,
            "promoted": self.promoted,
            "uncured_error": round(uncured, 4) or None,
        }

    def record_ranges(self) -> contextlib.AbstractContextManager[ranges.Ranges]:
        """Within the block, record each module's largest output; ``.largest()`` gives them."""
        self._engine.refresh(trains=False)
        return ranges.record_ranges(self._engine.tree.modules)

    def state_dict(self) -> dict[str, Any]:
        """The loss scales, counters and promotions, as plain data."""
        return saved_state.state_of(self._history)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._engine.refresh(trains=False)
        saved_state.restore(self._history, state)
