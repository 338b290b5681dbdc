"""``--compare``: runs a script once for each contender, each time in a process of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from safetrain.precision.policy import dtype_name
from safetrain.run import closing, file_changes, python_writes, results, system_calls, table
from safetrain.run.job import AMP, CONTROL, FP32, SAFETRAIN, SETTLED, Job
from safetrain.run.results import Run

_FOLDERS = {
    FP32: "fp32",
    CONTROL: "fp32-nudged",
    AMP: "torch-amp",
    SETTLED: "torch-amp-settled",
    SAFETRAIN: "safetrain",
}
_SHOWN_LINES = 15
_signals: list[int] = []  # They are only noted, so that none interrupts putting the files back.


def compare(job: Job, report: Path | None) -> int:
    """Print the table. The exit status is 1 if there was nothing to compare with."""
    root = Path(tempfile.mkdtemp(prefix="safetrain-compare-"))
    job = dataclasses.replace(job, notes_own_writes=not system_calls.is_available())
    _announce(job, root)
    torch.cuda.is_available()  # A watched run cannot start the setuid loader of the driver.
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: _signals.append(number))
    runs = [reference := _run(job, FP32, root)]
    if reference["error"] or reference["loss"] is None:
        print(*_output(root / _FOLDERS[FP32])[-_SHOWN_LINES:], sep="\n", file=sys.stderr)
    else:
        blocks = reference["autocast_dtype"]
        stored = "bf16" if job.fields.get("weights") == "compact" else reference["cast_to"]
        dtype = dtype_name(blocks or job.fields.get("dtype") or stored or "fp16")
        job = dataclasses.replace(job, amp_dtype=dtype, has_blocks=blocks is not None)
        runs += [_run(job, name, root, reference) for name in (CONTROL, AMP)]
        if table.may_be_warm_up(*runs):
            settled = dataclasses.replace(job, amp_backoffs=runs[-1]["skipped_steps"])
            runs.append(_run(settled, SETTLED, root, reference))
        runs.append(_run(job, SAFETRAIN, root, reference))
    verdict = table.verdict(runs)
    print(f"\n{table.text(runs)}\n\n{verdict}\n", flush=True)
    closing.say([*closing.lines(runs[-1]["models"]), *runs[-1].get("remarks", [])])
    if report is not None:
        results.write(report, job, runs, verdict)
    return int(len(runs) == 1)


def _announce(job: Job, root: Path) -> None:
    texts = [
        f"{shlex.join(job.command)} will run 4 or 5 times from one seed, and be stopped after "
        f"{job.updates:,} updates each time",
        f"after each run, the files that it has changed are put back, and what it has written or "
        f"printed is moved to {root}",
    ]
    if job.notes_own_writes:
        texts.append(f"on this system, that covers only {python_writes.COVERED}")
    closing.say(texts)


def _run(job: Job, name: str, root: Path, reference: Run | None = None) -> Run:
    closing.say([f"running {name}"])
    (folder := root / _FOLDERS[name]).mkdir()
    job = dataclasses.replace(job, contender=name, folder=str(folder))
    try:
        status = _wait_for(job, folder)
    finally:
        file_changes.undo(folder)
    if _signals:
        sys.exit(128 + _signals[0])
    run = results.gather(job)
    if run is None:  # The process has died without Python's help.
        run = {"name": name, "updates": 0, "losses": [], "loss": None, "models": []}
        run["error"] = f"exit status {status} after {(_output(folder) or ['no output'])[-1]!r}"
    return {**run, "distance": reference and table.distance(run, reference)}


def _wait_for(job: Job, folder: Path) -> int:
    start = functools.partial(_start, job, folder)
    with (
        contextlib.nullcontext(start())
        if job.notes_own_writes
        else system_calls.watching(start, file_changes.Journal(folder).before)
    ) as child:
        try:
            while child.poll() is None and not (_signals or results.is_finished(job)):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(0.1)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):  # With all its workers.
                os.killpg(child.pid, signal.SIGKILL) if hasattr(os, "killpg") else child.kill()
            child.wait()
    return child.returncode


def _start(job: Job, folder: Path) -> subprocess.Popen[bytes]:
    with (folder / "output.txt").open("wb") as output:
        return subprocess.Popen(
            [sys.executable, *job.arguments()],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={"PYTHONHASHSEED": "0", **os.environ, "WANDB_MODE": "disabled"},
            start_new_session=True,
        )


def _output(folder: Path) -> list[str]:
    return (folder / "output.txt").read_text(errors="replace").splitlines()
