"""The arithmetic of a loss scale. It lives on the host, so reading it never waits for a device."""

from collections.abc import Mapping
from typing import Any

from safetrain.precision.policy import LossScalePolicy


class LossScale:
    """A scale that grows while steps succeed and falls when they overflow, within bounds.

    ``policy.hysteresis`` overflows in a row lower it, so that above 1 a lone bad batch does not.
    """

    def __init__(
        self, policy: LossScalePolicy, growth_factor: float = 2.0, backoff_factor: float = 0.5
    ) -> None:
        self.policy = policy
        self.growth_factor = growth_factor
        self.backoff_factor = backoff_factor
        self.value = float(policy.init)
        self.successes = 0  # In a row, since the scale last grew.
        self.overflows = 0  # In a row.

    def succeeded(self) -> None:
        """Record a step with finite gradients."""
        self.overflows = 0
        if not self.policy.dynamic:
            return
        self.successes += 1
        if self.successes >= self.policy.growth_interval:
            self.successes = 0
            self.value = self._bounded(self.value * self.growth_factor)

    def overflowed(self, lower_to: float | None = None) -> None:
        """Record a step that overflowed. ``lower_to`` is a scale at which it is known not to."""
        if not self.policy.dynamic:
            return
        self.successes = 0
        self.overflows += 1
        if self.overflows >= self.policy.hysteresis:
            lower = self.value * self.backoff_factor if lower_to is None else lower_to
            self.value = self._bounded(min(lower, self.value))

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "successes": self.successes, "overflows": self.overflows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from ``state``, within this policy's bounds. A static scale keeps its value."""
        if self.policy.dynamic:
            self.value = self._bounded(float(state["value"]))
        self.successes, self.overflows = int(state["successes"]), int(state["overflows"])

    def _bounded(self, value: float) -> float:
        # In this order a NaN from a damaged checkpoint becomes the floor.
        return float(min(self.policy.max, max(self.policy.min, value)))
