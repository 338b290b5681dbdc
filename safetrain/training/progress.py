"""What a run's evaluations have shown so far: the best, whether to stop, and fp16's headroom."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from safetrain.inference.magnitudes import FP16_MAX, MARGIN
from safetrain.training.config.schema import TrainerConfig
from safetrain.training.monitor import direction, find_metric

logger = logging.getLogger("safetrain")

# Activations can double between two evaluations, and new inputs can double them again.
_HEADROOM_WARNINGS = (FP16_MAX / MARGIN, FP16_MAX)


@dataclass
class Progress:
    """Plain data, which checkpoints hold."""

    evaluated_at: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    monitor: str | None = None
    monitor_mode: str | None = None  # Older checkpoints do not say.
    best_step: int | None = None
    best_value: float | None = None
    headroom_warnings: int = 0
    evaluations_without_gain: int = 0
    stopped_at_limits: list[int | None] | None = None  # Those in force when ``stop()`` was called.
    former_best_steps: list[int] = field(default_factory=list)  # By earlier monitors.

    def follow(self, config: TrainerConfig) -> None:
        """Monitor what ``config`` says. Another metric or direction has no best yet."""
        wanted = config.monitor or "loss"
        monitor = find_metric(wanted, self.metrics) or wanted
        mode = direction(wanted, config.monitor_mode)
        if (monitor, mode) != (self.monitor, self.monitor_mode or mode):
            if self.best_step is not None:
                self.former_best_steps.append(self.best_step)
            self.best_step, self.best_value, self.evaluations_without_gain = None, None, 0
        self.monitor, self.monitor_mode = monitor, mode

    def note_evaluation(self, step: int, metrics: dict[str, Any], config: TrainerConfig) -> None:
        """Keep an evaluation's metrics, and see whether they are the best yet."""
        self.evaluated_at, self.metrics = step, metrics
        self.follow(config)
        value, best = self.monitored, self.best_value
        sign = -1 if self.monitor_mode == "min" else 1
        if value is not None and (best is None or sign * value > sign * best):
            self.best_step, self.best_value, self.evaluations_without_gain = step, value, 0
        else:
            self.evaluations_without_gain += 1

    def note_stop(self, config: TrainerConfig) -> None:
        """Keep a call of ``stop()``. It holds until a resume gives the run other limits."""
        self.stopped_at_limits = [config.max_steps, config.max_epochs]

    def stopped_by(self, config: TrainerConfig) -> str | None:
        """What ends the run now, before its limits do."""
        if self.stopped_at_limits == [config.max_steps, config.max_epochs]:
            return "stop()"
        if self.evaluations_without_gain >= (config.patience or math.inf):
            return "trainer.patience"
        return None

    @property
    def monitored(self) -> float | None:
        """The latest value of the monitored metric, if it has one."""
        value = self.metrics.get(self.monitor or "", math.nan)
        return None if math.isnan(value) else value

    def warn_of_headroom(self, step: int, largest: Mapping[str, float]) -> None:
        """Warn once as activations near fp16's limit, and once more when they pass it."""
        sizes = {name: size for name, size in largest.items() if math.isfinite(size)}
        size = max(sizes.values(), default=0.0)
        level = sum(size > threshold for threshold in _HEADROOM_WARNINGS)
        if level <= self.headroom_warnings:
            return
        self.headroom_warnings = level
        name = next(name for name in sizes if sizes[name] == size)
        relation, verb = ("above", "would") if size > FP16_MAX else ("near", "may soon")
        logger.warning(
            f"step {step}: {name} reached {size:,.0f} in evaluation, {relation} fp16's 65,504, so "
            f"model.half() {verb} give NaN. For inference, use safetrain.to_half or task=export"
        )
