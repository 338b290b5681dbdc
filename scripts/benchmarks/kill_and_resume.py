"""Kill a run with SIGKILL at random moments, resume it, and compare it with an uninterrupted run.

    python scripts/benchmarks/kill_and_resume.py [--kills 50] [KEY=VALUE ...]

Settings replace the default ones, which are a small EDSR with loader workers. Every second kill
waits for a checkpoint to be under way. Exits with an error if any resumed run differs.
"""

import argparse
import logging
import multiprocessing
import random
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from safetensors.torch import load_file

from safetrain.__main__ import main as safetrain_main

DEFAULT_SETTINGS = [
    "recipe=edsr",
    "model.width=8",
    "model.blocks=2",
    "data.patch=8",
    "trainer.max_steps=40",
    "trainer.workers=1",
    "trainer.checkpoint_every=4",
    "trainer.keep_checkpoints=2",
]


def start(arguments: list[str]) -> BaseProcess:
    """The command line in a process of its own. Forking saves importing torch each time."""
    command = [*arguments, "trainer.progress=false"]
    context = multiprocessing.get_context("fork")
    process = context.Process(target=lambda: sys.exit(safetrain_main(command)))
    process.start()
    return process


def wait_until(condition: Callable[[], bool], process: BaseProcess) -> None:
    while process.is_alive() and not condition():
        time.sleep(0.001)


def start_run(settings: list[str], folder: Path) -> BaseProcess:
    """A new run, as soon as there is something to resume."""
    shutil.rmtree(folder, ignore_errors=True)
    process = start([*settings, f"output_dir={folder}"])
    wait_until((folder / "config.yaml").exists, process)
    return process


def finish(process: BaseProcess) -> None:
    process.join()
    if process.exitcode != 0:
        sys.exit(f"a run failed with the exit status {process.exitcode}")


def kill_run(settings: list[str], folder: Path, delay: float, *, while_saving: bool) -> bool:
    """Whether the kill came before the run's end."""
    process = start_run(settings, folder)
    process.join(delay)
    if while_saving:
        wait_until(lambda: is_saving(folder), process)
        time.sleep(random.uniform(0, 0.01))
    process.kill()
    process.join()
    return process.exitcode == -signal.SIGKILL


def is_saving(folder: Path) -> bool:
    return (folder / "checkpoints" / ".partial").exists()


def differences(folder: Path, reference: Path) -> list[str]:
    ours, theirs = (load_file(each / "model.safetensors") for each in (folder, reference))
    found = [name for name in theirs if not torch.equal(ours[name], theirs[name])]
    records = ("metrics.jsonl", "summary.json")
    return found + [n for n in records if (folder / n).read_bytes() != (reference / n).read_bytes()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=DEFAULT_SETTINGS)
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    logging.basicConfig(handlers=[logging.NullHandler()])  # The runs' own logs would be noise.
    torch.optim.SGD([torch.zeros(1)])  # Its slow imports then happen once, and not in each fork.
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        reference, folder = Path(scratch, "reference"), Path(scratch, "killed")
        process = start_run(options.settings, reference)
        began = time.monotonic()
        finish(process)
        duration, during_saves = time.monotonic() - began, 0
        for number in range(1, options.kills + 1):
            delay = random.uniform(0, duration)
            while not kill_run(options.settings, folder, delay, while_saving=number % 2 == 0):
                delay /= 2
            during_saves += (saving := is_saving(folder))
            finish(start([f"resume={folder}"]))
            if found := differences(folder, reference):
                sys.exit(f"kill {number}: the resumed run differs in {', '.join(found)}")
            print(
                f"kill {number} after {delay:.2f} s{', during a save' * saving}: same", flush=True
            )
    print(f"{options.kills} kills, {during_saves} during a save: all resumed to the same bits")


if __name__ == "__main__":
    main()
