"""Counts on the tests' simulated CUDA device, against torch.amp in fp16, with fused Adam.

They are the same on every machine. stand_ins.py runs this, in a process of its own.
"""

import functools
import gc
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests import simulated_cuda

# isort: split
import console
import torch
import workloads
from contenders import CONTENDERS, Plain
from networks import Workload

SETTLED = 5  # Steps, after which the modules are trusted, and no audit is due.
LARGE_BATCHES: dict[str, Callable[[], tuple[torch.Tensor, ...]]] = {
    "edsr": lambda: (torch.rand(8, 3, 24, 24), torch.rand(8, 3, 48, 48)),
    "transformer": lambda: (torch.randint(4, (128, 8)), torch.randint(4, (1024,))),
    "resnet": lambda: (torch.randn(64, 3, 16, 16), torch.randint(10, (64,))),
    "rssm": lambda: (*torch.randn(2, 8, 512, 4), torch.rand(8, 512) < 0.02),
}


def settled(name: str, workload: Workload, **options: int) -> Plain:
    contender = CONTENDERS[name](workload, False, **options)
    for _ in range(SETTLED):
        contender.step()
    return contender


def in_a_step(kind: str, model: str, name: str) -> int:
    contender = settled(name, workloads.build(model, "tiny", device="cuda"))
    with simulated_cuda.counting() as counts:
        contender.step()
    return counts[kind].total()


def waits_in_evaluation(model: str, name: str) -> int:
    contender = settled(name, workloads.build(model, "tiny", device="cuda"))
    contender.model.eval()
    for _ in range(SETTLED):
        with simulated_cuda.counting() as counts, torch.no_grad():
            contender.loss()
    return counts["sync"].total()


def peak_bytes(name: str, *, audited: bool) -> int:
    """In a step of two micro-batches, of a model whose weights outweigh its activations."""
    gc.collect()
    idle = torch.cuda.memory_allocated()
    options = {"audit_every": 1} if audited and name in console.DOORS else {}
    contender = settled(name, workloads.linear_layers().to("cuda"), **options)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    contender.step(micro_batches=2)
    return torch.cuda.max_memory_allocated() - idle


def in_an_audit(kind: str, model: str, name: str) -> int:
    """In an audited step. torch.amp has none, so its step is a usual one."""
    options = {"audit_every": 1} if name in console.DOORS else {}
    contender = settled(name, workloads.build(model, "tiny", device="cuda"), **options)
    with simulated_cuda.counting() as counts:
        contender.step()
    return counts[kind].total()


def peak_in_audits(model: str, name: str) -> int:
    """From the first step on, with a batch so large that the activations outweigh the weights."""
    gc.collect()
    idle = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    workload = workloads.build(model, "tiny", depth=2)
    workload.batch = LARGE_BATCHES[model]()
    options = {"audit_every": 1} if name in console.DOORS else {}
    settled(name, workload.to("cuda"), **options)
    return torch.cuda.max_memory_allocated() - idle


def print_counts(model: str, figure: str, count: Callable[[str], int], *, ratio: bool) -> None:
    amp, ours = count("amp-fp16"), map(count, console.DOORS)
    cells = (f"{each / amp:.2f} ({each:,})" if ratio else each for each in ours)
    console.print_row(model, figure, *cells, f"torch.amp: {amp:,}")


def main(models: list[str]) -> None:
    figures: dict[str, Callable[[str, str], int]] = {
        "launches in a step": functools.partial(in_a_step, "launch"),
        "waits in a step": functools.partial(in_a_step, "sync"),
        "waits in an evaluation call": waits_in_evaluation,
        "launches in an audited step": functools.partial(in_an_audit, "launch"),
        "waits in an audited step": functools.partial(in_an_audit, "sync"),
        "peak bytes in audits of a large batch": peak_in_audits,
    }
    for figure, count in figures.items():
        ratio = not figure.startswith("waits")  # torch.amp may have none to divide by.
        for model in models:
            print_counts(model, figure, functools.partial(count, model), ratio=ratio)
    for audited in (False, True):
        figure = "peak bytes, accumulating" + " and audited" * audited
        print_counts("linear", figure, functools.partial(peak_bytes, audited=audited), ratio=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(workloads.WORKLOADS))
