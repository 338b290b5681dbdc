"""One batch in fp32, and how far 16-bit passes of it are from that."""

from __future__ import annotations

import dataclasses
import functools
import math
import traceback
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain.compat import autograd
from safetrain.guard import gradients
from safetrain.guard.passes import Batch, Failure, PassResult
from safetrain.guard.samples import Decisions, Noise, SameDecisions, SameMasks, Sampler, sample
from safetrain.precision.plan import Plan
from safetrain.runtime.tensors import floats_in, is_mask, to_host

# The relative error that is let pass, of the whole gradient or of an output: about three times
# what healthy models show. See docs/real-models.md.
TOLERANCE = {"fp16": 0.05, "bf16": 0.12}
# Adam gives each parameter a say however small its gradient, so none may be mostly wrong.
PARAMETER_TOLERANCE = 0.5
# Beside the average element: fp32's own rounding error, where the truth is zero.
_NEGLIGIBLE = 1e-4
_DEFAULT_EPS = 1e-8
_KERNEL_SEARCHES = 4  # Kinds of module that may turn out to refuse fp32.


class Errors(NamedTuple):
    """Relative errors against fp32."""

    gradient: float
    parameters: dict[int, float]  # By id, of those whose gradient can move them.
    outputs: float  # The worst of the loss, the outputs and the buffers.


FAILED = Errors(math.inf, defaultdict(lambda: math.inf), math.inf)


class Trial(NamedTuple):
    result: PassResult  # Without its gradients.
    errors: Errors
    sampler: Sampler


