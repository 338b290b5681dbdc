"""How far one pass's gradients, outputs and buffers are from another's."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain.compat import modes, operators
from safetrain.guard.audit import sketches
from safetrain.guard.audit.measuring import Measured, joined, norms_of
from safetrain.guard.passes import Batch
from safetrain.runtime.tensors import is_mask

# Beside the average element: fp32's own rounding error, where the truth is zero.
_NEGLIGIBLE = 1e-4
# The gradient of so few numbers, as of a learnt temperature, may be near zero by chance, so it too
# only must not be lost. Nine normal numbers fall below a tenth of their usual norm once in 10^7.
_FEW = 8
_LOST = 1.05  # The error of a gradient that has underflowed is 1, give or take its last digits.
_DEFAULT_EPS = 1e-8  # torch's, for Adam.
LARGEST = 1e6  # Of a finite pass's errors.


class Errors(NamedTuple):
    """Relative errors, or limits for them."""

    gradient: float
    parameters: dict[int, float]  # By id, of those whose gradient can move them.
    outputs: float  # The worst of the loss, the outputs and the buffers.

    def excess(self, limits: Errors) -> float:
        """The worst of them, as a multiple of its limit."""
        each = (error / limits.parameters[key] for key, error in self.parameters.items())
        return max(self.gradient / limits.gradient, self.outputs / limits.outputs, *each)

    def merged(self, other: Errors, pick: Callable[[float, float], float]) -> Errors:
        each = {key: pick(own, other.parameters[key]) for key, own in self.parameters.items()}
        return Errors(pick(self.gradient, other.gradient), each, pick(self.outputs, other.outputs))


FAILED = Errors(math.inf, {}, math.inf)


class Baseline:
    """A pass to compare others with. ``keys`` are the ids of the leaves, and of their ``noise``."""

    def __init__(
        self, batch: Batch, expected: Measured, keys: list[int], noise: Mapping[int, list[Tensor]]
    ) -> None:
        self._batch, self._expected, self._keys, self._noise = batch, expected, keys, noise
        self._unit = batch.unit()

    def errors(self, found: Measured) -> Errors:
        """It takes one read of the device."""
        if not found.result.ok:
            return FAILED
        with modes.without_torch_function(), modes.without_autocast():
            table = [self._row(key, found) for key in self._keys]
            table.append([_value_error(found.values, self._expected.values)])
        read = iter(norms_of([each for row in table for each in row if each is not None]))
        *rows, (outputs,) = ([0.0 if x is None else next(read) for x in row] for row in table)
        outputs = max(self._batch.ranks.all_gather(outputs))
        return Errors(*self._gradient_errors(self._totals(rows, found)), outputs)

    def _row(self, key: int, found: Measured) -> list[Tensor | None]:
        """Tensors with the norms of a gradient's error, itself, the baseline's, and its noise."""
        expected, own = self._expected.gradients.get(key), found.gradients.get(key)
        if own is None and key not in self._batch.engine.tree.parameters:
            expected = None  # The function makes this leaf anew each time.
        error = None
        if own is not None and expected is not None:
            ratio = self._expected.result.scale / found.result.scale
            error = torch.linalg.vector_norm(expected.values.sub(own.values, alpha=ratio))
        norms = (None if each is None else each.same_norm for each in (own, expected))
        return [error, *norms, *self._noise.get(key, ())]

    def _totals(self, rows: list[list[float]], found: Measured) -> list[_Gradient]:
        """Of all ranks."""
        squares: list[float] = []
        scale = self._expected.result.scale
        for key, (projected, own, size, *noise) in zip(self._keys, rows, strict=True):
            size /= scale
            error = sketches.distance(projected / scale, own / found.result.scale, size)
            expected = self._expected.gradients.get(key)
            count = 0 if expected is None else expected.size
            squares += [error**2, size**2, math.hypot(*noise) ** 2, count]
        totals, ranks = iter(self._batch.ranks.sum(squares)), self._batch.ranks.size
        return [
            _Gradient(error**0.5, size**0.5, max(size**0.5, noise**0.5 / ranks), count)
            for error, size, noise, count in zip(totals, totals, totals, totals, strict=True)
        ]

    def _gradient_errors(self, found: list[_Gradient]) -> tuple[float, dict[int, float]]:
        whole = math.hypot(*(each.unit for each in found))
        average = whole / math.sqrt(max(1, sum(each.elements for each in found)))
        parameters = {}
        for key, (distance, size, unit, count) in zip(self._keys, found, strict=True):
            element = size / math.sqrt(max(1, count))
            # A negligible gradient may be drowned by rounding, but not lost.
            matters = element > _NEGLIGIBLE * average or distance <= _LOST * size
            if count <= _FEW:
                matters = math.isclose(distance, size, rel_tol=_NEGLIGIBLE)
            moves = element * self._unit > self._eps.get(key, _DEFAULT_EPS)
            parameters[key] = min(distance / unit, LARGEST) if matters and moves else 0.0
        distance = math.hypot(*(each.distance for each in found))
        return min(distance / max(whole, sys.float_info.min), LARGEST), parameters

    @functools.cached_property
    def _eps(self) -> dict[int, float]:
        """A gradient below its Adam's eps hardly moves a parameter in fp32 either."""
        groups = (group for each in self._batch.engine.optimizers for group in each.param_groups)
        return {
            id(parameter): group["eps"]
            for group in groups
            if isinstance(group.get("eps"), float)
            for parameter in group["params"]
        }


class _Gradient(NamedTuple):
    """A leaf's."""

    distance: float  # From the baseline's.
    size: float  # The norm of that.
    unit: float  # What its error is relative to: that, or its noise.
    elements: float


def _value_error(found: list[Tensor], expected: list[Tensor]) -> Tensor | None:
    """The worst relative error."""
    # Shapes may differ, as for the boxes that are above a threshold.
    pairs = [(a, b) for a, b in zip(found, expected, strict=False) if a.shape == b.shape]
    if not pairs:
        return None
    actual, true = (joined(each) for each in zip(*pairs, strict=True))
    shown, lengths = true.isfinite() & ~is_mask(true), [len(each) for each, _ in pairs]
    wide = torch.float32 if true.is_mps else torch.float64  # For the squares.
    actual, true = (each.where(shown, 0).nan_to_num().to(wide) for each in (actual, true))
    distances, sizes = (operators.norms(each.split(lengths)) for each in (actual - true, true))
    # A single number, such as a critic's loss, may be near zero by chance.
    units = torch.stack(
        [x.clamp(min=1) if n == 1 else x for x, n in zip(sizes, lengths, strict=True)]
    )
    return (torch.stack(distances) / units).where(units > 0, 0).amax().clamp(max=LARGEST).float()
