"""Runs the failure cases on a CUDA device, and times a step against torch.amp and fp32.

Cases and compilations share the machine, and all of them are paused while a step is timed. Each
result goes into results.json and results.md as it comes, and the workers' output into log.txt.
The exit status is 0 if everything that was asked for ran and held.
"""

import argparse
import collections
import importlib
import os
import platform
import re
import signal
import sys
import time
from pathlib import Path

from gpu_check.results import Results
from gpu_check.supervisor import Job, Lane, Supervisor

CASE, TIMING = "gpu_check.cases:run", "gpu_check.timing:run"
SUITES = ("device", "models", "wrap", "replay", "accuracy")
MODES = ("eager", "compiled")
MODELS = ("gpt", "resnet", "small")
CONTENDERS = ("MixedPrecision", "wrap", "amp-bf16", "fp32")


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", None, __doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/gpu-check"), help="default: %(default)s")
    add("--seconds", type=_count, default=450, help="the time budget; default: %(default)s")
    lists = {"parts": (*SUITES, *MODES), "models": MODELS, "contenders": CONTENDERS}
    for name, choices in lists.items():
        add(f"--{name}", nargs="+", choices=choices, default=choices, help="default: all")
    add("--cases", default="", metavar="REGEX", help="picks cases by suite/name/door")
    workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    add("--workers", type=_count, default=workers, help="processes for the cases")
    add("--size", choices=["full", "tiny"], default="full", help="full needs 64 GB on the device")
    add("--simulated", action="store_true", help="use the tests' simulated device; needs g++")
    options = parser.parse_args()
    if (options.out / "results.json").exists():
        parser.error(f"{options.out} holds an earlier run's results; name another with --out")
    return parser, options


def case_lane(options: argparse.Namespace) -> Lane:
    from tests.cases.suites import ALL_CASES

    names = [name for name in ALL_CASES if name.split("/")[0] in options.parts]
    jobs = [Job(name, CASE, (name,)) for name in names if re.search(options.cases, name)]
    return Lane(collections.deque(jobs), options.workers)


def timing_lanes(options: argparse.Namespace) -> list[Lane]:
    """The eager models take turns, which spares memory. The others compile side by side."""
    lanes = []
    for mode in (mode for mode in MODES if mode in options.parts):
        settings = mode, options.size, options.contenders
        jobs = [Job(f"{mode}/{each}", TIMING, (each, *settings)) for each in options.models]
        lanes.append(Lane(collections.deque(jobs), len(jobs) if mode == "compiled" else 1))
    return lanes


def main() -> int:
    started = time.monotonic()
    parser, options = parse()
    preloaded = ["tests.simulated_cuda"] if options.simulated else []
    for name in preloaded:
        importlib.import_module(name)
    import torch

    if not torch.cuda.is_available():
        parser.error("there is no CUDA device; --simulated --size tiny tries this script without")
    try:
        lanes = [case_lane(options), *timing_lanes(options)]
    except re.error as error:
        parser.error(f"--cases is not a regular expression: {error}")
    if not lanes[0].jobs and set(options.parts) & set(SUITES):
        parser.error(f"no case of those parts matches {options.cases!r}")
    hardware = (
        f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPU cores; "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results(options.out, hardware, [job.name for lane in lanes for job in lane.jobs])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended too.
    with (options.out / "log.txt").open("ab") as log:
        Supervisor(lanes, results, log, preloaded).run(started + options.seconds)
    print(f"\n{results.markdown()}\nTook {time.monotonic() - started:.0f} s; see {options.out}")
    return int(not results.all_held())


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
