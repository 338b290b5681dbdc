"""What a run's evaluations have shown so far: the best of them, and the headroom left in fp16."""

import itertools
import logging
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from safetrain.inference.magnitudes import FP16_MAX, MARGIN
from safetrain.training.config.schema import TrainerConfig

logger = logging.getLogger("safetrain")

# Activations can double between two evaluations, and new inputs can double them again.
_HEADROOM_WARNINGS = (FP16_MAX / MARGIN, FP16_MAX)
_LOWER_IS_BETTER = re.compile(
    r"loss|error|perplexity|(^|[^a-z])(err|r?mse|mae|l1|l2|nll|ppl|fid|lpips|wer|cer)($|[^a-z])"
)


def find_metric(wanted: str, names: Iterable[str]) -> str | None:
    """The one of ``names`` that is ``wanted``, in any case; or else the first set's of that name."""
    spellings = {name: name.lower() for name in names}
    exact = (name for name, lower in spellings.items() if lower == wanted.lower())
    of_a_set = (name for name, lower in spellings.items() if lower.endswith(f"/{wanted.lower()}"))
    return next(itertools.chain(exact, of_a_set), None)


@dataclass
class Progress:
    """Plain data, which checkpoints hold."""

    evaluated_at: int | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    monitor: str | None = None
    best_step: int | None = None
    best_value: float | None = None
    headroom_warnings: int = 0

    def note_evaluation(self, step: int, metrics: dict[str, Any], config: TrainerConfig) -> None:
        """Keep an evaluation's metrics, and see whether they are the best yet."""
        self.evaluated_at, self.metrics = step, metrics
        wanted = config.monitor or "loss"
        monitor = find_metric(wanted, metrics) or wanted
        if monitor != self.monitor:
            self.monitor, self.best_step, self.best_value = monitor, None, None
        value = self.monitored
        if value is None:
            return
        guess = "min" if _LOWER_IS_BETTER.search(monitor.lower()) else "max"
        sign = (
            -1 if (guess if config.monitor_mode == "auto" else config.monitor_mode) == "min" else 1
        )
        if self.best_value is None or sign * value > sign * self.best_value:
            self.best_step, self.best_value = step, value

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
