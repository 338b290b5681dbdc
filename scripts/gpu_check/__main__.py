"""Checks and times safetrain on a CUDA device, against torch.amp and fp32.

First come the recipes, then the tests of CUDA graphs, then the probes, the failure cases and single
steps, and last the compiled steps. Each result goes into results.json and results.md as it comes,
and the workers' output into log.txt. What needs a missing library is skipped. The exit status is 1
if anything failed, 3 if nothing did but the time ran out, and otherwise 0.
"""

import argparse
import importlib
import os
import platform
import re
import signal
import sys
import time
from pathlib import Path

from gpu_check import plan
from gpu_check.results import Results
from gpu_check.supervisor import Supervisor


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        "scripts/gpu-check", None, __doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/gpu-check"), help="default: %(default)s")
    add("--seconds", type=_count, default=540, help="the time budget; default: %(default)s")
    for name, choices in {"parts": plan.PARTS, "contenders": plan.CONTENDERS}.items():
        add(f"--{name}", nargs="+", choices=choices, default=choices, help="default: all")
    compiled = ", ".join(plan.COMPILED)
    add("--models", nargs="+", choices=plan.MODELS, help=f"default: all, and {compiled} compiled")
    add("--cases", default="", metavar="REGEX", help="picks jobs by name, such as recipes/dreamer")
    add("--steps", type=_count, help="the length of each recipe's runs")
    workers = min(8, max(1, (os.cpu_count() or 1) // 2))
    add("--workers", type=_count, default=workers, help="processes for the tests and cases")
    add("--size", choices=["full", "tiny"], default="full", help="full is for 80 GB on the device")
    add("--simulated", action="store_true", help="use the tests' simulated device; needs g++")
    options = parser.parse_args()
    if options.steps == 1:
        parser.error("--steps must be at least 2: a step is timed from one update to the next")
    if (options.out / "results.json").exists():
        parser.error(f"{options.out} holds an earlier run's results; name another with --out")
    return parser, options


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
        stages = plan.stages(options)
    except re.error as error:
        parser.error(f"--cases is not a regular expression: {error}")
    names = [job.name for lanes in stages for lane in lanes for job in lane.jobs]
    if not names:
        parser.error(f"no job of those parts matches {options.cases!r}")
    hardware = (
        f"{torch.cuda.get_device_name()}, {os.cpu_count()} CPU cores; "
        f"torch {torch.__version__}, Python {platform.python_version()}"
    )
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results(options.out, hardware, names)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the workers are ended too.
    with (options.out / "log.txt").open("ab") as log:
        Supervisor(stages, results, log, preloaded).run(started + options.seconds)
    print(f"\n{results.markdown()}\nTook {time.monotonic() - started:.0f} s; see {options.out}")
    return results.exit_status()


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


if __name__ == "__main__":
    sys.exit(main())
