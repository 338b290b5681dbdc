"""``summary.json`` and ``report.html``, which a run writes however it ends."""

import logging
from typing import Any

from safetrain.report import write_report
from safetrain.training import run_folder
from safetrain.training.training_session import TrainingSession

logger = logging.getLogger("safetrain")


def write(session: TrainingSession, status: str) -> dict[str, Any]:
    """Write both on the main rank, and return the summary on every rank."""
    return session.ranks.on_main(lambda: _write(session, status))


def _write(session: TrainingSession, status: str) -> dict[str, Any]:
    trainer, folder = session.trainer, session.trainer.output_dir
    summary = run_folder.strict_json(
        {
            "format_version": run_folder.FORMAT_VERSION,
            "status": status,
            "steps": trainer.step,
            "stopped_by": _stopped_by(session) if status == "finished" else None,
            "metrics": session.progress.metrics,
            "precision": trainer.precision.summary(),
            "events": session.journal.event_counts,
            "best": _best(session),
        }
    )
    run_folder.write_json(folder / run_folder.SUMMARY, summary)
    report = write_report(folder)
    if cause := summary["stopped_by"]:
        key = "trainer.max_steps" if cause == "stop()" else cause
        logger.info(f"stopped early by {cause}; to go on, resume with a higher {key}")
    if error := summary["precision"]["uncured_error"]:
        logger.warning(
            f"the last audit left a relative error of {100 * error:,.1f}% against fp32; "
            "compare this run with one in precision=fp32 before you rely on it"
        )
    if status == "finished":
        logger.info(f"finished {trainer.step} steps; see {report}")
    return summary


def _stopped_by(session: TrainingSession) -> str | None:
    is_early = session.trainer.step != session.trainer.total_steps
    return session.progress.stopped_by(session.config.trainer) if is_early else None


def _best(session: TrainingSession) -> dict[str, Any] | None:
    progress = session.progress
    if progress.best_step is None:
        return None
    path = session.store.path(progress.best_step).relative_to(session.trainer.output_dir)
    return {
        "step": progress.best_step,
        "metric": progress.monitor,
        "value": progress.best_value,
        "checkpoint": path.as_posix(),
    }
