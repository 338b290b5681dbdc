"""Compare a training step under safetrain with fp32 and torch.amp, as ratios to eager fp32.

python scripts/benchmarks/speed.py --models edsr --contenders safetrain --modes eager
"""

import argparse

import console
import meters
import torch
import workloads
from contenders import CONTENDERS, Plain

MEASURES = ("time", "saved", "peak", "reads")


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = console.parser(__doc__, rounds=20, contenders=CONTENDERS, measures=MEASURES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no CUDA device; use --device cpu")
    return options


def warmed_up(model: str, options: argparse.Namespace) -> dict[str, Plain]:
    """Each contender with its own copy of the model, after a step. Eager fp32 comes first."""
    torch.compiler.reset()
    entries = [(name, mode) for mode in options.modes for name in options.contenders]
    contenders = {}
    for name, mode in dict.fromkeys([("fp32", "eager"), *entries]):
        workload = workloads.build(model, options.size, device=options.device)
        contender = CONTENDERS[name](workload, mode == "compiled")
        contender.step()
        contenders[name if mode == "eager" else f"{name}, compiled"] = contender
    return contenders


def column(measure: str, contenders: dict[str, Plain], options: argparse.Namespace) -> list[str]:
    if measure == "reads":
        return [str(meters.host_reads(contender)) for contender in contenders.values()]
    if measure == "time":
        times = meters.step_times(contenders, options.rounds, options.seconds, options.clock)
        return [meters.compared(each, times["fp32"]) for each in times.values()]
    meter = meters.saved_activations if measure == "saved" else meters.peak_memory
    sizes = [meter(contender) for contender in contenders.values()]
    return [f"{size / sizes[0]:.2f} ({size / 2**20:,.1f} MiB)" for size in sizes]


def main(argv: list[str] | None = None) -> None:
    options = parse(argv)
    print(console.hardware(options.device))
    console.print_header("model", "contender", *options.measures)
    for model in options.models:
        contenders = warmed_up(model, options)
        columns = [column(measure, contenders, options) for measure in options.measures]
        for cells in zip(contenders, *columns, strict=True):
            console.print_row(model, *cells)


if __name__ == "__main__":
    main()
