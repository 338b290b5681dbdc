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

SETTLED = 3  # Steps, after which the loss scale and the optimizer's state exist.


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


def print_counts(model: str, figure: str, count: Callable[[str], int], *, ratio: bool) -> None:
    amp, ours = count("amp-fp16"), map(count, console.DOORS)
    cells = (f"{each / amp:.2f} ({each:,})" if ratio else each for each in ours)
    console.print_row(model, figure, *cells, f"torch.amp: {amp:,}")


def main(models: list[str]) -> None:
    for figure, count, ratio in [
        ("launches in a step", functools.partial(in_a_step, "launch"), True),
        ("waits in a step", functools.partial(in_a_step, "sync"), False),
        ("waits in an evaluation call", waits_in_evaluation, False),
    ]:
        for model in models:
            print_counts(model, figure, functools.partial(count, model), ratio=ratio)
    for audited in (False, True):
        figure = "peak bytes, accumulating" + " and audited" * audited
        print_counts("linear", figure, functools.partial(peak_bytes, audited=audited), ratio=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(workloads.WORKLOADS))
