"""The training loop: steps, evaluations and checkpoints, and each way in which a run can end."""

import contextlib
import logging
import math
import shlex
import signal
import time
from collections.abc import Collection, Iterator
from typing import Any

from safetrain.errors import ConfigError, DivergenceError, Interrupted, RunFolderError
from safetrain.training import console, metrics, preflight, run_folder, summary
from safetrain.training.checkpoints import state, weights
from safetrain.training.monitor import find_metric
from safetrain.training.signals import StopRequest
from safetrain.training.training_session import TrainingSession

logger = logging.getLogger("safetrain")

_SECONDS_BETWEEN_FLUSHES = 1.0
_END = object()


class Loop:
    """Takes a session that is set up to its end. Every rank makes the same decisions."""

    def __init__(self, session: TrainingSession) -> None:
        self._session, self._trainer, self._ranks = session, session.trainer, session.ranks
        self._settings, self._journal = session.config.trainer, session.journal
        self._saved_at, self._flushed_at = self._trainer.step, 0.0
        self._signals = StopRequest()
        self._between_steps, self._data_has_ended = True, False

    def run(self) -> dict[str, Any]:
        """Train, and return the summary."""
        step, total = self._trainer.step, self._trainer.total_steps
        shown = self._settings.progress and self._ranks.is_main
        with self._signals:
            try:
                with console.progress_bar(step, total, shown=shown) as self._bar:
                    self._train()
                    self._finish()
            except Interrupted:
                summary.write(self._session, "interrupted")
                raise
            except DivergenceError as error:
                raise self._after_divergence(error) from None
            except Exception as error:
                with contextlib.suppress(Exception):  # The first failure is the one to show.
                    self._after_failure(error)
                raise
            return summary.write(self._session, "finished")

    def _train(self) -> None:
        first = self._trainer.step + 1
        if self._trainer.step and self._owes_evaluation:  # The run stopped in that evaluation.
            self._evaluate()
        with contextlib.closing(self._session.data.batches()) as batches:
            while not self._is_over and self._take_step(batches):
                if self._trainer.step == first:
                    self._flush()
                    self._bar.refresh()
                    state.require_saveable(self._session)
                    self._try_monitor()
                self._after_step()

    @property
    def _is_over(self) -> bool:
        at_max_steps = self._trainer.step >= (self._settings.max_steps or math.inf)
        return at_max_steps or self._session.progress.stopped_by(self._settings) is not None

    @property
    def _owes_evaluation(self) -> bool:
        step = self._trainer.step
        due = self._is_over or _is_due(step, self._settings.eval_every)
        return due and self._session.progress.evaluated_at != step

    def _take_step(self, batches: Iterator[Any]) -> bool:
        """Train on batches until they make one update. False if the data has run out."""
        trainer, updates, before = self._trainer, self._session.updates, self._trainer.step
        parts: list[dict[str, Any]] = []
        # Data with a state of its own is already within the step while it makes the batch.
        self._between_steps = not self._session.data.has_state
        while not updates.is_complete and (batch := self._next(batches)) is not _END:
            self._between_steps = False
            try:
                counts, values = updates.run_batch(trainer.training_step, batch)
            except DivergenceError:
                self._end_step(parts)  # On its good batches, so that a whole step is saved.
                raise
            finally:
                self._journal.add_events(before + 1, self._session.precision)
            if counts:
                parts.append(metrics.scalars(values, "training_step"))
        self._end_step(parts)
        return trainer.step > before

    def _next(self, batches: Iterator[Any]) -> Any:
        """The next batch. Once any rank has none, no rank has: the others would wait for ever."""
        if self._data_has_ended:
            return _END
        batch = next(batches, _END)
        has_none = batch is _END
        ended, goes_on = self._ranks.largest((self._ranks.rank + 1) * has_none, not has_none)
        if ended and goes_on:
            logger.warning(
                f"rank {ended - 1}'s train_data() ended before the others', so the run ends here; "
                "to use the rest, give every rank as many batches, or set only trainer.max_steps"
            )
        self._data_has_ended = bool(ended)
        return _END if ended else batch

    def _end_step(self, parts: list[dict[str, Any]]) -> None:
        trainer, updates = self._trainer, self._session.updates
        if updates.has_begun:
            common = {"loss_scale": trainer.precision.loss_scale, **updates.finish_step()}
            trainer.step += 1
            if trainer.step % self._settings.log_every == 0 or trainer.step == trainer.total_steps:
                rows = [metrics.beside(part, common) for part in parts] or [common]
                self._journal.add(trainer.step, "train", *rows)
            self._bar.update()
        self._between_steps = True

    def _after_step(self) -> None:
        step, settings = self._trainer.step, self._settings
        overdue = time.monotonic() - self._flushed_at > _SECONDS_BETWEEN_FLUSHES
        signal_number, flush = self._agree(self._signals.signal_number, overdue)
        if self._owes_evaluation:
            self._evaluate()
        is_best = self._session.progress.best_step == step
        if signal_number or is_best or _is_due(step, settings.checkpoint_every):
            self._save()
        elif flush:
            self._flush()
        if signal_number and not self._is_over:
            name = signal.Signals(signal_number).name
            raise Interrupted(f"{name}: saved step {step}. {self._how_to_resume()}", signal_number)

    def _agree(self, *values: int) -> list[int]:
        """Each value's largest over the ranks. Any rank's ``stop()`` travels with them."""
        stop, *largest = self._ranks.largest(self._session.stop_requested, *values)
        if stop:
            self._session.progress.note_stop(self._settings)
        return largest

    def _flush(self) -> None:
        self._journal.flush(self._trainer.step)
        self._flushed_at = time.monotonic()
        shown = {name: self._journal.latest.get(name) for name in ("loss", "loss_scale")}
        self._bar.set_postfix_str(console.describe(shown), refresh=False)

    def _evaluate(self) -> None:
        session, progress, step = self._session, self._session.progress, self._trainer.step
        with session.precision.record_ranges() as ranges:
            values = session.evaluate()
        self._journal.add_events(step, session.precision)
        self._require_monitor(values)
        progress.note_evaluation(step, values, self._settings)
        self._agree()
        if values:
            self._journal.add(step, "eval", values)
            logger.info(f"step {step}: {console.describe(values)}")
        if largest := metrics.largest_over_ranks(ranges.largest(), self._ranks):
            self._journal.add(step, "headroom", {"modules": largest})
            progress.warn_of_headroom(step, largest)
        if progress.monitored is not None:
            session.updates.report_metric(progress.monitored)
        self._flush()

    def _try_monitor(self) -> None:
        session, monitor = self._session, self._settings.required_metric
        if monitor is not None and not self._owes_evaluation:
            requested = session.stop_requested
            names = preflight.foresee_metrics(session, monitor)
            session.stop_requested = requested
            if names is not None:
                self._require_monitor(names)

    def _require_monitor(self, names: Collection[str]) -> None:
        monitor = self._settings.required_metric
        if monitor is None or find_metric(monitor, names):
            return
        self._save()
        unset = ["trainer.monitor=null", *["trainer.patience=null"] * bool(self._settings.patience)]
        resume = self._how_to_resume(*(["trainer.monitor=NAME"] if names else unset))
        given = ", ".join(names) or "no metric"
        raise ConfigError(
            f"trainer.monitor is {monitor}, but evaluation gives {given}. "
            f"Step {self._trainer.step} is saved. {resume}"
        )

    def _save(self) -> None:
        session, step = self._session, self._trainer.step
        if self._signals.is_forced:  # Some code on the way swallowed the KeyboardInterrupt.
            raise KeyboardInterrupt
        self._flush()
        if step == self._saved_at:
            return
        if name := state.find_non_finite(session):
            raise DivergenceError(f"step {step}: {name} is not finite; lower the learning rate")
        try:
            self._ranks.on_main(self._journal.sync)
            state.save(session)
        except RunFolderError as error:
            comfort = f"Earlier checkpoints are intact. {self._how_to_resume()}"
            raise RunFolderError(f"{error}. {comfort}") from None
        self._saved_at = step
        best = [session.progress.best_step, *session.progress.former_best_steps]
        self._ranks.on_main(lambda: session.store.prune(self._settings.keep_checkpoints, best))

    def _finish(self) -> None:
        trainer = self._trainer
        if trainer.step == 0:
            raise DivergenceError("every batch was dropped, so nothing was trained; see the log")
        if self._session.progress.evaluated_at != trainer.step:
            self._evaluate()
        self._save()
        self._session.updates.average.apply()
        weights.save(trainer.model, trainer.output_dir / run_folder.WEIGHTS, self._ranks)

    def _after_divergence(self, error: DivergenceError) -> DivergenceError:
        # Dropped batches change nothing, so this state is good unless an update broke it.
        with contextlib.suppress(DivergenceError):
            if self._between_steps:
                self._save()
        summary.write(self._session, "diverged")
        if not self._saved_at:
            return error
        saved = f"The last good state is saved in {self._session.store.path(self._saved_at)}"
        return DivergenceError(f"{str(error).rstrip('.')}. {saved}")

    def _after_failure(self, error: Exception) -> None:
        """Keep what can be kept after an error in a hook, a dataset or the disk."""
        if self._trainer.step == 0 and self._session.config.resume is None:
            if self._ranks.is_main:
                run_folder.release(self._trainer.output_dir)
        elif self._ranks.size == 1:  # Other ranks may not have failed, and would never answer.
            self._flush()
            summary.write(self._session, "failed")
            if self._between_steps and not isinstance(error, RunFolderError):
                self._save()

    def _how_to_resume(self, *changes: str) -> str:
        arguments = [f"resume={self._trainer.output_dir}", *changes]
        if self._trainer.config.trainer_class is None:
            listed = ", ".join(map(repr, arguments))
            return f"To go on, give your Trainer safetrain.load_config({listed})"
        return f"To go on: {self._ranks.launcher} -m safetrain {shlex.join(arguments)}"


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
