"""Runs jobs in worker processes until a deadline, and pauses the rest for one that is timing.

A worker is sent a job, and answers with ``(kind, value)`` pairs: see ``worker.py``.
"""

import collections
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import IO, Any, NamedTuple

from gpu_check.results import Results


class Job(NamedTuple):
    name: str
    function: str  # As "module:function". It takes a worker's Link, and then the arguments.
    arguments: tuple[Any, ...]
    fresh: bool = True  # Whether it needs a process of its own.


@dataclass
class Lane:
    """Jobs, how many of them may run at once, and the seconds after which one counts as stuck."""

    jobs: collections.deque[Job]
    width: int
    limit: float


class Worker:
    """A process group, so that a compiler's processes pause and end with it."""

    def __init__(self, lane: Lane, log: IO[bytes], preloaded: Sequence[str]) -> None:
        self.lane = lane
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "gpu_check.worker", str(theirs.fileno()), *preloaded],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                process_group=0,
            )
        self.take_job()

    def take_job(self) -> None:
        self.job = self.lane.jobs.popleft()
        self.stuck_at = time.monotonic() + self.lane.limit
        self.send(self.job[:3])

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # Its death shows at the next read.
            self.connection.send(message)

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


class Supervisor:
    """A stage is some lanes, and begins when the stage before it has ended."""

    def __init__(
        self,
        stages: Sequence[Sequence[Lane]],
        results: Results,
        log: IO[bytes],
        preloaded: Sequence[str] = (),
    ) -> None:
        self.stages, self.results, self.log, self.preloaded = stages, results, log, preloaded
        self.workers: list[Worker] = []
        self.alone: Worker | None = None
        self.alone_since = 0.0

    def run(self, deadline: float) -> None:
        try:
            for lanes in self.stages:
                while time.monotonic() < deadline and self._fill(lanes):
                    self._listen(deadline)
        except KeyboardInterrupt:
            pass
        finally:
            for worker in self.workers:
                worker.signal(signal.SIGKILL)
            for worker in list(self.workers):
                self.results.finish(worker.job.name, {"outcome": "cut short"})
                self._end(worker)

    def _fill(self, lanes: Sequence[Lane]) -> bool:
        """Whether any work is left."""
        for lane in () if self.alone else lanes:
            while lane.jobs and sum(each.lane is lane for each in self.workers) < lane.width:
                self.workers.append(Worker(lane, self.log, self.preloaded))
        return bool(self.workers)

    def _listen(self, deadline: float) -> None:
        heard = [self.alone] if self.alone else self.workers
        oldest = min(heard, key=lambda each: each.stuck_at)
        until = min(deadline, oldest.stuck_at)
        ready = wait([each.connection for each in heard], until - time.monotonic())
        if worker := next((each for each in heard if each.connection in ready), None):
            self._answer(worker)
        elif until < deadline:
            self._fail(oldest, f"it took over {oldest.lane.limit:g} s")

    def _answer(self, worker: Worker) -> None:
        try:
            kind, value = worker.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(5)
            self._fail(worker, f"its process ended with status {worker.process.returncode}")
            return
        if kind == "row":
            self.results.add_row(*value)
        elif kind == "alone":
            self._leave_alone(worker)
            worker.send("go")
        elif kind == "shared":
            self._leave_alone(None)
        else:
            self.results.finish(worker.job.name, value)
            if kind == "finished" and worker.lane.jobs and not worker.job.fresh:
                worker.take_job()
            else:
                self._end(worker)

    def _leave_alone(self, worker: Worker | None) -> None:
        """With None, the others go on, and the pause does not count against their limits."""
        for other in self.workers:
            if other not in (worker, self.alone):
                other.signal(signal.SIGSTOP if worker else signal.SIGCONT)
                other.stuck_at += 0 if worker else time.monotonic() - self.alone_since
        self.alone, self.alone_since = worker, time.monotonic()

    def _fail(self, worker: Worker, why: str) -> None:
        self.results.finish(worker.job.name, {"outcome": "failed", "error": why})
        self._end(worker)

    def _end(self, worker: Worker) -> None:
        worker.signal(signal.SIGKILL)
        worker.process.wait()
        worker.connection.close()
        self.workers.remove(worker)
        if worker is self.alone:
            self._leave_alone(None)
