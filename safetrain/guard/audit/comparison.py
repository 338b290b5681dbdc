"""One batch in fp32, and how far 16-bit passes of it are from that."""

from __future__ import annotations

import functools
import math
import sys
import traceback
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch import Tensor, nn

from safetrain.compat import modes, operators
from safetrain.guard.audit import sketches
from safetrain.guard.audit.measuring import Measured, Passes, joined, norms_of
from safetrain.guard.audit.observers import (
    Census,
    Decisions,
    Noise,
    RoundedWeights,
    SameDecisions,
    SameMasks,
)
from safetrain.guard.passes import Failure, PassResult
from safetrain.precision.mode import Observer
from safetrain.precision.plan import Plan
from safetrain.runtime.tensors import is_mask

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
    result: PassResult
    errors: Errors


class Comparison:
    """Runs the fp32 pass, which is ``reference``.

    With ``evidence``, that also records what it takes to tell an error from chance, and to cure it.
    """

    def __init__(self, passes: Passes, *, evidence: bool) -> None:
        self._passes, self.has_evidence = passes, evidence
        self.batch = batch = passes.batch
        self.tolerance, self._unit = TOLERANCE[batch.engine.dtype], batch.unit()
        scales = batch.engine.dtype == "fp16" and batch.differentiates
        self.scale_may_rise = scales and batch.engine.policy.loss_scale.dynamic
        self._census, self._decisions, noise = Census(batch.engine.tree), Decisions(), Noise()
        observers = [self._census, SameMasks(), self._decisions, noise]
        self.plan = batch.all_fp32()
        for _ in range(_KERNEL_SEARCHES):
            self._expected = passes.run(self.plan, 1.0, *observers if evidence else [SameMasks()])
            self.reference = self._expected.result
            if not (refusing := self._refusing(self.reference)) & self.plan.places:
                break
            self.plan = Plan.of(batch.engine.tree, self.plan.places - refusing)
        self._noise = noise.norms if evidence else {}
        # Ranks must list the same leaves, so there only the modules' own count.
        others = () if batch.parallel.many else self._expected.gradients
        self._keys = list(dict.fromkeys([*batch.engine.tree.parameters, *others]))
        each = dict.fromkeys(self._keys, MOSTLY_WRONG)
        self.tolerated = Errors(self.tolerance, each, self.tolerance)

    def trial(self, plan: Plan, scale: float, *more: Observer, probe: bool = False) -> Trial:
        found = self._passes.run(plan, scale, *more, SameMasks(), self._same_decisions, probe=probe)
        return Trial(found.result, self.errors(found))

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

    def fitting_trial(self, plan: Plan, scale: float, *, probe: bool = False) -> Trial:
        """A trial, at a lower scale if its gradients overflow."""
        trial, engine = self.trial(plan, scale, probe=probe), self.batch.engine
        if trial.result.failure is Failure.BACKWARD and engine.dtype == "fp16":
            lower = self.batch.settled_scale(plan, scale, engine.policy.loss_scale.min)
            return self.trial(plan, lower, probe=probe) if lower else trial
        return trial

    def errors(self, found: Measured) -> Errors:
        """It takes one read of the device."""
        if not found.result.ok:
            return FAILED
        with modes.without_torch_function(), modes.without_autocast():
            table = [self._row(key, found) for key in self._keys]
            table.append([_value_error(found.values, self._expected.values)])
        read = iter(norms_of([each for row in table for each in row if each is not None]))
        *rows, (outputs,) = ([0.0 if x is None else next(read) for x in row] for row in table)
        outputs = max(self.batch.ranks.all_gather(outputs))
        return Errors(*self._gradient_errors(self._totals(rows, found)), outputs)

    def _row(self, key: int, found: Measured) -> list[Tensor | None]:
        """Tensors with the norms of a gradient's error, itself, fp32's, and its noise's parts."""
        expected, own = self._expected.gradients.get(key), found.gradients.get(key)
        if own is None and key not in self.batch.engine.tree.parameters:
            expected = None  # The function makes this leaf anew each time.
        error = None
        if own is not None and expected is not None:
            difference = expected.values.sub(own.values, alpha=1 / found.result.scale)
            error = torch.linalg.vector_norm(difference)
        norms = (None if each is None else each.same_norm for each in (own, expected))
        return [error, *norms, *self._noise.get(key, ())]

    def _totals(self, rows: list[list[float]], found: Measured) -> list[_Gradient]:
        """Of all ranks."""
        squares: list[float] = []
        for key, (projected, own, size, *noise) in zip(self._keys, rows, strict=True):
            error = sketches.distance(projected, own / found.result.scale, size)
            expected = self._expected.gradients.get(key)
            count = 0 if expected is None else expected.size
            squares += [error**2, size**2, math.hypot(*noise) ** 2, count]
        totals, ranks = iter(self.batch.ranks.sum(squares)), self.batch.ranks.size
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
            matters = element > _NEGLIGIBLE * average or distance <= (1 + TOLERANCE["fp16"]) * size
            if count <= _FEW:
                matters = math.isclose(distance, size, rel_tol=_NEGLIGIBLE)
            moves = element * self._unit > self._eps.get(key, _DEFAULT_EPS)
            parameters[key] = min(distance / unit, _LARGEST) if matters and moves else 0.0
        distance = math.hypot(*(each.distance for each in found))
        return min(distance / max(whole, sys.float_info.min), _LARGEST), parameters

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


class _Gradient(NamedTuple):
    """A leaf's."""

    distance: float  # From fp32's.
    size: float  # The norm of fp32's.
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
    return (torch.stack(distances) / units).where(units > 0, 0).amax().clamp(max=_LARGEST).float()
