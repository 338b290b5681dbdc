"""``Trainer.fit``: claim a run folder or resume one, build the session, and run the loop."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from safetrain.errors import ConfigError
from safetrain.runtime import random_streams
from safetrain.training import monitor, pictures, preflight, results, run_folder
from safetrain.training.checkpoints import state
from safetrain.training.checkpoints.store import CheckpointStore
from safetrain.training.config.origin import origin_of, shareable
from safetrain.training.config.untrusted import no_code_from
from safetrain.training.loop import Loop
from safetrain.training.training_session import TrainingSession

logger = logging.getLogger("safetrain")


def fit(session: TrainingSession) -> dict[str, Any]:
    """Train, and return the summary."""
    trainer, config = session.trainer, session.config
    if config.checkpoint is not None:
        remedy = "add task=eval or another task, or use resume=RUN_DIR to train on"
        raise ConfigError(f"checkpoint= is not for training; {remedy}")
    with contextlib.ExitStack() as exits:
        exits.enter_context(no_code_from(origin_of(config).untrusted, type(trainer)))
        exits.callback(session.close)
        trainer.step = 0
        if config.resume is None:
            _start(session, exits)
        else:
            _resume(session, config.resume, exits)
        session.store = CheckpointStore(trainer.output_dir, session.ranks)
        session.ranks.on_main(lambda: _prepare_folder(session))
        for record in session.held_log:
            logger.handle(record)
        if session.eval_sets or "evaluate" in session.own_hooks:
            monitor.announce(config.trainer)
        exits.callback(session.journal.close)
        _open_journal(session)
        return Loop(session).run()


def _start(session: TrainingSession, exits: contextlib.ExitStack) -> None:
    """A new run makes its folder last, so that a wrong setting leaves nothing behind."""
    requested = session.config.output_dir

    def claim_folder() -> Path:
        folder = run_folder.create(requested, session.name)
        exits.enter_context(run_folder.locked(folder))
        run_folder.require_unused(folder)  # Another run may have begun there meanwhile.
        return folder

    if requested is not None:
        session.ranks.on_main(lambda: run_folder.require_unused(requested))
    _build(session, session.config.weights)
    session.trainer.output_dir = session.ranks.on_main(claim_folder)


def _resume(session: TrainingSession, path: Path, exits: contextlib.ExitStack) -> None:
    trainer, ranks = session.trainer, session.ranks
    folder = trainer.output_dir = run_folder.locate(path, "resume")
    if folder != path:
        raise ConfigError(f"resume= takes the run folder {folder}, not one of its checkpoints")
    if session.config.output_dir not in (None, folder):
        raise ConfigError(f"output_dir differs from resume={folder}; to branch a run, copy it")
    store = CheckpointStore(folder, ranks)
    ranks.on_main(lambda: results.require_resumable(folder, store.steps()))
    ranks.on_main(lambda: exits.enter_context(run_folder.locked(folder)))
    checkpoint = ranks.on_main(store.newest_intact)
    if checkpoint is None:  # It was killed before its first checkpoint.
        _build(session, session.config.weights)
    else:
        saved = state.read_run(checkpoint, trainer)
        monitor.keep_saved_direction(session.config.trainer, saved["progress"])
        _build(session, initial_weights=None, saved=saved)
        state.restore(session, checkpoint, saved)
    has_steps = trainer.total_steps is None or trainer.step < trainer.total_steps
    trains_on = has_steps and session.progress.stopped_by(session.config.trainer) is None
    ranks.on_main(lambda: results.keep_replaced(folder, trainer.step, trains_on=trains_on))


def _build(
    session: TrainingSession, initial_weights: Path | None, saved: dict[str, Any] | None = None
) -> None:
    trainer, ranks = session.trainer, session.ranks
    monitor.require_direction(session.config.trainer)
    session.build(initial_weights, saved)
    preflight.require_evaluable(session)
    session.loggers = trainer.build_loggers()
    # Until here all ranks drew the same numbers, and so made the same split of the data.
    if not ranks.is_main:
        random_streams.reseed(session.config.seed, "rank", ranks.rank, device=trainer.device)


def _prepare_folder(session: TrainingSession) -> None:
    trainer, config, folder = session.trainer, session.config, session.trainer.output_dir
    pictures.begin_list(folder, is_new=config.resume is None)
    run_folder.write_config(folder, shareable(config))
    (folder / run_folder.SUMMARY).unlink(missing_ok=True)  # It would say that the run is over.
    session.store.set_aside_after(trainer.step)
    verb = f"resuming after step {trainer.step}" if config.resume else "training"
    logger.info(f"{verb} in {config.precision.dtype} on {trainer.device}: {folder}")


def _open_journal(session: TrainingSession) -> None:
    folder, step = session.trainer.output_dir, session.trainer.step
    try:
        session.journal.open(folder, step, session.precision, session.loggers)
    except Exception:  # A logger did not start.
        if session.config.resume is None and session.ranks.is_main:
            run_folder.release(folder)
        raise
