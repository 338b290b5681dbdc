"""Setting up a training run: its folder, what the Trainer's hooks build, and its checkpoint."""

import contextlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safetrain.errors import ConfigError
from safetrain.training import console, preflight, random_streams, run_folder, strategies
from safetrain.training.checkpoints import state
from safetrain.training.checkpoints.store import CheckpointStore
from safetrain.training.config.conversion import to_data
from safetrain.training.data.training import TrainingData
from safetrain.training.journal import Journal
from safetrain.training.loop import Loop
from safetrain.training.optimizers import by_name
from safetrain.training.progress import Progress
from safetrain.training.ranks import Ranks
from safetrain.training.session import Session
from safetrain.training.updates import Updates

if TYPE_CHECKING:
    from safetrain.training.trainer import Trainer

logger = logging.getLogger("safetrain")


class TrainingSession(Session):
    """The parts of one call of ``Trainer.fit``."""

    data: TrainingData
    updates: Updates
    store: CheckpointStore

    def __init__(self, trainer: "Trainer", ranks: Ranks, own_hooks: set[str]) -> None:
        super().__init__(trainer, ranks)
        self.progress = Progress()
        self.journal = Journal(ranks, self.pictures)
        self.own_hooks = own_hooks
        self._exits = contextlib.ExitStack()
        self._held_log: list[logging.LogRecord] = []

    def log(self, kind: str, values: dict[str, Any]) -> None:
        self.journal.add(self.trainer.step, kind, values)

    def _run(self) -> dict[str, Any]:
        trainer, resume = self.trainer, self.config.resume
        if self.config.checkpoint is not None:
            remedy = "add task=eval or another task, or use resume=RUN_DIR to train on"
            raise ConfigError(f"checkpoint= is not for training; {remedy}")
        with self._exits:
            trainer.step = 0
            if resume is None:
                self._start()
            else:
                self._resume(resume)
            self.store = CheckpointStore(trainer.output_dir, self.ranks)
            self.ranks.on_main(self._prepare_folder)
            for record in self._held_log:
                logger.handle(record)
            self._exits.callback(self.journal.close)
            self.journal.open(trainer.output_dir, trainer.step, self.precision, self._loggers)
            return Loop(self).run()

    def _start(self) -> None:
        """A new run makes its folder last, so that a wrong setting leaves nothing behind."""
        if (requested := self.config.output_dir) is not None:
            self.ranks.on_main(lambda: run_folder.require_unused(requested))
        self._build(self.config.weights)
        self.trainer.output_dir = self.ranks.on_main(self._claim_folder)

    def _claim_folder(self) -> Path:
        folder = run_folder.create(self.config.output_dir, self.name)
        self._exits.enter_context(run_folder.locked(folder))
        run_folder.require_unused(folder)  # Another run may have begun there meanwhile.
        return folder

    def _resume(self, path: Path) -> None:
        folder = self.trainer.output_dir = run_folder.locate(path, "resume")
        if folder != path:
            raise ConfigError(f"resume= takes the run folder {folder}, not one of its checkpoints")
        if self.config.output_dir not in (None, folder):
            raise ConfigError(f"output_dir differs from resume={folder}; to branch a run, copy it")
        self.ranks.on_main(lambda: self._exits.enter_context(run_folder.locked(folder)))
        checkpoint = self.ranks.on_main(CheckpointStore(folder, self.ranks).newest_intact)
        if checkpoint is None:  # It was killed before its first checkpoint.
            self._build(self.config.weights)
        else:
            saved = state.read_run(checkpoint, self.trainer)
            self._build(initial_weights=None, saved=saved)
            state.restore(self, checkpoint, saved)

    def _prepare_folder(self) -> None:
        trainer, folder = self.trainer, self.trainer.output_dir
        run_folder.write_config(folder, to_data(self.config))
        (folder / run_folder.SUMMARY).unlink(missing_ok=True)  # It would say that the run is over.
        self.store.set_aside_after(trainer.step)
        verb = f"resuming after step {trainer.step}" if self.config.resume else "training"
        logger.info(f"{verb} in {self.config.precision.dtype} on {trainer.device}: {folder}")

    def _build(self, initial_weights: Path | None, saved: dict[str, Any] | None = None) -> None:
        trainer, settings = self.trainer, self.config.trainer
        self._build_model(initial_weights)
        if not trainer.model.training:  # As a pretrained model comes. Frozen parts are left alone.
            trainer.model.train()
        single_loss = "training_step" not in self.own_hooks
        strategy = strategies.choose(settings.strategy, self.ranks, single_loss=single_loss)
        self.strategy = strategy(trainer.model, trainer.device, self.ranks)
        # Their notes wait until the run starts, so that a wrong setting's error stands alone.
        with console.holding_log(self._held_log):
            self._build_optimizers()
        with_parameters = self.strategy.with_parameters
        self.data = TrainingData(
            trainer.train_data, self.config, self.ranks, trainer.device, with_parameters
        )
        if saved is not None:
            self.data.continue_pace(saved["pace"], saved["step"])
        trainer.total_steps = self.data.total_steps()
        schedulers = by_name(trainer.build_schedulers(), LRScheduler, "build_schedulers")
        self.updates = Updates(
            self.precision, self.strategy, trainer.optimizers, schedulers, settings
        )
        self._exits.callback(self.updates.close)
        preflight.require_evaluable(self)
        self._loggers = trainer.build_loggers()
        # Until here all ranks drew the same numbers, and so made the same split of the data.
        if not self.ranks.is_main:
            random_streams.reseed(self.config.seed, "rank", self.ranks.rank, device=trainer.device)

    def _build_optimizers(self) -> None:
        trainer, policy = self.trainer, self.config.precision
        trainer.optimizers = by_name(trainer.build_optimizers(), Optimizer, "build_optimizers")
        if not trainer.optimizers:
            raise ConfigError("build_optimizers() returned no optimizer")
        self.precision = strategies.SharedPrecision(self.strategy, trainer.optimizers, policy)
        trainer.precision = self.precision
