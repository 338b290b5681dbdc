"""The options and the tables that the step benchmarks share."""

import argparse
import platform
from collections.abc import Iterable

import torch
from meters import CLOCKS
from workloads import WORKLOADS

DOORS = {"safetrain": "MixedPrecision", "wrap": "wrap"}  # Contenders, and their names in a table.


def parser(description: str | None, rounds: int, **lists: Iterable[str]) -> argparse.ArgumentParser:
    """Each of ``lists`` becomes an option that picks some of its entries, and all by default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, choices in {"models": WORKLOADS, "modes": ("eager", "compiled"), **lists}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=list(choices), default=list(choices))
    parser.add_argument("--size", choices=["full", "tiny"], default="full")
    parser.add_argument(
        "--rounds", type=_count, default=rounds, help="timed steps of each contender"
    )
    parser.add_argument("--seconds", type=_count, default=60, help="the most for one's timed steps")
    parser.add_argument("--clock", choices=list(CLOCKS), default="wall")
    return parser


def hardware(device: str) -> str:
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.get_num_threads()} thread(s)"
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else cpu
    return f"{name}; torch {torch.__version__}, Python {platform.python_version()}"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*names: str) -> None:
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)
