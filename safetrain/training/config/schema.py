"""The config keys that every Trainer has."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from safetrain.errors import ConfigError
from safetrain.precision.policy import Policy


@dataclass
class TrainerConfig:
    """The ``trainer.`` keys. A step is one applied update; a dropped batch is not a step."""

    max_steps: int | None = None
    max_epochs: int | None = None
    batch_size: int = 32
    eval_batch_size: int | None = None
    workers: int = 0
    accumulate: int = 1
    clip_grad_norm: float | None = None
    log_every: int = 1
    eval_every: int = 1000
    checkpoint_every: int = 1000
    keep_checkpoints: int = 3
    monitor: str | None = None
    monitor_mode: Literal["auto", "min", "max"] = "auto"
    device: str = "auto"
    compile: bool = False
    strategy: Literal["ddp", "fsdp"] = "ddp"
    loggers: tuple[str, ...] = ()
    progress: bool = True

    def __post_init__(self) -> None:
        _require_positive("trainer", self, "max_steps", "max_epochs", "accumulate", "log_every")
        _require_positive("trainer", self, "batch_size", "eval_batch_size")
        _require_positive("trainer", self, "clip_grad_norm", "keep_checkpoints")
        _require_not_negative("trainer", self, "workers", "eval_every", "checkpoint_every")

    @property
    def epoch_limit(self) -> int | None:
        """``max_epochs``, or one epoch for a run that names no length at all."""
        return 1 if self.max_steps is None and self.max_epochs is None else self.max_epochs


@dataclass
class OptimizerConfig:
    """The ``optimizer.`` keys, which the default ``build_optimizers`` reads."""

    name: Literal["adam", "adamw", "sgd"] = "adam"
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.9

    def __post_init__(self) -> None:
        _require_positive("optimizer", self, "eps")
        _require_not_negative("optimizer", self, "lr", "weight_decay", "momentum")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"optimizer.betas is {list(self.betas)}; each must be in [0, 1)")


@dataclass
class SchedulerConfig:
    """The ``scheduler.`` keys, which the default ``build_schedulers`` reads."""

    name: Literal["constant", "cosine", "linear", "step", "one_cycle"] = "constant"
    warmup_steps: int = 0
    milestones: tuple[int, ...] = ()
    gamma: float = 0.1

    def __post_init__(self) -> None:
        _require_positive("scheduler", self, "gamma")
        _require_not_negative("scheduler", self, "warmup_steps")


@dataclass
class Config:
    """A run's settings. Subclass it, as a dataclass, to add the keys of your own Trainer."""

    task: str = "train"
    recipe: str | None = None
    trainer_class: str | None = None
    trainer_path: Path | None = None
    seed: int = 0
    output_dir: Path | None = None
    resume: Path | None = None
    checkpoint: Path | None = None
    weights: Path | None = None
    input: Path | None = None
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    precision: Policy = field(default_factory=Policy)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)


def _require_positive(section: str, settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        if value is not None and not 0 < value < math.inf:
            raise ConfigError(f"{section}.{key} is {value!r}; it must be above 0")


def _require_not_negative(section: str, settings: object, *keys: str) -> None:
    for key in keys:
        value = getattr(settings, key)
        if not 0 <= value < math.inf:
            raise ConfigError(f"{section}.{key} is {value!r}; it must be 0 or more")
