"""Matmul-class functions on 16-bit operands, at a usable speed on any hardware.

Where the hardware has 16-bit arithmetic, torch's own kernel runs. Elsewhere that kernel is tens
of times slower than fp32, so the operands are widened, the fp32 kernel runs and the result is
rounded. That is what a tensor core computes, with the same overflow.
"""

from safetrain.emulation.hardware import forced, has_native
from safetrain.emulation.table import GROUPED, MATMULS, RECURRENT, flops, run

__all__ = ["GROUPED", "MATMULS", "RECURRENT", "flops", "forced", "has_native", "run"]
