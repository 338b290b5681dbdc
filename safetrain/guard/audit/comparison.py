"""One batch in fp32, and how far 16-bit passes of it are from that."""

from __future__ import annotations

import dataclasses
import functools
import math
import traceback
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain.compat import autograd
from safetrain.guard import gradients
from safetrain.guard.audit.observers import (
    Census,
    Decisions,
    Noise,
    RoundedWeights,
    SameDecisions,
    SameMasks,
)
from safetrain.guard.passes import Batch, Failure, PassResult
from safetrain.precision.mode import Observer
from safetrain.precision.plan import Plan
from safetrain.runtime.tensors import floats_in, is_mask, sample, to_host, widen

# The relative error that is let pass, of the whole gradient or of an output: about three times
# what healthy models show. See docs/real-models.md.
TOLERANCE = {"fp16": 0.05, "bf16": 0.12}
# Adam gives each parameter a say however small its gradient, so none may be mostly wrong.
MOSTLY_WRONG = 0.5
# A 16-bit pass also rounds each layer's inputs and results. In timm's networks that gives about
# twice the error of rounded weights alone, so a control rounds four times as coarsely. Its grid is
# an odd one, or weights from a 16-bit checkpoint would round to themselves.
_CONTROLS = 17**0.5, 15**0.5, 19**0.5
_EXPLAINED = 1.5  # Times a control's error.
# Beside the average element: fp32's own rounding error, where the truth is zero.
_NEGLIGIBLE = 1e-4
# The gradient of so few numbers, as of a learnt temperature, may be near zero by chance, so it too
# only must not be lost. Nine normal numbers fall below a tenth of their usual norm once in 10^7.
_FEW = 8
_DEFAULT_EPS = 1e-8
_LARGEST = 1e6  # Of a finite pass's errors.
_KERNEL_SEARCHES = 4  # Kinds of module that may turn out to refuse fp32.


class Errors(NamedTuple):
    """Relative errors against fp32."""

    gradient: float
    parameters: dict[int, float]  # By id, of those whose gradient can move them.
    outputs: float  # The worst of the loss, the outputs and the buffers.

    def excess(self, limits: Errors) -> float:
        """The worst of them, as a multiple of its limit."""
        each = (error / limits.parameters[key] for key, error in self.parameters.items())
        return max(self.gradient / limits.gradient, self.outputs / limits.outputs, *each)


FAILED = Errors(math.inf, {}, math.inf)


class Trial(NamedTuple):
    result: PassResult  # Without its gradients.
    errors: Errors


