"""Figures that stand in for a GPU's, measured on the CPU against torch.amp in fp16.

host: step time with native kernels, on models so small that only overhead counts.
bytes: memory traffic of a step with native kernels, against CUDA autocast's rules.
depth: the same host time at ten times the depth, for each unit of depth.
modules: step time of a model of 3,000 small modules, against fp32.
counts: launches, waits and peak bytes on a simulated CUDA device, which needs g++.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import console
import meters
import torch
import traffic
import workloads
from console import DOORS
from contenders import CONTENDERS, Plain

from safetrain import emulation

DEEPER = 10
SETTLED = 8  # Steps, after which the modules are trusted.


def host(options: argparse.Namespace) -> None:
    for model in options.models:
        for mode in options.modes:
            torch.compiler.reset()
            rivals = {name: _tiny(name, model, mode) for name in ("amp-fp16", *DOORS)}
            amp, *ours = _times(rivals, options)
            cells = (meters.compared(each, amp) for each in ours)
            console.print_row(model, f"host time, {mode}", *cells, "torch.amp")


def bytes_(options: argparse.Namespace) -> None:
    for model in options.models:
        amp = traffic.bytes_moved(traffic.CudaAmp(workloads.build(model, options.size))).total()
        doors = (CONTENDERS[name](workloads.build(model, options.size), False) for name in DOORS)
        ours = (traffic.bytes_moved(each).total() for each in doors)
        cells = (f"{each / amp:.3f} ({each / 2**20:,.0f} MiB)" for each in ours)
        console.print_row(model, "bytes moved", *cells, "torch.amp")


def depth(options: argparse.Namespace) -> None:
    def cell(name: str, model: str) -> str:
        pair = {str(factor): _tiny(name, model, "eager", factor) for factor in (1, DEEPER)}
        shallow, deep = _times(pair, options)
        return meters.compared(deep, [DEEPER * time for time in shallow])

    for model in options.models:
        figure = f"host time at {DEEPER} times the depth"
        console.print_row(model, figure, *(cell(name, model) for name in DOORS), "linear growth")


def modules(options: argparse.Namespace) -> None:
    count = 3000 if options.size == "full" else 30
    rivals = {n: CONTENDERS[n](workloads.small_modules(count), False) for n in ("fp32", *DOORS)}
    fp32, *ours = _times(rivals, options)
    cells = (meters.compared(each, fp32) for each in ours)
    console.print_row(f"{count:,} modules", "host time, eager", *cells, "fp32")


def counts(options: argparse.Namespace) -> None:
    command = [sys.executable, str(Path(__file__).with_name("counts.py")), *options.models]
    print(subprocess.check_output(command, text=True), end="", flush=True)


FIGURES = {"host": host, "bytes": bytes_, "depth": depth, "modules": modules, "counts": counts}


def _tiny(name: str, model: str, mode: str, depth: int = 1) -> Plain:
    return CONTENDERS[name](workloads.build(model, "tiny", depth), mode == "compiled")


def _times(contenders: dict[str, Plain], options: argparse.Namespace) -> list[list[float]]:
    with emulation.forced(native=True):
        for contender in contenders.values():
            for _ in range(min(SETTLED, options.rounds)):
                contender.step()
        times = meters.step_times(contenders, options.rounds, options.seconds, options.clock)
    return list(times.values())


def main(argv: list[str] | None = None) -> None:
    parser = console.parser(__doc__, rounds=200, figures=FIGURES)
    options = parser.parse_args(argv)
    print(console.hardware("cpu"))
    console.print_header("model", "figure", *DOORS.values(), "against")
    for figure in options.figures:
        FIGURES[figure](options)


if __name__ == "__main__":
    main()
