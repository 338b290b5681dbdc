"""A training run from start to finish: set-up, the loop, evaluations and checkpoints."""

import contextlib
import logging
import math
import shlex
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from safetrain.errors import ConfigError, DivergenceError, Interrupted, RunFolderError
from safetrain.optim import raise_eps
from safetrain.training import console, metrics, random_streams, run_folder, strategies, summary
from safetrain.training.checkpoints import encoding, state, weights
from safetrain.training.checkpoints.store import CheckpointStore
from safetrain.training.config.conversion import to_data
from safetrain.training.data.training import TrainingData
from safetrain.training.journal import Journal
from safetrain.training.optimizers import by_name
from safetrain.training.progress import Progress
from safetrain.training.ranks import Ranks
from safetrain.training.session import Session
from safetrain.training.signals import StopRequest
from safetrain.training.updates import Updates

if TYPE_CHECKING:
    from safetrain.training.trainer import Trainer

logger = logging.getLogger("safetrain")

_AUTO_ADAM_EPS = 1e-7
_SECONDS_BETWEEN_FLUSHES = 1.0


class TrainingSession(Session):
    """One call of ``Trainer.fit``."""

    def __init__(self, trainer: "Trainer", ranks: Ranks, *, single_loss: bool) -> None:
        super().__init__(trainer, ranks)
        self.progress = Progress()
        self.journal = Journal(ranks, self.pictures)
        self._settings = trainer.config.trainer
        self._strategy_class = strategies.choose(
            self._settings.strategy, ranks, single_loss=single_loss
        )
        self._exits = contextlib.ExitStack()
        self._saved_at, self._flushed_at = 0, 0.0

    def log(self, kind: str, values: dict[str, Any]) -> None:
        self.journal.add(self.trainer.step, kind, values)

    def _run(self) -> dict[str, Any]:
        with self._exits:
            self._set_up()
            try:
                self._train(self._exits.enter_context(StopRequest()))
                self._finish()
            except Interrupted:
                summary.write(self, "interrupted")
                raise
            except DivergenceError as error:
                raise self._stop_diverged(error) from None
            except Exception:
                self._record_failure()
                raise
            return summary.write(self, "finished")

    # Set-up. A new run makes its folder last, so that a wrong setting leaves nothing behind.

    def _set_up(self) -> None:
        trainer = self.trainer
        if self.config.checkpoint is not None:
            remedy = "add task=eval or another task, or use resume=RUN_DIR to train on"
            raise ConfigError(f"checkpoint= is not for training; {remedy}")
        trainer.step = 0
        checkpoint = self._reopen_folder(self.config.resume) if self.config.resume else None
        if self.config.resume is None and self.config.output_dir is not None:
            trainer.output_dir = self.config.output_dir
            self.ranks.on_main(lambda: run_folder.require_unused(trainer.output_dir))
        saved = state.read_run(checkpoint, trainer) if checkpoint else {}
        self._build(None if checkpoint else self.config.weights)
        loggers = trainer.build_loggers()
        if checkpoint is not None:
            state.restore(self, checkpoint, saved)
            self._saved_at = trainer.step
        if self.config.resume is None:
            trainer.output_dir = self.ranks.on_main(self._claim_folder)
        self.store = CheckpointStore(trainer.output_dir, self.ranks)
        self.ranks.on_main(self._begin_folder)
        self._exits.callback(self.journal.close)
        self.journal.open(trainer.output_dir, trainer.step, trainer.precision, loggers)

    def _reopen_folder(self, resume: Path) -> Path | None:
        """Lock the run that is to go on, and choose its checkpoint."""
        folder = self.trainer.output_dir = run_folder.locate(resume, "resume")
        if folder != resume:
            raise ConfigError(
                f"resume= takes the run folder {folder}, and uses its newest checkpoint"
            )
        if self.config.output_dir not in (None, folder):
            raise ConfigError(
                f"output_dir differs from resume={folder}; copy the folder to branch a run"
            )
        self.ranks.on_main(lambda: self._exits.enter_context(run_folder.locked(folder)))
        return self.ranks.on_main(CheckpointStore(folder, self.ranks).newest_intact)

    def _claim_folder(self) -> Path:
        folder = run_folder.create(self.config.output_dir, self.name)
        self._exits.enter_context(run_folder.locked(folder))
        run_folder.require_unused(folder)  # Another run may have begun there meanwhile.
        return folder

    def _begin_folder(self) -> None:
        trainer = self.trainer
        run_folder.write_config(trainer.output_dir, to_data(self.config))
        self.store.set_aside_after(trainer.step)
        verb = f"resuming after step {trainer.step}" if self.config.resume else "training"
        logger.info(
            f"{verb} in {self.config.precision.dtype} on {trainer.device}: {trainer.output_dir}"
        )

    def _build(self, initial_weights: Path | None) -> None:
        trainer, policy = self.trainer, self.config.precision
        self._build_model(initial_weights)
        if not trainer.model.training:  # As a pretrained model comes. Frozen parts are left alone.
            trainer.model.train()
        self.strategy = self._strategy_class(trainer.model, trainer.device, self.ranks)
        trainer.optimizers = by_name(trainer.build_optimizers(), Optimizer, "build_optimizers")
        if not trainer.optimizers:
            raise ConfigError("build_optimizers() returned no optimizer")
        if policy.adam_eps == "auto" and policy.dtype == "fp16":
            for optimizer in trainer.optimizers.values():
                raise_eps(optimizer, _AUTO_ADAM_EPS)
        self.precision = strategies.SharedPrecision(self.strategy, trainer.optimizers, policy)
        trainer.precision = self.precision
        self.data = TrainingData(
            trainer.train_data,
            self.config,
            self.ranks,
            trainer.device,
            self.strategy.with_parameters,
        )
        trainer.total_steps = self.data.total_steps()
        schedulers = by_name(trainer.build_schedulers(), LRScheduler, "build_schedulers")
        self.updates = Updates(
            self.precision, self.strategy, trainer.optimizers, schedulers, self._settings
        )
        self._exits.callback(self.updates.close)
        _ = self.eval_data  # Opened now, so that a missing folder is not found out at the end.
        if (
            not self.ranks.is_main
        ):  # Only now, so that all ranks have made the same split of the data.
            random_streams.reseed(self.config.seed, "rank", self.ranks.rank, device=trainer.device)

    # The loop.

    def _train(self, stop: StopRequest) -> None:
        trainer, first = self.trainer, self.trainer.step + 1
        shown = self._settings.progress and self.ranks.is_main
        with (
            contextlib.closing(self.data.batches()) as batches,
            console.progress_bar(trainer.step, trainer.total_steps, shown=shown) as self._bar,
        ):
            while not self._at_max_steps and self._take_step(batches):
                if trainer.step == first:
                    self._flush()
                    self._bar.refresh()
                    # State that cannot be saved is found now, and not hours later.
                    encoding.encode(state.own_part(self), "state")
                self._after_step(stop)
            self._flush()

    @property
    def _at_max_steps(self) -> bool:
        return self.trainer.step >= (self._settings.max_steps or math.inf)

    def _take_step(self, batches: Any) -> bool:
        """Train on batches until they make one update. False if the data has run out."""
        trainer, parts = self.trainer, []
        for batch in batches:
            try:
                counts, values = self.updates.run_batch(trainer.training_step, batch)
            finally:
                self.journal.add_events(trainer.step + 1, trainer.precision)
            if counts:
                parts.append(metrics.scalars(values, "training_step"))
            if self.updates.is_complete:
                break
        if not parts:
            return False
        common = {"loss_scale": trainer.precision.loss_scale, **self.updates.finish_step()}
        trainer.step += 1
        if trainer.step % self._settings.log_every == 0 or trainer.step == trainer.total_steps:
            self.journal.add(trainer.step, "train", *(part | common | part for part in parts))
        self._bar.update()
        return True

    def _after_step(self, stop: StopRequest) -> None:
        step, settings = self.trainer.step, self._settings
        overdue = time.monotonic() - self._flushed_at > _SECONDS_BETWEEN_FLUSHES
        signal_number, flush = self.ranks.largest(stop.signal_number, overdue)
        if self._at_max_steps or _is_due(step, settings.eval_every):
            self._evaluate()
        if (
            signal_number
            or self.progress.best_step == step
            or _is_due(step, settings.checkpoint_every)
        ):
            self._save()
        elif flush:
            self._flush()
        if signal_number and not self._at_max_steps:
            message = (
                f"{signal.Signals(signal_number).name}: saved step {step}. {self._how_to_resume}"
            )
            raise Interrupted(message, signal_number)

    def _flush(self) -> None:
        self.journal.flush(self.trainer.step)
        self._flushed_at = time.monotonic()
        shown = {name: self.journal.latest.get(name) for name in ("loss", "loss_scale")}
        self._bar.set_postfix_str(console.describe(shown), refresh=False)

    def _evaluate(self) -> None:
        trainer, step = self.trainer, self.trainer.step
        with trainer.precision.record_ranges() as ranges:
            values = self.evaluate()
        self.journal.add_events(step, trainer.precision)
        self.progress.note_evaluation(step, values, self._settings)
        if values:
            self.journal.add(step, "eval", values)
            logger.info(f"step {step}: {console.describe(values)}")
        if largest := metrics.largest_over_ranks(ranges.largest(), self.ranks):
            self.journal.add(step, "headroom", {"modules": largest})
            self.progress.warn_of_headroom(step, largest)
        if self.progress.monitored is not None:
            self.updates.report_metric(self.progress.monitored)
        if fault := self.progress.monitor_fault(self._settings):
            self._save()
            raise ConfigError(
                f"{fault}. Step {step} is saved. {self._how_to_resume} trainer.monitor=NAME"
            )
        self._flush()

    def _save(self) -> None:
        step = self.trainer.step
        self._flush()
        if step == self._saved_at:
            return
        if name := state.find_non_finite(self):
            raise DivergenceError(f"step {step}: {name} is not finite; lower the learning rate")
        self.ranks.on_main(self.journal.sync)
        try:
            self.store.save(step, state.shared_parts(self), state.own_part(self))
        except RunFolderError as error:
            raise RunFolderError(
                f"{error}. Earlier checkpoints are intact. {self._how_to_resume}"
            ) from None
        self._saved_at = step
        keep, best = self._settings.keep_checkpoints, self.progress.best_step
        self.ranks.on_main(lambda: self.store.prune(keep, best))

    # The end.

    def _finish(self) -> None:
        trainer = self.trainer
        if trainer.step == 0:
            raise DivergenceError("every batch was dropped, so nothing was trained; see the log")
        if self.progress.evaluated_at != trainer.step:
            self._evaluate()
        self._save()
        weights.save(trainer.model, trainer.output_dir / run_folder.WEIGHTS, self.ranks)

    def _stop_diverged(self, error: DivergenceError) -> DivergenceError:
        # Dropped batches change nothing, so this state is good unless an update broke it.
        with contextlib.suppress(DivergenceError):
            self._save()
        summary.write(self, "diverged")
        if not self._saved_at:
            return error
        saved = f"The last good state, of step {self._saved_at}, is saved"
        return DivergenceError(f"{str(error).rstrip('.')}. {saved}. {self._how_to_resume}")

    def _record_failure(self) -> None:
        with contextlib.suppress(Exception):  # The failure itself is what the user must see.
            if self.trainer.step == 0 and self.config.resume is None and self.ranks.is_main:
                run_folder.release(self.trainer.output_dir)
            elif self.ranks.size == 1:  # Other ranks may not have failed, and would never answer.
                self.journal.flush(self.trainer.step)
                summary.write(self, "failed")

    @property
    def _how_to_resume(self) -> str:
        argument = f"resume={self.trainer.output_dir}"
        if self.config.trainer_class is None:
            return f"To go on, give your Trainer safetrain.load_config({argument!r})"
        return f"To go on: {self.ranks.launcher} -m safetrain {shlex.quote(argument)}"


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
