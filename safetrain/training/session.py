"""What training and the other tasks share: building the model, and evaluating it."""

import abc
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from safetrain.errors import ConfigError
from safetrain.runtime import random_streams
from safetrain.runtime.ranks import Ranks
from safetrain.training import metrics, run_folder
from safetrain.training.data.evaluation import EvaluationData, open_sets
from safetrain.training.hooks import Hooks
from safetrain.training.pictures import Pictures
from safetrain.training.strategies import Sharded, SharedPrecision, Strategy
from safetrain.training.task_files import ResultFile

logger = logging.getLogger("safetrain")


class Session(abc.ABC):
    """One call of ``Trainer.run``."""

    strategy: Strategy
    precision: SharedPrecision

    def __init__(self, trainer: Hooks, ranks: Ranks) -> None:
        self.trainer, self.config, self.ranks = trainer, trainer.config, ranks
        self.pictures = Pictures()
        self.stop_requested = False  # By this rank's Trainer.
        self._differentiates = False  # Whether evaluation does.

    @abc.abstractmethod
    def log(self, kind: str, values: dict[str, Any]) -> None:
        """Record a row of the Trainer's own."""

    def result_file(self, name: str, source: Path | None = None) -> ResultFile:
        """A file that the task may write."""
        raise ConfigError("result_file() is for tasks; in training, write to self.output_dir")

    @property
    def name(self) -> str:
        """What a new folder under ``runs/`` is called."""
        return self.config.recipe or type(self.trainer).__name__

    def _build_model(self, weights: Path | None) -> None:
        if weights is not None and not weights.is_file():
            remedy = (
                f"; give its {run_folder.WEIGHTS}, or use checkpoint=" if weights.is_dir() else ""
            )
            raise ConfigError(f"weights={weights} is not a file{remedy}")
        random_streams.seed_plainly(self.config.seed)
        model = self.trainer.build_model()
        if not isinstance(model, nn.Module):
            expected = "one nn.Module (an nn.ModuleDict can hold several)"
            raise ConfigError(f"build_model() returned {type(model).__name__}, not {expected}")
        self.trainer.model = model
        if weights is not None:
            self.trainer.load_weights(weights)

    @functools.cached_property
    def eval_sets(self) -> dict[str, EvaluationData]:
        """The evaluation data by prefix, opened on first use: ``task=predict`` needs none."""
        with random_streams.set_aside(self.trainer.device):
            random_streams.reseed(self.config.seed, "eval_data", device=self.trainer.device)
            return open_sets(self.trainer.eval_data, self.config, self.trainer.device)

    def evaluate(self) -> dict[str, Any]:
        """``Trainer.evaluate``, guarded, averaged over ranks, with no effect on training."""
        try:
            return self._evaluate()
        except RuntimeError as error:
            if self._differentiates or "does not require grad" not in str(error):
                raise
        logger.info("evaluation takes a gradient, so it runs with autograd on")
        self._differentiates = True
        return self._evaluate()

    def _evaluate(self) -> dict[str, Any]:
        trainer = self.trainer

        def guarded() -> Any:
            with torch.set_grad_enabled(self._differentiates), trainer.precision.autocast():
                return trainer.evaluate()

        with random_streams.set_aside(trainer.device), evaluation_mode(trainer.model):
            rank, _ = self._share
            random_streams.reseed(self.config.seed, "evaluate", rank, device=trainer.device)
            with _gradients_set_aside(trainer.model):
                values = self.strategy.with_parameters(guarded)
        self.precision.share_promotions()
        return metrics.mean_over_ranks([(metrics.scalars(values, "evaluate"), 1)], self.ranks)

    def mean_over_eval_data(self, eval_step: Callable[[Any], Mapping[str, Any]]) -> dict[str, Any]:
        """``eval_step``'s metrics over all samples of each set, whichever rank had them."""
        return {
            prefix + name: value
            for prefix, data in self.eval_sets.items()
            for name, value in self._mean_over(data, eval_step).items()
        }

    def _mean_over(
        self, data: EvaluationData, eval_step: Callable[[Any], Mapping[str, Any]]
    ) -> dict[str, Any]:
        parts = []
        with self.precision.suspended():  # A dataset's own arithmetic stays in fp32.
            batches = data.batches(*self._share)
        with contextlib.closing(batches):
            while True:
                with self.precision.suspended():
                    batch, count = next(batches, (None, 0))
                if not count:
                    break
                parts.append((metrics.scalars(eval_step(batch), "eval_step"), count))
        return metrics.mean_over_ranks(parts, self.ranks)

    @property
    def _share(self) -> tuple[int, int]:
        # Under FSDP each forward pass needs every rank, so all of them evaluate the same batches.
        return (0, 1) if isinstance(self.strategy, Sharded) else (self.ranks.rank, self.ranks.size)


@contextlib.contextmanager
def _gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """An evaluation that calls ``backward`` must add nothing to the next update."""
    held = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    try:
        yield
    finally:
        for parameter, gradient in held.items():
            parameter.grad = gradient


@contextlib.contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """``model.eval()``, after which a part that was frozen in that mode stays in it."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training
