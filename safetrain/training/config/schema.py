"""The config keys that every Trainer has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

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
    patience: int | None = None
    ema: float | None = None
    cuda_graph: bool | Literal["auto"] = "auto"

    def __post_init__(self) -> None:
        _require_positive("trainer", self, "max_steps", "max_epochs", "accumulate", "log_every")
        _require_positive("trainer", self, "batch_size", "eval_batch_size")
        _require_positive("trainer", self, "clip_grad_norm", "keep_checkpoints", "patience")
        _require_not_negative("trainer", self, "workers", "eval_every", "checkpoint_every")
        if self.ema is not None and not 0 < self.ema < 1:
            raise ConfigError(
                f"trainer.ema is {self.ema}; it must be a decay between 0 and 1, such as 0.999, "
                "or null"
            )
        if self.patience and not self.eval_every:
            raise ConfigError("trainer.patience counts evaluations; set trainer.eval_every above 0")

    @property
    def required_metric(self) -> str | None:
        """The metric that evaluation must give, if any."""
        return self.monitor or ("loss" if self.patience else None)

    @property
    def epoch_limit(self) -> int | None:
        """``max_epochs``, or one epoch for a run that names no length at all."""
        return 1 if self.max_steps is None and self.max_epochs is None else self.max_epochs


@dataclass
class OptimizerConfig:
    """The ``optimizer.`` keys, which the default ``build_optimizers`` reads."""

    name: Literal["adam", "adamw", "sgd"] = "adam"
    lr: float = 1e-3
    betas: tuple[float, float] | None = (0.9, 0.999)
    eps: float | None = 1e-8
    weight_decay: float | None = 0.0
    momentum: float | None = 0.9
    _target_: str | None = None
    kwargs: dict[str, Any] = field(default_factory=dict)

    # With ``_target_``, each of these is null unless it is set, and the class's default applies.
    OPTIONAL: ClassVar = ("betas", "eps", "weight_decay", "momentum")

    def spell_out(self, changes: Mapping[str, Any]) -> Mapping[str, Any]:
        """``changes`` to these settings, with the keys of a ``_target_``'s own under ``kwargs``."""
        if not changes.get("_target_", self._target_):
            return changes
        names = {each.name for each in fields(self)}
        own = {key: value for key, value in changes.items() if key not in names}
        unset = {} if self._target_ else dict.fromkeys(self.OPTIONAL)
        known = {key: value for key, value in changes.items() if key in names}
        given = known.get("kwargs") or {}
        kwargs = {**self.kwargs, **given, **own} if isinstance(given, Mapping) else given
        return {**unset, **known, "kwargs": kwargs}

    def __post_init__(self) -> None:
        if not self._target_:
            if self.kwargs:
                raise ConfigError("optimizer.kwargs is for a class named by optimizer._target_")
            for key in self.OPTIONAL:
                if getattr(self, key) is None:
                    raise ConfigError(f"optimizer.{key} is empty; {self.name} needs a value")
        _require_positive("optimizer", self, "eps")
        _require_not_negative("optimizer", self, "lr", "weight_decay", "momentum")
        if self.betas and not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError(f"optimizer.betas is {list(self.betas)}; each must be in [0, 1)")


@dataclass
class SchedulerConfig:
    """The ``scheduler.`` keys, which the default ``build_schedulers`` reads."""

    name: Literal["constant", "cosine", "linear", "step", "one_cycle"] = "constant"
    warmup_steps: int = 0
    milestones: tuple[int, ...] = ()
    gamma: float = 0.1
    cycle_momentum: bool = True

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
    model_part: str | None = None
    export_onnx: bool = False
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
        if value is not None and not 0 <= value < math.inf:
            raise ConfigError(f"{section}.{key} is {value!r}; it must be 0 or more")
