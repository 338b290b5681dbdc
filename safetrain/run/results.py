"""Carries what a job's processes have found to the one that started them, and writes the report."""

from __future__ import annotations

import json
import os
import shlex
from pathlib import Path
from typing import Any

from safetrain import atomic
from safetrain.errors import SafetrainError
from safetrain.run import closing, table
from safetrain.run.job import Job

FORMAT_VERSION = 1  # Keys are only ever added.
Run = dict[str, Any]


def leave(job: Job, found: Run) -> None:
    if _folder(job).is_dir():  # A rank may outlive the one that has started it.
        with atomic.replacing(_folder(job) / f"process-{os.getpid()}.json") as partial:
            partial.write_text(json.dumps(found))


def mark_finished(job: Job) -> None:
    (_folder(job) / "finished").touch()


def is_finished(job: Job) -> bool:
    return (_folder(job) / "finished").exists()


def gather(job: Job) -> Run | None:
    """What the process that trained has found; of several, the first rank."""
    found = [json.loads(each.read_text()) for each in _folder(job).glob("process-*.json")]
    if not found:
        return None
    run = max(found, key=lambda each: (bool(each["updates"]), -each["rank"], each["updates"]))
    error = None if is_finished(job) else next(filter(None, (x["error"] for x in found)), None)
    return {"name": job.contender, **run, "error": error, "loss": table.final_loss(run["losses"])}


def write(path: Path, job: Job, runs: list[Run], verdict: str | None) -> None:
    command = ["-m"] * job.is_module + job.command
    if path.suffix.lower() == ".json":
        head = {"format_version": FORMAT_VERSION, "command": command, "options": job.fields}
        # An audit's error may be infinite, for which JSON has no number.
        body = json.loads(json.dumps({"verdict": verdict, "runs": runs}), parse_constant=_null)
        text = json.dumps({**head, **body}, indent=2) + "\n"
    else:
        from safetrain.report import script_page  # matplotlib takes a second to import.

        models = [(x, closing.account(x)) for run in runs for x in run["models"]]
        text = script_page.document(shlex.join(command), runs, table.cells(runs), models, verdict)
    try:
        with atomic.replacing(path) as partial:
            partial.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise SafetrainError(f"cannot write {path}: {error.strerror or error}") from None
    closing.say([f"the report is in {path}"])


def _null(constant: str) -> None:
    return None


def _folder(job: Job) -> Path:
    assert job.folder is not None
    return Path(job.folder)
