"""``--compare``: runs a script once for each contender, each time in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from safetrain.precision.policy import dtype_name
from safetrain.run import closing, file_changes, process, results, table
from safetrain.run.job import AMP, CONTROL, FP32, SAFETRAIN, Job
from safetrain.run.results import Run

_FOLDERS = {FP32: "fp32", CONTROL: "fp32-nudged", AMP: "torch-amp", SAFETRAIN: "safetrain"}
_SHOWN_LINES = 15


def compare(job: Job, report: Path | None) -> int:
    """Print the table. The exit status is 1 if there was nothing to compare with."""
    root = Path(tempfile.mkdtemp(prefix="safetrain-compare-"))
    closing.say(
        [
            f"{shlex.join(job.command)} will run {len(_FOLDERS)} times from one seed, and be "
            f"stopped after {job.updates:,} updates: {'; '.join(_FOLDERS)}",
            f"after each run, the files that it has changed are put back, and what it has written "
            f"or printed is moved to {root}",
            "that does not cover compiled writers such as h5py and OpenCV, or programs that it "
            "starts",
        ]
    )
    for name in ("SIGTERM", "SIGHUP"):  # So that the files are put back.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    runs: list[Run] = []
    for name, folder in _FOLDERS.items():
        closing.say([f"running {name}"])
        runs.append(run := _run(dataclasses.replace(job, contender=name), root / folder))
        run["distance"] = None if name == FP32 else table.distance(run, runs[0])
        if name != FP32:
            continue
        if run["error"] or run["loss"] is None:
            print(*_output(root / folder)[-_SHOWN_LINES:], sep="\n", file=sys.stderr)
            break
        blocks = run["autocast_dtype"]
        dtype = dtype_name(blocks or job.fields.get("dtype") or run["cast_to"] or "fp16")
        job = dataclasses.replace(job, amp_dtype=dtype, has_blocks=blocks is not None)
    verdict = table.verdict(runs)
    print(f"\n{table.text(runs)}\n\n{verdict}\n", flush=True)
    closing.say(closing.lines(runs[-1]["models"]))
    if report is not None:
        results.write(report, job, runs, verdict)
    return int(len(runs) == 1)


def _run(job: Job, folder: Path) -> Run:
    folder.mkdir()
    job = dataclasses.replace(job, folder=str(folder))
    try:
        status = _wait_for(job, folder)
    finally:
        file_changes.undo(folder)
    run = results.gather(job)
    if run is None:  # The process has died without Python's help.
        run = {"name": job.contender, "updates": 0, "losses": [], "loss": None, "models": []}
        run["error"] = f"exit status {status} after {(_output(folder) or ['no output'])[-1]!r}"
    return run


def _wait_for(job: Job, folder: Path) -> int:
    command = [sys.executable, "-m", __spec__.name, json.dumps(dataclasses.asdict(job))]
    settings = {"PYTHONHASHSEED": "0", **os.environ, "WANDB_MODE": "disabled"}
    with (folder / "output.txt").open("wb") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=settings,
            start_new_session=True,
        )
    try:
        while child.poll() is None and not results.is_finished(job):  # It may be a worker that is.
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(0.1)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # With all its workers.
            os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
        child.wait()
    return child.returncode


def _output(folder: Path) -> list[str]:
    return (folder / "output.txt").read_text(errors="replace").splitlines()


def _end_with(parent: int) -> None:
    """A run has a session of its own, so it would outlive a comparison that is killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
    process.run(Job(**json.loads(sys.argv[1])))
