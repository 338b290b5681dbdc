"""The entry point of a process that is handed its job: a run of a comparison, or another rank."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time

from safetrain.run import process
from safetrain.run.job import Job


def _end_with(parent: int) -> None:
    """A compared run has a session of its own, so it would outlive a comparison that is killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    job = Job(**json.loads(sys.argv[1]))
    if job.updates is not None:
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    process.run(job)
