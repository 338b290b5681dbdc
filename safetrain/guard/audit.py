"""Compares a batch's 16-bit gradient with fp32's, for errors that stay finite.

A large difference alone proves nothing. Near convergence the gradient is a small remainder of
large terms, and in a deep or sampling model any rounding changes it. So fp32 runs once more with
its weights shaken by far more than 16-bit rounding, and a difference counts only if

- the shake leaves that gradient steady, whole or of one parameter, or
- the forward pass goes wrong suddenly, at one operator.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain.guard import gradients, samples, verdict
from safetrain.guard.batch import Batch, Outcome
from safetrain.guard.samples import Sampler, Samples
from safetrain.precision import torch_private
from safetrain.precision.places import Placement

# The relative error that always passes, of the whole gradient or of an activation.
_TOLERANCE = {torch.float16: 0.05, torch.bfloat16: 0.12}
_SHAKE = 8  # In units of the dtype's eps: about 40 times the typical rounding error.
_STEADY = 0.7  # The most that the shake may change a steady gradient.
_SHARE_OF_SHAKE = 0.6  # Of that change, the share that passes. ReLU's kinks alone give up to 0.45.
_SUDDEN = 10  # Times the largest error before it.
# One parameter has to be both steadier and more wrong. Adam gives it a say however small it is.
_PARAMETER_STEADY, _PARAMETER_TOLERANCE = 0.3, 0.5
_NEGLIGIBLE = 1e-4  # Beside the average element: such a gradient may be drowned, but not lost.
_DEFAULT_EPS = 1e-8


class Trial(NamedTuple):
    outcome: Outcome
    samples: Samples


class Noise(NamedTuple):
    """How far fp32 moves by itself."""

    shaken: list[float]  # Each gradient, under the shake.
    repeated: list[float]  # Each gradient, from randomness or state that no snapshot restores.
    activations: dict[samples.Key, float]  # Under the shake.


class Audit:
    """One batch's fp32 pass, as a yardstick for 16-bit trials of it."""

    def __init__(self, batch: Batch, *, reseeded: bool = False) -> None:
        self.batch, self._reseeded = batch, reseeded
        self._dtype = batch.engine.setup.dtype
        self._fp32 = batch.all_fp32()
        self.reference, self._samples = self.trial(1.0, self._fp32)
        self.draws = batch.ranks.any(batch.snapshot.random.torch_has_advanced())
        # Ranks must list the same leaves, so there only the modules' own count.
        others = () if batch.ranks.many else self.reference.gradients
        self._keys = list(dict.fromkeys([*batch.engine.tree.parameters, *others]))
        self._sizes = self._distances(None) if self.reference.ok else []
        self._size = math.hypot(*self._sizes)

    def trial(self, scale: float, placement: Placement | None = None) -> Trial:
        mode = Sampler(self.batch)
        reseed = self.batch.snapshot.random.reseed if self._reseeded else None
        return Trial(self.batch.trial(scale, placement, mode, before=reseed), mode.samples)

    def excess(self, trial: Trial) -> float:
        """The trial's error as a multiple of what is allowed."""
        if not trial.outcome.ok:
            return math.inf
        errors = self._distances(trial.outcome)
        whole = math.hypot(*errors) / max(_TOLERANCE[self._dtype] * self._size, 1e-30)
        suspects = self._suspects(errors)
        if whole <= 0.5 and not suspects:  # The usual case, which needs no further pass.
            return whole
        noise = self._noise
        shaken, repeated = math.hypot(*noise.shaken), 2 * math.hypot(*noise.repeated)
        whole = min(whole, math.hypot(*errors) / max(repeated, 1e-30))
        if shaken < _STEADY * self._size:
            whole = min(whole, math.hypot(*errors) / max(_SHARE_OF_SHAKE * shaken, 1e-30))
        elif whole > 0.5 and not self._goes_wrong_suddenly(trial):
            whole = 0.0
        steady = (
            excess
            for index, excess in suspects.items()
            if max(noise.shaken[index], 2 * noise.repeated[index])
            < _PARAMETER_STEADY * self._sizes[index]
        )
        return max([whole, *steady])

    def relative_error(self, trial: Trial) -> float:
        """The whole gradient's error, or the worst parameter's if only that is out of bounds."""
        whole = math.hypot(*self._distances(trial.outcome)) / (self._size or math.inf)
        if whole > _TOLERANCE[self._dtype]:
            return whole
        return _PARAMETER_TOLERANCE * self.excess(trial)

    def typical_size(self) -> float:
        """The median parameter's gradient norm."""
        sizes = sorted(size for size in self._sizes if size > 0)
        return sizes[(len(sizes) - 1) // 2] if sizes else 0.0

    def _suspects(self, errors: list[float]) -> dict[int, float]:
        """The parameters whose gradient is far off and large enough to move them."""
        average = self._size / math.sqrt(max(1, sum(self._counts)))
        suspects = {}
        for index, (error, size) in enumerate(zip(errors, self._sizes, strict=True)):
            element = size / math.sqrt(max(1, self._counts[index]))
            matters = element > _NEGLIGIBLE * average or error <= 1.05 * size
            moves = element > self._eps.get(self._keys[index], _DEFAULT_EPS)
            if matters and moves and error > 0.5 * _PARAMETER_TOLERANCE * size:
                suspects[index] = error / (_PARAMETER_TOLERANCE * size)
        return suspects

    def _goes_wrong_suddenly(self, trial: Trial) -> bool:
        errors = samples.errors(trial.samples, self._samples, typical=True)
        jumps = samples.jumps(errors, torch.finfo(self._dtype).eps)
        return self.batch.ranks.any(
            any(
                # An output that cancels to nearly zero jumps too, but far more under the shake.
                error > max(_TOLERANCE[self._dtype] / 2, self._noise.activations.get(key, 0) / 20)
                and jumps[key] > _SUDDEN
                for key, error in errors.items()
            )
        )

    @functools.cached_property
    def _counts(self) -> list[float]:
        found = (self.reference.gradients.get(key) for key in self._keys)
        counts = [
            0.0 if pair is None else torch_private.local_shard(pair[1]).numel() for pair in found
        ]
        return self.batch.ranks.sum(counts)

    @functools.cached_property
    def _eps(self) -> dict[int, float]:
        """A gradient below its Adam's eps hardly moves a parameter in fp32 either."""
        groups = (group for each in self.batch.engine.optimizers for group in each.param_groups)
        return {
            id(parameter): group["eps"]
            for group in groups
            if isinstance(group.get("eps"), float)
            for parameter in group["params"]
        }

    @functools.cached_property
    def _noise(self) -> Noise:
        repeated = self._distances_if_ok(self.trial(1.0, self._fp32).outcome)
        self.batch.undo()
        with self._shaken():
            shaken = self.trial(1.0, self._fp32)
            self.batch.undo()
        activations = samples.errors(shaken.samples, self._samples, typical=True)
        return Noise(self._distances_if_ok(shaken.outcome), repeated, activations)

    @contextlib.contextmanager
    def _shaken(self) -> Iterator[None]:
        amount = _SHAKE * torch.finfo(self._dtype).eps
        parameters = self.batch.engine.tree.parameters.values()
        weights = [torch_private.local_shard(each).data for each in parameters]
        weights = [each for each in weights if each.is_floating_point() and each.element_size() > 1]
        saved = [each.to("cpu", copy=True) for each in weights]  # The device may be nearly full.
        generator = torch.Generator().manual_seed(int(self._reseeded))
        try:
            for weight in weights:
                signs = torch.empty(weight.shape, dtype=torch.int8, device="cpu")
                signs = signs.random_(2, generator=generator).to(weight.device)
                weight.mul_(1 + amount * (2 * signs - 1))
            yield
        finally:
            for weight, value in zip(weights, saved, strict=True):
                weight.copy_(value)

    def _distances_if_ok(self, outcome: Outcome) -> list[float]:
        return self._distances(outcome) if outcome.ok else [0.0] * len(self._keys)

    def _distances(self, outcome: Outcome | None) -> list[float]:
        """For each leaf, the norm of the reference less the outcome, over all ranks."""
        registered = self.batch.engine.tree.parameters
        norms = []
        for key in self._keys:
            difference = _true(self.reference, key)
            if outcome is not None:
                # A leaf that the function makes anew each time has nothing to be compared with.
                comparable = key in registered or key in outcome.gradients
                difference = difference - (_true(outcome, key) if comparable else difference)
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
