"""The share of a pass's arithmetic that runs in 16 bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from safetrain import emulation
from safetrain.precision.mode import Observer, PrecisionMode
from safetrain.runtime.tensors import Args, Function, Kwargs, tensors_in


@dataclass
class Tally(Observer):
    """Counts the multiply-adds of matmuls and convolutions."""

    half: int = 0
    total: int = 0

    def on_matmul(
        self, mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        count = emulation.flops(func, args, kwargs, result)
        self.total += count
        if func in emulation.MATMULS and next(tensors_in(result)).dtype is mode.dtype:
            self.half += count

    @property
    def half_fraction(self) -> float:
        return self.half / self.total if self.total else 0.0
