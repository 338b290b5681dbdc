"""Figures that stand in for a GPU's, measured on the CPU against torch.amp in fp16.

host: step time with native kernels, on models so small that only overhead counts.
bytes: memory traffic of a step with native kernels, against CUDA autocast's rules.
depth: the same host time at ten times the depth, for each unit of depth.
"""

import argparse

import console
import meters
import torch
import traffic
import workloads
from contenders import CONTENDERS, Plain

from safetrain import emulation

DEEPER = 10


def host(model: str, options: argparse.Namespace) -> None:
    for mode in options.modes:
        torch.compiler.reset()
        pair = {name: _tiny(name, model, mode) for name in ("amp-fp16", "safetrain")}
        amp, ours = _times(pair, options).values()
        console.print_row(model, f"host time, {mode}", meters.compared(ours, amp), "torch.amp")


def bytes_(model: str, options: argparse.Namespace) -> None:
    amp = traffic.bytes_moved(traffic.CudaAmp(workloads.build(model, options.size))).total()
    contender = CONTENDERS["safetrain"](workloads.build(model, options.size), False)
    ours = traffic.bytes_moved(contender).total()
    figure = f"{ours / amp:.3f} ({ours / 2**20:,.0f} MiB)"
    console.print_row(model, "bytes moved", figure, "torch.amp")


def depth(model: str, options: argparse.Namespace) -> None:
    pair = {str(factor): _tiny("safetrain", model, "eager", factor) for factor in (1, DEEPER)}
    shallow, deep = _times(pair, options).values()
    figure = meters.compared(deep, [DEEPER * time for time in shallow])
    console.print_row(model, f"host time at {DEEPER} times the depth", figure, "linear growth")


FIGURES = {"host": host, "bytes": bytes_, "depth": depth}


def _tiny(name: str, model: str, mode: str, depth: int = 1) -> Plain:
    return CONTENDERS[name](workloads.build(model, "tiny", depth), mode == "compiled")


def _times(contenders: dict[str, Plain], options: argparse.Namespace) -> dict[str, list[float]]:
    with emulation.forced(native=True):
        for contender in contenders.values():
            contender.step()
        return meters.step_times(contenders, options.rounds, options.seconds, options.clock)


def main(argv: list[str] | None = None) -> None:
    parser = console.parser(__doc__, rounds=200, figures=FIGURES)
    options = parser.parse_args(argv)
    print(console.hardware("cpu"))
    console.print_header("model", "figure", "safetrain", "against")
    for figure in options.figures:
        for model in options.models:
            FIGURES[figure](model, options)


if __name__ == "__main__":
    main()