class Comparison:
    """The fp32 pass is ``reference``. Its gradients are on the host, as the device may be full."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.tolerance = batch, TOLERANCE[batch.engine.dtype]
        self.sampler, self._decisions = Sampler(batch.engine.tree), Decisions()
        self._unit = batch.unit()
        self.plan, noise = batch.all_fp32(), Noise()
        for _ in range(_KERNEL_SEARCHES):
            observers = self.sampler, SameMasks(), self._decisions, noise
            options = {"backward": batch.differentiates, "reference": True}
            result = batch.trial(self.plan, *observers, scale=1.0, **options)
            refusing = self._refusing(result)
            if not refusing & self.plan.places:
                break
            self.plan = Plan.of(batch.engine.tree, self.plan.places - refusing)
        self._values = values_of(batch, result)
        self._gradients = {key: _true(result, key).cpu() for key in result.gradients}
        self.reference = _without_gradients(result)
        # Ranks must list the same leaves, so there only the modules' own count.
        others = () if batch.parallel.many else self._gradients
        self._keys = list(dict.fromkeys([*batch.engine.tree.parameters, *others]))
        known = [self._gradients.get(key, torch.empty(0)) for key in self._keys]
        self.counts = dict(
            zip(self._keys, batch.ranks.sum([g.numel() for g in known]), strict=True)
        )
        self._sizes = self._over_ranks([torch.linalg.vector_norm(each) for each in known])
        zero = torch.zeros((), dtype=torch.float64)
        floors = self._over_ranks([sum(noise.squares[key], zero).sqrt() for key in self._keys])
        # What an error is relative to.
        self._units = [
            max(a, b / batch.ranks.size) for a, b in zip(self._sizes, floors, strict=True)
        ]

    def trial(self, plan: Plan, scale: float, watched: frozenset[str] = frozenset()) -> Trial:
        sampler = Sampler(self.batch.engine.tree, watched)
        observers = sampler, SameMasks(), self._same_decisions
        backward = self.batch.differentiates
        result = self.batch.trial(plan, *observers, scale=scale, backward=backward, probe=True)
        errors = self.errors(result, values_of(self.batch, result))
        return Trial(_without_gradients(result), errors, sampler)

    def fitting_trial(self, plan: Plan, scale: float) -> Trial:
        """A trial, at a lower scale if its gradients overflow."""
        trial, engine = self.trial(plan, scale), self.batch.engine
        if trial.result.failure is Failure.BACKWARD and engine.dtype == "fp16":
            lower = self.batch.settled_scale(plan, scale, engine.policy.loss_scale.min)
            return self.trial(plan, lower) if lower else trial
        return trial

    def errors(self, result: PassResult, values: list[Tensor]) -> Errors:
        if not result.ok:
            return FAILED
        registered = self.batch.engine.tree.parameters
        norms = []
        for key in self._keys:
            found = _true(result, key) if key in result.gradients else torch.zeros(())
            # A leaf that the function makes anew each time has nothing to be compared with.
            if key in self._gradients and (key in registered or key in result.gradients):
                expected = self._gradients[key]
                found = found - (expected.to(found.device) if found.ndim else expected)
            norms.append(torch.linalg.vector_norm(found))
        distances, size = self._over_ranks(norms), math.hypot(*self._units)
        average = size / math.sqrt(max(1, sum(self.counts.values())))
        parameters = {}
        for key, distance, own, unit in zip(
            self._keys, distances, self._sizes, self._units, strict=True
        ):
            element = own / math.sqrt(max(1, self.counts[key]))
            # A negligible gradient may be drowned by rounding, but not lost.
            matters = element > _NEGLIGIBLE * average or distance <= 1.05 * own
            moves = element * self._unit > self._eps.get(key, _DEFAULT_EPS)
            parameters[key] = distance / unit if matters and moves else 0.0
        outputs = max(map(_value_error, values, self._values), default=0.0)
        outputs = max(self.batch.ranks.all_gather(outputs))
        return Errors(min(math.hypot(*distances) / max(size, 1e-30), 1e6), parameters, outputs)

    def excess(self, errors: Errors) -> float:
        """The worst error, as a multiple of what is let pass."""
        worst = max(errors.parameters.values(), default=0.0) / PARAMETER_TOLERANCE
        return max(errors.gradient / self.tolerance, errors.outputs / self.tolerance, worst)

    def _over_ranks(self, norms: list[Tensor]) -> list[float]:
        squares = self.batch.ranks.sum([norm * norm for norm in to_host(norms)])
        return [math.sqrt(square) for square in squares]

    def _refusing(self, result: PassResult) -> set[str]:
        """Where an error arose that 16 bits do not raise: that kind of module, and its children."""
        if result.failure is not Failure.ERROR:
            return set()
        tree = self.batch.engine.tree
        frames = traceback.walk_tb(result.error.__traceback__) if result.error else ()
        running = [frame.f_locals.get("self") for frame, _ in frames]
        kinds = [type(m) for m in running if isinstance(m, nn.Module) and id(m) in tree.names][-1:]
        found = [module for module in tree.modules.values() if type(module) in kinds]
        names = {tree.names[id(each)] for module in found for each in (module, *module.children())}
        return set().union(*self.batch.ranks.all_gather(names))

    @functools.cached_property
    def _same_decisions(self) -> SameDecisions:
        return SameDecisions(self._decisions, self.tolerance)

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


def values_of(batch: Batch, result: PassResult) -> list[Tensor]:
    """Samples of what the latest pass has returned, and of each module's buffers."""
    # Together, since a mean near zero only has an error beside its variance.
    by_module: dict[int, list[Tensor]] = defaultdict(list)
    for slot, buffer in batch.snapshot.buffers.changeable():
        by_module[id(slot[0])] += map(sample, floats_in(buffer))
    pooled = [torch.cat([each.cpu() for each in found]) for found in by_module.values() if found]
    return [*(sample(each, 4096).cpu() for each in floats_in(result.output)), *pooled]


def _value_error(found: Tensor, expected: Tensor) -> float:
    if found.shape != expected.shape:  # As for boxes above a threshold.
        return 0.0
    shown = expected.isfinite() & ~is_mask(expected)
    found, expected = found[shown].double().nan_to_num(), expected[shown].double()
    # A single number, such as a critic's loss, may be near zero by chance.
    size = max(float(expected.norm()), float(len(expected) == 1))
    return min(float((found - expected).norm()) / size, 1e6) if size else 0.0


def _true(result: PassResult, key: int) -> Tensor:
    """A leaf's dense, unscaled gradient."""
    gradient: Any = result.gradients[key][1]
    strided = autograd.local_shard(gradient).layout is torch.strided
    dense = gradients.stored(gradient) if strided else gradient.to_dense()
    return dense.to(torch.promote_types(dense.dtype, torch.float32)) / result.scale


def _without_gradients(result: PassResult) -> PassResult:
    return dataclasses.replace(result, gradients={}, output=None)
