"""Bytes for each parameter at a step's peak, with torch's fused Adam and torchao's 8-bit Adam.

The model's weights outweigh its activations. This runs on the tests' simulated CUDA device.
"""

import gc
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests import simulated_cuda  # noqa: F401

# isort: split
import console
import contenders
import torch
import workloads
from torchao.optim import Adam8bit

OPTIMIZERS: dict[str, contenders.OptimizerFactory] = {
    "torch's Adam": contenders.adam,
    "torchao's Adam8bit": lambda parameters: Adam8bit(parameters, lr=1e-5),
}


def bytes_per_parameter(name: str, optimizer: contenders.OptimizerFactory) -> str:
    gc.collect()
    idle, workload = torch.cuda.memory_allocated(), workloads.linear_layers(48).to("cuda")
    contender = contenders.CONTENDERS[name](workload, False, optimizer=optimizer)
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        contender.step()
    count = sum(parameter.numel() for parameter in workload.model.parameters())
    peak, kept = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
    return f"{(peak - idle) / count:.1f} ({(kept - idle) / count:.1f} between steps)"


def main() -> None:
    torch.compiler.set_stance("force_eager")  # torchao compiles its step, for a real device.
    console.print_header("contender", *OPTIMIZERS)
    for name in ("fp32", "amp-fp16", *console.DOORS):
        cells = (bytes_per_parameter(name, each) for each in OPTIMIZERS.values())
        console.print_row(console.DOORS.get(name, name), *cells)


if __name__ == "__main__":
    main()
