"""The part of a model that ``model_part=`` names, and the inputs that the Trainer's code gives it.

A part's inputs are seldom a batch: a GAN's generator takes noise. So they are overheard.
"""

import contextlib
import copy
import inspect
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from safetrain.errors import ConfigError
from safetrain.inference.copies import detached_copy
from safetrain.inference.examples import as_call, describe_failure
from safetrain.runtime.tensors import map_tensors
from safetrain.training.config.conversion import suggestion
from safetrain.training.hooks import Hooks
from safetrain.training.optimizers import by_name

logger = logging.getLogger("safetrain")

_CALLS = 16


class _Enough(BaseException):
    """Ends the Trainer's code, past any ``except Exception`` of its own."""


def find(model: nn.Module, name: str | None) -> nn.Module:
    """The module called ``name``, or the whole model. It must be callable."""
    modules = dict(model.named_modules(remove_duplicate=False))
    if name and name not in modules:
        hint = suggestion(name, _callable_parts(model, ""))
        raise ConfigError(f"model_part is {name}, and the model has no such module; {hint}")
    part = modules[name or ""]
    if not _has_forward(part):
        names = ", ".join(_callable_parts(part, f"{name}." if name else ""))
        raise ConfigError(
            f"{name or 'the model'} ({type(part).__name__}) has no forward(); name one of its "
            f"parts with model_part= ({names})"
        )
    return part


def inputs_from_examples(model: nn.Module, part: nn.Module, examples: list[Any]) -> list[Any]:
    """What ``part`` gets when the model runs on ``examples``; if nothing, they are its own."""

    def run() -> None:
        for args, kwargs in map(detached_copy, map(as_call, examples)):
            model(*args, **kwargs)

    return _overheard(part, run)[0] or examples


def inputs_from_steps(trainer: Hooks, part: nn.Module, batches: Iterable[Any]) -> list[Any]:
    """What ``part`` gets in evaluation, or else in training steps that train nothing."""

    def train() -> None:
        with _without_updates(trainer):
            for batch in itertools.islice(batches, _CALLS):
                trainer.training_step(batch)

    failures = []
    for run in (trainer.evaluate, train):
        calls, failure = _overheard(part, run)
        if calls:
            if failure:
                logger.warning(
                    f"{trainer.config.model_part} has only {len(calls)} examples, as the code that "
                    f"calls it then fails with {describe_failure(failure)}; to have more, return "
                    "them from example_inputs()"
                )
            return calls
        failures += [failure] if failure else []
    cause = f" before they fail with {describe_failure(failures[-1])}" if failures else ""
    raise ConfigError(
        f"neither evaluate() nor training_step() calls {trainer.config.model_part}{cause}; "
        "return that part's inputs from example_inputs()"
    )


def _overheard(part: nn.Module, run: Callable[[], Any]) -> tuple[list[Any], Exception | None]:
    """The calls of ``part`` as examples, and the error that ended ``run``, if one did."""
    calls: list[Any] = []

    def note(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = inspect.signature(part.forward).parameters
        call = dict(zip(names, args, strict=False)) | kwargs if kwargs else args
        calls.append(map_tensors(lambda tensor: tensor.detach().clone(), call))
        if len(calls) == _CALLS:
            raise _Enough

    try:
        with contextlib.suppress(_Enough), part.register_forward_pre_hook(note, with_kwargs=True):
            run()
    except Exception as error:
        return calls, error
    return calls, None


@contextlib.contextmanager
def _without_updates(trainer: Hooks) -> Iterator[None]:
    """``optimize`` only computes its loss, and whatever else a step does to the model is undone."""

    def only_loss(loss_fn: Callable[[], Any], *_: Any, **__: Any) -> Any:
        return map_tensors(torch.Tensor.detach, loss_fn())

    state = copy.deepcopy(trainer.model.state_dict())
    trainer.optimizers = by_name(trainer.build_optimizers(), Optimizer, "build_optimizers")
    vars(trainer)["optimize"] = only_loss
    try:
        with torch.enable_grad():  # As a gradient penalty needs.
            yield
    finally:
        del vars(trainer)["optimize"]
        trainer.model.load_state_dict(state)
        trainer.model.zero_grad()


def _has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def _callable_parts(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if _has_forward(child):
            yield prefix + name
        else:
            yield from _callable_parts(child, f"{prefix}{name}.")
