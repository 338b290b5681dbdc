"""The optimizers and schedules that the ``optimizer.`` and ``scheduler.`` keys describe."""

import bisect
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer, lr_scheduler

from safetrain import optim
from safetrain.errors import ConfigError
from safetrain.precision.policy import Policy
from safetrain.training.config.schema import OptimizerConfig, SchedulerConfig

Built = TypeVar("Built")

_AUTO_ADAM_EPS = 1e-7


def build_optimizer(
    parameters: Iterable[torch.Tensor], config: OptimizerConfig, policy: Policy
) -> Optimizer:
    """The configured optimizer, on the parameters that are not frozen."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not trainable:
        raise ConfigError("an optimizer was given no trainable parameter; unfreeze some")
    if config.name == "sgd":
        return torch.optim.SGD(trainable, config.lr, config.momentum, 0, config.weight_decay)
    adam = optim.AdamW if config.name == "adamw" else optim.Adam
    optimizer = adam(trainable, config.lr, config.betas, config.eps, config.weight_decay)
    if policy.adam_eps == "auto" and policy.dtype == "fp16":
        optim.raise_eps(optimizer, _AUTO_ADAM_EPS, level=logging.INFO)
    return optimizer


def build_scheduler(
    optimizer: Optimizer, config: SchedulerConfig, total_steps: int | None
) -> lr_scheduler.LRScheduler:
    """The configured schedule, which peaks at the optimizer's own rates."""
    if total_steps is None and config.name not in ("constant", "step"):
        raise ConfigError(
            f"scheduler.name={config.name} needs the run's length; set trainer.max_steps"
        )
    total = total_steps or 0
    if config.name != "one_cycle":
        return lr_scheduler.LambdaLR(optimizer, lambda step: _factor(config, step, total))
    rates = [group["lr"] for group in optimizer.param_groups]
    # torch divides by zero when a phase is a single step long.
    rising = min(max(config.warmup_steps or 0.3 * total, 1.5), total - 0.5)
    return lr_scheduler.OneCycleLR(optimizer, rates, total, pct_start=rising / total)


def _factor(config: SchedulerConfig, step: int, total: int) -> float:
    if step < config.warmup_steps:
        return (step + 1) / config.warmup_steps
    if config.name == "step":
        return config.gamma ** bisect.bisect_right(sorted(config.milestones), step)
    if config.name == "constant":
        return 1.0
    done = min(1.0, (step - config.warmup_steps) / max(1, total - config.warmup_steps))
    return 1 - done if config.name == "linear" else (1 + math.cos(math.pi * done)) / 2


def by_name(built: Any, kind: type[Built], hook: str) -> dict[str, Built]:
    """What a hook returned (none, one, a list or a dict) as a dict."""
    if isinstance(built, list | tuple):
        built = dict(enumerate(built))
    elif not isinstance(built, Mapping):
        built = {} if built is None else {"main": built}
    for item in built.values():
        if not isinstance(item, kind):
            expected = f"a torch {kind.__name__}, or a list or dict of them"
            raise ConfigError(f"{hook}() returned {type(item).__name__}; it must return {expected}")
    return {str(name): item for name, item in built.items()}


def parameters_of(optimizers: Iterable[Optimizer]) -> list[torch.Tensor]:
    """The optimizers' parameters, each once."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list(dict.fromkeys(parameter for group in groups for parameter in group["params"]))
