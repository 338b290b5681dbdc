"""One process of a job: the script's own, or a worker or a rank that it starts."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing.spawn
import multiprocessing.util
import os
import random
import sys
from pathlib import Path
from typing import Any

from safetrain.guard.repair.locate import quoted
from safetrain.run import (
    autocast_blocks,
    closing,
    contenders,
    python_writes,
    ranks,
    results,
    script,
)
from safetrain.run.file_changes import Journal
from safetrain.run.job import Job
from safetrain.run.progress import Progress
from safetrain.runtime import random_streams


def run(job: Job) -> None:
    process, error = Process(job), None
    try:
        error = script.execute(job)
    except SystemExit as leaving:
        error = RuntimeError(f"the script exited with {leaving.code!r}") if leaving.code else None
        raise
    finally:
        process.finish(None if error is None else quoted(error))
    if error is not None:
        sys.exit(1)


class Process:
    """Making one changes torch for the rest of the process."""

    def __init__(self, job: Job) -> None:
        self._job, self._contender = job, contenders.create(job)
        self._workers = 0  # That it has started.
        self._progress = None
        if job.folder is not None:
            self._progress = Progress(self._updated, is_timed=job.updates is not None)
        if job.notes_own_writes and job.folder is not None:
            python_writes.record_in(Journal(Path(job.folder)))
        if job.updates is not None:
            _seed(job.seed)
        self._reach_workers()

    def finish(self, error: str | None = None) -> None:
        self._save(error)
        if self._job.updates is None:
            contender = self._contender
            lines = closing.lines(contender.models()) or [closing.no_model(self._workers > 0)]
            closing.say([*lines, *contender.remarks()])

    def _updated(self, count: int) -> None:
        assert self._progress is not None
        self._contender.updated(count, self._progress)
        if count == self._job.updates and not self._progress.rank:
            self._save(None)
            results.mark_finished(self._job)
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            os._exit(0)  # A script may catch any exception, and would then save or evaluate.

    def _save(self, error: str | None) -> None:
        if self._progress is not None:
            found = {**self._progress.summary(), **self._contender.summary(), "error": error}
            found["skipped_steps"] += found.pop("dropped")
            blocks = autocast_blocks.script.dtype
            results.leave(self._job, {**found, "autocast_dtype": blocks and str(blocks)})

    def _reach_workers(self) -> None:
        prepare = multiprocessing.spawn.get_preparation_data

        def prepared(name: str) -> dict[str, Any]:
            return {**prepare(name), "safetrain": _StartsWorker(self._next_job())}

        multiprocessing.spawn.get_preparation_data = prepared
        ranks.reach(self._next_job)
        os.register_at_fork(before=self._next_job)
        multiprocessing.util.register_after_fork(self, Process.become_a_worker)

    def _next_job(self) -> Job:
        self._workers += 1
        return dataclasses.replace(self._job, seed=self._workers)

    def become_a_worker(self) -> None:
        """A worker does not return through ``run``. It reports only if it calls a model."""
        inherited = self._contender.calls()

        def finish() -> None:
            if self._contender.calls() > inherited:
                self.finish()

        multiprocessing.util.Finalize(None, finish, exitpriority=0)


class _StartsWorker:
    """A new interpreter unpickles this before it imports the script."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_worker, (self._job,)


def _start_worker(job: Job) -> None:
    Process(job).become_a_worker()


def _seed(seed: int) -> None:
    random.seed(seed)
    with contextlib.suppress(ImportError):  # Of NumPy, which comes after torch.
        random_streams.seed_plainly(seed)
