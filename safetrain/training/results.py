"""Guarding what a run has produced against a resume, which writes the same files again."""

import itertools
import logging
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path

from safetrain import atomic
from safetrain.errors import RunFolderError
from safetrain.report.records import own_pictures, read_run
from safetrain.training import run_folder
from safetrain.training.run_folder import CONFIG, METRICS, PICTURES, REPORT, SUMMARY, WEIGHTS

logger = logging.getLogger("safetrain")

_SUPERSEDED = "superseded"


def require_resumable(folder: Path, checkpoints: Sequence[int]) -> None:
    """Refuse to train a finished run again from its first step."""
    if checkpoints or not _has_finished(folder):
        return
    weights = folder / WEIGHTS if (folder / WEIGHTS).exists() else "FILE"
    settings = shlex.join([f"recipe={folder / CONFIG}", f"weights={weights}"])
    raise RunFolderError(
        f"{folder} holds a finished run but no checkpoint, so a resume would start again and "
        f"overwrite it; to train on from its weights in a new folder, use {settings}"
    )


def keep_replaced(folder: Path, step: int, *, trains_on: bool) -> None:
    """Copy aside the results that going on from ``step`` replaces: a later step's, or final ones.

    The few steps that a killed run took after its newest checkpoint are no result.
    """
    if step and not _has_finished(folder):
        return
    summary = run_folder.read_summary(folder)
    reached = max(read_run(folder).last_step, summary.get("steps", 0))
    if reached <= step and not (trains_on and summary.get("status") == "finished"):
        return
    names = (f"step-{reached:08d}" + f"-{n}" * (n > 1) for n in itertools.count(1))
    target = next(path for name in names if not (path := folder / _SUPERSEDED / name).exists())
    with run_folder.writing(target):
        target.mkdir(parents=True)
        for name in (CONFIG, METRICS, SUMMARY, REPORT, WEIGHTS):
            if (folder / name).exists():
                atomic.sync(Path(shutil.copy2(folder / name, target)))
        for picture in own_pictures(folder):
            (target / PICTURES).mkdir(exist_ok=True)
            shutil.copy2(picture, target / PICTURES)
        atomic.sync(target)
    if reached > step:
        logger.warning(
            f"the run had reached step {reached}, and can only go on from step {step}; "
            f"its results so far are kept in {target}"
        )
    else:
        logger.info(f"the run had finished at step {step}; those results are kept in {target}")


def _has_finished(folder: Path) -> bool:
    status = run_folder.read_summary(folder).get("status")
    return status == "finished" or (folder / WEIGHTS).exists()
