"""The optimizers and schedules that the ``optimizer.`` and ``scheduler.`` keys describe."""

import bisect
import inspect
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from safetrain import optim
from safetrain.errors import ConfigError
from safetrain.runtime.wording import CONFIG
from safetrain.training.config.classes import import_class
from safetrain.training.config.conversion import suggestion
from safetrain.training.config.schema import Config, OptimizerConfig, SchedulerConfig

Built = TypeVar("Built")

logger = logging.getLogger("safetrain")

_AUTO_ADAM_EPS = 1e-7
_NAMED: dict[str, Any] = {"adam": optim.Adam, "adamw": optim.AdamW, "sgd": torch.optim.SGD}


def build_optimizer(
    parameters: Iterable[torch.Tensor], settings: OptimizerConfig, config: Config
) -> Optimizer:
    """The optimizer of ``settings``, on the parameters that are not frozen."""
    parameters = list(parameters)
    if not all(isinstance(each, torch.Tensor) for each in parameters):
        raise ConfigError("optimizer_for() takes parameters; for groups, construct the optimizer")
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not trainable:
        raise ConfigError("an optimizer was given no trainable parameter; unfreeze some")
    name, kind = settings._target_ or settings.name, _NAMED[settings.name]
    if settings._target_:
        folders = [config.trainer_path] if config.trainer_path else []
        kind = import_class("optimizer._target_", name, Optimizer, folders)
    arguments = _arguments(kind, settings)
    if not settings._target_ and issubclass(kind, optim.Adam) and all(map(_can_fuse, trainable)):
        arguments["fused"] = True
    try:
        optimizer = kind(trainable, **arguments)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"cannot build {name} from the optimizer. keys: {error}") from None
    if config.precision.adam_eps == "auto" and config.precision.dtype == "fp16":
        optim.raise_eps(optimizer, _AUTO_ADAM_EPS, level=logging.INFO, wording=CONFIG)
    return optimizer


def _can_fuse(parameter: torch.Tensor) -> bool:
    """Whether torch's one-kernel Adam takes it. A shard or a lazy weight is of another type."""
    return type(parameter) is nn.Parameter and parameter.is_cuda and parameter.is_floating_point()


def _arguments(kind: type[Optimizer], settings: OptimizerConfig) -> dict[str, Any]:
    """The settings that ``kind`` takes. A recipe's betas must not stand in the way of RMSprop."""
    signature = inspect.signature(kind).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.values())
    for key in settings.kwargs:
        if key not in signature and not takes_any:
            hint = suggestion(key, list(signature)[1:])
            raise ConfigError(f"optimizer.{key} is not an argument of {settings._target_}; {hint}")
    common = {key: getattr(settings, key) for key in ("lr", *settings.OPTIONAL)}
    common = {key: value for key, value in common.items() if value is not None}
    unused = [key for key in common if key not in signature and not takes_any]
    if unused and settings._target_:
        logger.warning(f"{settings._target_} takes no {' or '.join(unused)}, so that is ignored")
    return {key: value for key, value in common.items() if key not in unused} | settings.kwargs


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
    # Momentum given to RMSprop, which has none unless asked, would make its steps ten times longer.
    cycles = "betas" in optimizer.defaults or isinstance(optimizer, torch.optim.SGD)
    cycles = cycles or bool(optimizer.defaults.get("momentum"))
    return lr_scheduler.OneCycleLR(
        optimizer,
        rates,
        total,
        pct_start=rising / total,
        cycle_momentum=cycles and config.cycle_momentum,
    )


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
    return list({id(each): each for group in groups for each in group["params"]}.values())