class Comparison:
    """The fp32 pass is ``reference``. Its gradients are on the host, as the device may be full."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.tolerance = batch, TOLERANCE[batch.engine.dtype]
        self._census, self._decisions = Census(batch.engine.tree), Decisions()
        scales = batch.engine.dtype == "fp16" and batch.differentiates
        self.scale_may_rise = scales and batch.engine.policy.loss_scale.dynamic
        self._unit = batch.unit()
        self.plan, noise = batch.all_fp32(), Noise()
        for _ in range(_KERNEL_SEARCHES):
            observers = self._census, SameMasks(), self._decisions, noise
            options = {"backward": batch.differentiates, "reference": True}
            result = batch.trial(self.plan, *observers, scale=1.0, **options)
            refusing = self._refusing(result)
            if not refusing & self.plan.places:
                break
            self.plan = Plan.of(batch.engine.tree, self.plan.places - refusing)
        self._values = values_of(batch, result)
        self._gradients: dict[int, Tensor] = {}  # At a scale of 1, and in their own dtypes.
        for key in list(result.gradients):
            self._gradients[key] = _dense(result, key).to("cpu", copy=True)
            del result.gradients[key]
        self.reference = _without_gradients(result)
        # Ranks must list the same leaves, so there only the modules' own count.
        others = () if batch.parallel.many else self._gradients
        self._keys = list(dict.fromkeys([*batch.engine.tree.parameters, *others]))
        known = [self._gradients.get(key, torch.empty(0)) for key in self._keys]
        self._counts = dict(
            zip(self._keys, batch.ranks.sum([g.numel() for g in known]), strict=True)
        )
        self._sizes = self._over_ranks([torch.linalg.vector_norm(widen(each)) for each in known])
        zero = torch.zeros((), dtype=torch.float64)
        floors = self._over_ranks([sum(noise.squares[key], zero).sqrt() for key in self._keys])
        # What an error is relative to.
        self._units = [
            max(a, b / batch.ranks.size) for a, b in zip(self._sizes, floors, strict=True)
        ]
        each = dict.fromkeys(self._keys, MOSTLY_WRONG)
        self.tolerated = Errors(self.tolerance, each, self.tolerance)

    def trial(self, plan: Plan, scale: float, *more: Observer) -> Trial:
        observers = *more, SameMasks(), self._same_decisions
        backward = self.batch.differentiates
        result = self.batch.trial(plan, *observers, scale=scale, backward=backward, probe=True)
        return Trial(_without_gradients(result), self.errors(result, values_of(self.batch, result)))

    def explained(self, errors: Errors) -> Errors:
        """The limits within which rounding explains an error.

        A control's error may be small by chance, so there are more while ``errors`` exceed them.
        """
        limits = self.tolerated
        for coarseness in _CONTROLS:
            control = self.trial(self.plan, 1.0, RoundedWeights(coarseness))
            if not control.result.ok:
                break
            gradient, parameters, outputs = control.errors
            # Where rounding alone scrambles a gradient, its error says nothing more.
            gradient = _EXPLAINED * gradient if gradient < MOSTLY_WRONG else _LARGEST
            limits = Errors(
                max(limits.gradient, gradient),
                {
                    key: max(limits.parameters[key], gradient, _EXPLAINED * error)
                    for key, error in parameters.items()
                },
                max(limits.outputs, _EXPLAINED * outputs),
            )
            if errors.excess(limits) <= 1:
                break
        return limits

    @functools.cached_property
    def costs(self) -> dict[str, int]:
        """The multiply-adds of each place that has run on some rank, in the order of running."""
        return {place: each.total() for place, each in self._operators.items()}

    @functools.cached_property
    def heaviest(self) -> dict[str, str]:
        """By place, the operator with the most multiply-adds."""
        return {place: each.most_common()[0][0] for place, each in self._operators.items() if each}

    @functools.cached_property
    def _operators(self) -> dict[str, Counter[str]]:
        merged: dict[str, Counter[str]] = defaultdict(Counter)
        for costs in self.batch.ranks.all_gather(self._census.costs):
            for place, each in costs.items():
                merged[place].update(each)
        return merged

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
                found = (
                    found.sub_(expected.to(found.device)) if found.ndim else found - widen(expected)
                )
            norms.append(torch.linalg.vector_norm(found))
        distances, size = self._over_ranks(norms), math.hypot(*self._units)
        average = size / math.sqrt(max(1, sum(self._counts.values())))
        parameters = {}
        for key, distance, own, unit in zip(
            self._keys, distances, self._sizes, self._units, strict=True
        ):
            element = own / math.sqrt(max(1, self._counts[key]))
            # A negligible gradient may be drowned by rounding, but not lost.
            matters = element > _NEGLIGIBLE * average or distance <= 1.05 * own
            if self._counts[key] <= _FEW:
                matters = math.isclose(distance, own, rel_tol=1e-4)
            moves = element * self._unit > self._eps.get(key, _DEFAULT_EPS)
            parameters[key] = min(distance / unit, _LARGEST) if matters and moves else 0.0
        outputs = max(map(_value_error, values, self._values), default=0.0)
        outputs = max(self.batch.ranks.all_gather(outputs))
        return Errors(min(math.hypot(*distances) / max(size, 1e-30), _LARGEST), parameters, outputs)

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
    return min(float((found - expected).norm()) / size, _LARGEST) if size else 0.0


def _true(result: PassResult, key: int) -> Tensor:
    """A leaf's dense, unscaled gradient, in a new tensor."""
    dense = _dense(result, key)
    return dense.to(torch.promote_types(dense.dtype, torch.float32), copy=True).div_(result.scale)


def _dense(result: PassResult, key: int) -> Tensor:
    gradient: Any = result.gradients[key][1]
    strided = autograd.local_shard(gradient).layout is torch.strided
    return gradients.stored(gradient) if strided else gradient.to_dense()


def _without_gradients(result: PassResult) -> PassResult:
    return dataclasses.replace(result, gradients={}, output=None)
