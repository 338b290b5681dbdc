"""The parts of a training run, as the Trainer's hooks build them."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safetrain.errors import ConfigError
from safetrain.runtime.ranks import Ranks
from safetrain.training import console, strategies
from safetrain.training.checkpoints.store import CheckpointStore
from safetrain.training.data.training import TrainingData
from safetrain.training.hooks import Hooks
from safetrain.training.journal import Journal
from safetrain.training.loggers import Logger
from safetrain.training.optimizers import by_name
from safetrain.training.progress import Progress
from safetrain.training.session import Session
from safetrain.training.updates import Updates


class TrainingSession(Session):
    """The parts of one call of ``Trainer.fit``."""

    data: TrainingData
    updates: Updates
    store: CheckpointStore
    loggers: Sequence[Logger]

    def __init__(self, trainer: Hooks, ranks: Ranks, own_hooks: set[str]) -> None:
        super().__init__(trainer, ranks)
        self.progress = Progress()
        self.journal = Journal(ranks, self.pictures)
        self.own_hooks = own_hooks
        self.held_log: list[logging.LogRecord] = []
        self._exits = contextlib.ExitStack()

    def log(self, kind: str, values: dict[str, Any]) -> None:
        self.journal.add(self.trainer.step, kind, values)

    def evaluate(self) -> dict[str, Any]:
        with self.updates.average.applied():
            return super().evaluate()

    def close(self) -> None:
        """Take the session's hooks off the optimizers."""
        self._exits.close()

    def build(self, initial_weights: Path | None, saved: dict[str, Any] | None) -> None:
        """Call the hooks up to the schedules. ``saved`` is the small part of a checkpoint."""
        trainer, settings = self.trainer, self.config.trainer
        self._build_model(initial_weights)
        if not trainer.model.training:  # As a pretrained model comes. Frozen parts are left alone.
            trainer.model.train()
        captures = self._captures()
        overlaps = "training_step" not in self.own_hooks and not captures
        dtype = self.config.precision.dtype
        strategy = strategies.choose(settings.strategy, self.ranks, dtype, overlaps=overlaps)
        self.strategy = strategy(trainer.model, trainer.device, self.ranks)
        # Their notes wait until the run starts, so that a wrong setting's error stands alone.
        with console.holding_log(self.held_log):
            self._build_optimizers()
        self.data = TrainingData(
            trainer.train_data, self.config, self.ranks, trainer.device, self.strategy.making_batch
        )
        self.data.agree_on_length()
        if saved is not None:
            self.data.continue_pace(saved["pace"], saved["step"])
        trainer.total_steps = self.data.total_steps()
        schedulers = by_name(trainer.build_schedulers(), LRScheduler, "build_schedulers")
        self.updates = Updates(
            self.precision,
            self.strategy,
            trainer.optimizers,
            schedulers,
            settings,
            trainer.after_update,
            captures=captures,
        )
        self._exits.callback(self.updates.close)

    def _captures(self) -> bool:
        """``trainer.cuda_graph``. With ``auto``, none of the pass's code may be the user's."""
        trainer, wanted = self.trainer, self.config.trainer.cuda_graph
        if wanted == "auto":
            patched = not vars(trainer).keys().isdisjoint(("compute_loss", "training_step"))
            wanted = _is_a_recipes(trainer) and _is_a_recipes(trainer.model) and not patched
        return bool(wanted) and trainer.device.type == "cuda"

    def _build_optimizers(self) -> None:
        trainer, policy = self.trainer, self.config.precision
        trainer.optimizers = by_name(trainer.build_optimizers(), Optimizer, "build_optimizers")
        if not trainer.optimizers:
            raise ConfigError("build_optimizers() returned no optimizer")
        self.precision = strategies.SharedPrecision(self.strategy, trainer.optimizers, policy)
        trainer.precision = self.precision


def _is_a_recipes(value: object) -> bool:
    return type(value).__module__.startswith("safetrain.recipes.")
