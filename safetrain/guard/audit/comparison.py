"""One batch in fp32, and how far 16-bit passes of it are from that."""

from __future__ import annotations

import functools
import traceback
from collections import Counter, defaultdict
from typing import NamedTuple

from torch import nn

from safetrain.guard.audit.errors import LARGEST, Baseline, Errors
from safetrain.guard.audit.measuring import Measured, Passes
from safetrain.guard.audit.observers import (
    Census,
    Decisions,
    Noise,
    RoundedWeights,
    SameDecisions,
    SameMasks,
)
from safetrain.guard.results import Failure, PassResult
from safetrain.precision.mode import Observer
from safetrain.precision.plan import Plan

# The relative error that is let pass, of the whole gradient or of an output: about three times
# what healthy models show. See docs/real-models.md.
TOLERANCE = {"fp16": 0.05, "bf16": 0.12}
# Adam gives each parameter a say however small its gradient, so none may be mostly wrong.
MOSTLY_WRONG = 0.5
# A 16-bit pass also rounds each layer's inputs and results. In timm's networks that gives about
# twice the error of rounded weights alone, so a control rounds four times as coarsely. Its grid is
# an odd one, or weights from a 16-bit checkpoint would round to themselves.
_CONTROLS = 17**0.5, 15**0.5, 19**0.5
# Such weights do round to themselves, also after the first updates, which 16 bits therefore lack
# for a while. Those all point one way, so only the dtype's own grid shows what that does.
_OWN_GRID = 1.0
_EXPLAINED = 1.5  # Times a control's error.
_KERNEL_SEARCHES = 4  # Kinds of module that may turn out to refuse fp32.


class Trial(NamedTuple):
    measured: Measured
    errors: Errors

    @property
    def result(self) -> PassResult:
        return self.measured.result


class Comparison:
    """Runs the fp32 pass, which is ``reference``.

    With ``evidence``, that also records what it takes to tell an error from chance, and to cure it.
    """

    def __init__(self, passes: Passes, *, evidence: bool) -> None:
        self._passes, self.has_evidence = passes, evidence
        self.batch = batch = passes.batch
        self.tolerance = TOLERANCE[batch.engine.dtype]
        scales = batch.engine.dtype == "fp16" and batch.differentiates
        self.scale_may_rise = scales and batch.engine.policy.loss_scale.dynamic
        self._census, self._decisions, noise = Census(batch.engine.tree), Decisions(), Noise()
        observers = [self._census, SameMasks(), self._decisions, noise]
        self.plan = batch.all_fp32()
        for _ in range(_KERNEL_SEARCHES):
            expected = passes.run(self.plan, 1.0, *observers if evidence else [SameMasks()])
            self.reference = expected.result
            if not (refusing := self._refusing(self.reference)) & self.plan.places:
                break
            self.plan = Plan.of(batch.engine.tree, self.plan.places - refusing)
        self._noise = noise.norms if evidence else {}
        # Ranks must list the same leaves, so there only the modules' own count.
        others = () if batch.parallel.many else expected.gradients
        self._keys = list(dict.fromkeys([*batch.engine.tree.parameters, *others]))
        self.errors = Baseline(batch, expected, self._keys, self._noise).errors
        each = dict.fromkeys(self._keys, MOSTLY_WRONG)
        self.tolerated = Errors(self.tolerance, each, self.tolerance)

    def trial(self, plan: Plan, scale: float, *more: Observer, probe: bool = False) -> Trial:
        found = self._passes.run(plan, scale, *more, SameMasks(), self._same_decisions, probe=probe)
        return Trial(found, self.errors(found))

    def explained(self, errors: Errors) -> Errors:
        """The limits within which rounding explains an error.

        A control's error may be small by chance, so there are more while ``errors`` exceed them.
        """
        limits = self.tolerated
        for coarseness in (_CONTROLS[0], _OWN_GRID, *_CONTROLS[1:]):
            control = self.trial(self.plan, 1.0, RoundedWeights(coarseness))
            if not control.result.ok:
                break
            gradient, parameters, outputs = control.errors
            # Where rounding alone scrambles a gradient, its error says nothing more.
            gradient = _EXPLAINED * gradient if gradient < MOSTLY_WRONG else LARGEST
            each = {key: max(gradient, _EXPLAINED * error) for key, error in parameters.items()}
            limits = limits.merged(Errors(gradient, each, _EXPLAINED * outputs), max)
            if errors.excess(limits) <= 1:
                break
        return limits

    def is_noise(self, faulty: Trial, limits: Errors) -> bool:
        """Whether the gradient's errors beyond ``limits`` change with the luck of the rounding.

        On a control's weights, every 16-bit activation is rounded another way. Noise, which steps
        average out, puts two such passes further from each other than either is from fp32, by a
        factor of sqrt(2). A bias, such as an underflow or a rounded table of angles, is in both.
        """
        baseline = Baseline(self.batch, faulty.measured, self._keys, self._noise)
        plan, scale = self.batch.engine.plan, faulty.result.scale
        for coarseness in _CONTROLS:
            other = self.trial(plan, scale, RoundedWeights(coarseness))
            if not other.result.ok:
                break
            # No later step makes up for an output.
            limits = limits.merged(baseline.errors(other.measured)._replace(outputs=0.0), max)
            if faulty.errors.excess(limits) <= 1:
                return True
        return False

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
