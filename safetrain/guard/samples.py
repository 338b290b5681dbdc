"""Samples of a pass's activations, to find where a 16-bit pass parts company with fp32."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from safetrain.guard import locate
from safetrain.guard.batch import Batch, BatchMode
from safetrain.precision import kernels, operators, torch_private
from safetrain.precision.casting import Args, Function, Kwargs, tensors_in

_SIZE = 257  # Elements kept of each result.
# What a model goes on to use. Other results, such as prediction less target, cancel harmlessly.
_LANDMARKS = {*kernels.MATMULS, *operators.spellings("sin"), *operators.spellings("cos")}

Key = tuple[str, str, int]  # A place, an operator, and how often it has run there before.
Samples = dict[Key, Tensor]


class Sampler(BatchMode):
    """Runs without dropout, whose masks depend on the dtype on CUDA, and keeps samples."""

    def __init__(self, batch: Batch, *, every_operator: bool = False) -> None:
        super().__init__(batch)
        self.dropout = False
        self.samples: Samples = {}
        self._every_operator = every_operator
        self._calls: Counter[tuple[str, str]] = Counter()

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        wanted = self.earlier is None and (self._every_operator or func in _LANDMARKS)
        tensor = next(tensors_in(result), None) if wanted else None
        if tensor is None or torch_private.function_transforms_active():
            return result
        if locate.is_dense_float(tensor) and not locate.called_by_fsdp():
            place = locate.current_place(self.tree) if self._every_operator else ""
            call = place, locate.operator_name(func)
            values = tensor.detach().flatten()
            stride = max(1, len(values) // _SIZE) | 1  # Odd, so as to visit every channel.
            self.samples[*call, self._calls[call]] = values[::stride].to(torch.float32, copy=True)
            self._calls[call] += 1
        return result


def errors(samples: Samples, reference: Samples, *, typical: bool) -> dict[Key, float]:
    """Each result's relative error, in order. A typical error ignores a few flipped decisions."""
    found = {}
    for key, expected in reference.items():
        actual = samples.get(key)
        if actual is None or actual.shape != expected.shape:
            continue
        actual, expected = actual.cpu().double(), expected.cpu().double()
        difference = (actual - expected).abs().nan_to_num(1e15, 1e15).where(actual != expected, 0)
        size = expected.nan_to_num(0, 0, 0).square().mean().sqrt()
        error = difference.median() if typical else difference.square().mean().sqrt()
        found[key] = float(error / size) if size else 0.0
    return found


def jumps(relative_errors: dict[Key, float], eps: float) -> dict[Key, float]:
    """Each error as a multiple of the largest before it. Rounding's error grows only gradually."""
    found, largest = {}, eps
    for key, error in relative_errors.items():
        found[key] = error / largest
        largest = max(largest, error)
    return found
