"""Compares a batch's 16-bit gradient with fp32's, for errors that stay finite.

A large relative error alone proves nothing. Near convergence the gradient is a small difference
of large terms, and one flipped sample or ReLU changes it too. So the error is also set against
what fp32 itself does when its weights are shaken by much more than 16-bit rounding.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from safetrain.guard import gradients, verdict
from safetrain.guard.batch import Batch, BatchMode, Outcome
from safetrain.precision import torch_private
from safetrain.precision.places import Placement

# The whole gradient's relative error that always passes.
_TOLERANCE = {torch.float16: 0.05, torch.bfloat16: 0.12}
_SHAKE = 8  # In units of the dtype's eps: about 40 times the typical rounding error.
_SHARE_OF_SHAKE = 0.3  # Error that passes, as a share of the change that the shake makes.
# One parameter's gradient fails by itself if it is this wrong, although the shake hardly moves
# it. Adam gives a small gradient as much say as a large one.
_PARAMETER_TOLERANCE, _STEADY = 0.5, 0.3
_NEGLIGIBLE = 1e-4  # Beside the average element: such a gradient may be drowned, but not lost.
_ZERO = 1e-10


class Audit:
    """One batch's fp32 gradient, as a yardstick for trial passes. All run without dropout."""

    def __init__(self, batch: Batch, *, reseeded: bool = False) -> None:
        self.batch, self._reseeded = batch, reseeded
        self._fp32 = batch.all_fp32()
        self.reference = self.trial(1.0, self._fp32)
        self.samples = batch.ranks.any(batch.snapshot.random.torch_has_advanced())
        self._keys = list(batch.engine.tree.parameters)
        self._sizes: list[float] = []
        self._noise: list[tuple[float, float]] | None = None

    def trial(self, scale: float, placement: Placement | None = None) -> Outcome:
        mode = BatchMode(self.batch)
        mode.dropout = False  # On CUDA its masks depend on the dtype.
        reseed = self.batch.snapshot.random.reseed if self._reseeded else None
        return self.batch.trial(scale, placement, mode, before=reseed)

    def excess(self, outcome: Outcome) -> float:
        """The outcome's error as a multiple of what is allowed."""
        if not outcome.ok:
            return math.inf
        errors = self._distances(outcome)
        excess = self._excess(errors, [(0.0, 0.0)] * len(errors))
        if excess <= 0.5:
            return excess
        if self._noise is None:
            self._noise = self._measure_noise()
        return self._excess(errors, self._noise)

    def relative_error(self, outcome: Outcome) -> float:
        """The whole gradient's error, or the worst parameter's if only that is out of bounds."""
        errors = self._distances(outcome)
        whole = math.hypot(*errors) / (math.hypot(*self._sizes) or math.inf)
        if whole > _TOLERANCE[self.batch.engine.setup.dtype]:
            return whole
        return max(whole, _PARAMETER_TOLERANCE * self.excess(outcome))

    def typical_size(self) -> float:
        """The median parameter's gradient norm."""
        sizes = sorted(size for size in self._sizes or self._norms() if size > 0)
        return sizes[len(sizes) // 2] if sizes else 0.0

    def _excess(self, errors: list[float], noise: list[tuple[float, float]]) -> float:
        shaken, repeated = (math.hypot(*(pair[side] for pair in noise)) for side in (0, 1))
        size = math.hypot(*self._sizes)
        tolerance = _TOLERANCE[self.batch.engine.setup.dtype]
        allowed = max(tolerance * size, _SHARE_OF_SHAKE * shaken, 2 * repeated, 1e-30)
        excess = math.hypot(*errors) / allowed
        average = size / math.sqrt(max(1, sum(self._counts)))
        for error, own, count, pair in zip(errors, self._sizes, self._counts, noise, strict=True):
            element = own / math.sqrt(max(1, count))
            matters = element > _NEGLIGIBLE * average or error <= 1.05 * own
            if element > _ZERO and matters and max(pair[0], 2 * pair[1]) < _STEADY * own:
                excess = max(excess, error / (_PARAMETER_TOLERANCE * own))
        return excess

    def _measure_noise(self) -> list[tuple[float, float]]:
        """How far each gradient moves under a shake, and when nothing that we control changes."""
        repeated = self._distances_if_ok(self.trial(1.0, self._fp32))
        self.batch.undo()
        with self._shaken():
            shaken = self.trial(1.0, self._fp32)
            self.batch.undo()
        return list(zip(self._distances_if_ok(shaken), repeated, strict=True))

    @contextlib.contextmanager
    def _shaken(self) -> Iterator[None]:
        engine = self.batch.engine
        amount = _SHAKE * torch.finfo(engine.setup.dtype).eps
        weights = [torch_private.local_shard(each).data for each in engine.tree.parameters.values()]
        weights = [each for each in weights if each.is_floating_point() and each.element_size() > 1]
        saved = [each.to("cpu", copy=True) for each in weights]  # The device may be nearly full.
        generator = torch.Generator().manual_seed(int(self._reseeded))
        try:
            for weight in weights:
                signs = torch.randint(2, weight.shape, generator=generator, dtype=torch.int8)
                weight.mul_(1 + amount * (2 * signs.to(weight.device) - 1))
            yield
        finally:
            for weight, value in zip(weights, saved, strict=True):
                weight.copy_(value)

    def _distances_if_ok(self, outcome: Outcome) -> list[float]:
        return self._distances(outcome) if outcome.ok else [0.0] * len(self._keys)

    def _distances(self, outcome: Outcome) -> list[float]:
        if not self._sizes:
            if not self.batch.ranks.many:  # Leaves outside the modules, if they outlive a pass.
                common = [key for key in self.reference.gradients if key in outcome.gradients]
                self._keys = list(dict.fromkeys([*self._keys, *common]))
            self._sizes = self._norms()
            counts = [_true(self.reference, key).numel() for key in self._keys]
            self._counts = self.batch.ranks.sum(list(map(float, counts)))
        return self._norms(outcome)

    def _norms(self, outcome: Outcome | None = None) -> list[float]:
        """For each leaf, the norm of the reference less the outcome, over all ranks."""
        norms = []
        for key in self._keys:
            difference = _true(self.reference, key)
            if outcome is not None:
                difference = difference - _true(outcome, key)
            norms.append(torch.linalg.vector_norm(difference))
        squares = [norm * norm for norm in verdict.to_host(norms)]
        return [math.sqrt(square) for square in self.batch.ranks.sum(squares)]


def _true(outcome: Outcome, key: int) -> Tensor:
    """A leaf's dense, unscaled gradient, or a zero if it has none."""
    if key not in outcome.gradients:
        return torch.zeros(())
    gradient = outcome.gradients[key][1]
    dense = gradients.stored(gradient) if gradient.layout is torch.strided else gradient.to_dense()
    return dense.to(torch.promote_types(dense.dtype, torch.float32)) / outcome.scale
