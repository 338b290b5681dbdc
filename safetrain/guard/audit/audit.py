"""Compares a finite batch with fp32, to promote what is wrong and demote what no longer is.

A difference alone proves nothing: in a chaotic network any rounding changes the gradient. So an
error is set against a control, which is fp32 with rounded weights. One far beyond that is promoted
away at any cost, and any other only if it has a local cause.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from safetrain.errors import SafetrainError
from safetrain.guard import gradients, messages
from safetrain.guard.audit import cure
from safetrain.guard.audit.comparison import MOSTLY_WRONG, Comparison, Trial
from safetrain.guard.audit.errors import Errors
from safetrain.guard.audit.measuring import Measured, Passes
from safetrain.guard.audit.observers import Census
from safetrain.guard.audit.recomputation import training_peak
from safetrain.guard.history import Audit, History
from safetrain.guard.passes import Batch
from safetrain.guard.repair import faults
from safetrain.guard.repair.locate import Site, quoted
from safetrain.guard.results import FP16_MAX, MARGIN, Failure, PassResult
from safetrain.guard.symptoms import is_alive
from safetrain.guard.verdict import Finding, Verdict
from safetrain.precision import plan
from safetrain.runtime import spare_memory
from safetrain.runtime.tensors import to_host

# An error that had no cure is looked into again once it has doubled, which bounds the searches by
# the logarithm of its growth.
_RENEWED = 2
_UNCHANGED = 1.1  # A sketch's estimate of an error is good to about a tenth.
_DEMOTION_TRIALS = 4  # All the places that are due together, and then three of them singly.


@dataclass
class Outcome:
    """What an audit has found. The first three fields are those of the loss's next record."""

    incurable: float
    error: float
    needs_evidence: bool
    findings: list[Finding] = field(default_factory=list)
    measured: Audit | None = None
    still_needed: list[str] = field(default_factory=list)  # Promotions that it has tried without.


def audit(batch: Batch, history: History, result: PassResult) -> Outcome:
    """``result`` is that of the latest pass, whose state must not have been undone yet."""
    run = _Audit(batch, history)
    try:
        with training_peak(batch.engine.device) as peak:
            run.outcome.findings = run.findings(Passes(batch, peak), result)
    except (torch.OutOfMemoryError, MemoryError):
        if batch.parallel.many:  # The other ranks are waiting in a collective.
            raise
        run.outcome.findings = run.skipped("ran out of memory")
    except Exception as error:
        is_fatal = isinstance(error, SafetrainError) or not is_alive(batch.engine.device)
        if batch.parallel.many or is_fatal:
            raise
        if batch.is_from_a_replay(error):
            run.outcome.findings = run.skipped(
                f"replays the batch, and that raised {quoted(error)}"
            )
        else:
            run.outcome.findings = [Finding(Verdict.NEEDS_FP32, cause=messages.own_error(error))]
    return run.outcome


class _Audit:
    def __init__(self, batch: Batch, history: History) -> None:
        self._batch, self._history, self._engine = batch, history, batch.engine
        record = history.record_of(batch)
        self.outcome = Outcome(record.incurable, record.error, record.needs_evidence)

    def findings(self, passes: Passes, result: PassResult) -> list[Finding]:
        batch, found = self._batch, passes.measure(result)
        if not batch.runs_hooks:  # It only stands in for a batch, so they are not kept.
            result.gradients.clear()
        if not batch.parallel.many:  # A rank that ran out of memory could not tell the others.
            try:
                return self._compare(passes, found)
            except torch.OutOfMemoryError as error:
                if not result.gradients:
                    raise
                spare_memory.free_failed_pass(error, self._engine.device)
        with gradients.on_host(result.gradients):
            return self._compare(passes, found)

    def skipped(self, why: str) -> list[Finding]:
        return [Finding(Verdict.UNAUDITED, cause=self._history.wording.unaudited(why))]

    def _compare(self, passes: Passes, found: Measured) -> list[Finding]:
        """A healthy batch takes one fp32 pass, which no more than ``SameMasks`` observes."""
        outcome, scale = self.outcome, found.result.scale
        comparison = Comparison(passes, evidence=outcome.needs_evidence or bool(self._due()))
        errors = comparison.errors(found) if comparison.reference.ok else None
        usual = max(1, _RENEWED * outcome.incurable)
        outcome.needs_evidence = errors is not None and errors.excess(comparison.tolerated) > usual
        if outcome.needs_evidence and not comparison.has_evidence:
            comparison = Comparison(passes, evidence=True)
            errors = comparison.errors(found) if comparison.reference.ok else None
        if errors is None:
            error = comparison.reference.error
            cause = f"raised {quoted(error)}" if error else "is not finite"
            return self.skipped(f"replays the batch in fp32, which {cause}")
        trial = Trial(found, errors)
        # So far it may be another dropout mask, a compiler's order, or a near tie.
        if errors.excess(comparison.tolerated) > usual:
            trial = comparison.fitting_trial(self._engine.plan, scale)
            # A trial is eager, so it may overflow where a fused kernel has not.
            if not trial.result.ok and (sites := faults.overflows(self._batch)[0]):
                return [Finding(Verdict.OVERFLOW, sites=sites)]
            if trial.result.failure is Failure.ERROR:
                return self.skipped("replays the batch in 16 bits, which raised an error")
            if trial.result.ok:  # What only the trial shows is its own luck, and harms no update.
                trial = trial._replace(errors=trial.errors.merged(errors, min))
        step, errors = self._history.step, trial.errors
        if self._batch.differentiates:
            outcome.measured = Audit(step, "gradient", errors.gradient)
        else:
            outcome.measured = Audit(step, "output", errors.outputs)
        if (excess := errors.excess(comparison.tolerated)) <= 1:
            outcome.error = outcome.incurable = 0.0
        elif excess <= _RENEWED * outcome.incurable:
            outcome.incurable = min(outcome.incurable, excess)
        elif findings := self._examine(comparison, trial, excess):
            if not (passes.recomputes and _is_misled_by_recomputation(comparison, excess)):
                return findings
            passes.recomputes, outcome.error, outcome.incurable = False, 0.0, 0.0
            return self._compare(passes, found)
        return self._demotions(comparison, trial.result.scale, excess)

    def _examine(self, comparison: Comparison, trial: Trial, excess: float) -> list[Finding]:
        """Nothing, if the error has no local cause and is rounding's usual noise."""
        batch, outcome, tolerated = self._batch, self.outcome, comparison.tolerated
        outcome.error = outcome.incurable = 0.0
        if comparison.trial(comparison.plan, 1.0).errors.excess(tolerated) > excess / _RENEWED:
            outcome.incurable = excess
            return self.skipped("needs a batch that repeats, and two replays of it in fp32 differ")
        if higher := _curing_scale(comparison, trial):
            return [Finding(Verdict.SCALE_TOO_LOW, higher)]
        errors, limits = trial.errors, comparison.explained(trial.errors)
        is_explained = errors.excess(limits) <= 1
        is_mostly_right = max(errors.gradient, errors.outputs) < MOSTLY_WRONG
        if not is_explained and (names := _no_longer_linear(batch, trial.result.scale)):
            return [Finding(Verdict.NOT_LINEAR, trial.result.scale, functions=names)]
        search = cure.Search(comparison, trial)
        found = search.local(with_cheapest=not (is_explained and is_mostly_right))
        if found is None and (
            is_explained or (is_mostly_right and comparison.is_noise(trial, limits))
        ):
            outcome.incurable = excess if excess > cure.GROSS else 0.0
            return []
        found = found or search.at_any_cost(limits)
        what, size = _worst(comparison, errors, tolerated)
        fault = f"the {self._engine.dtype} {what} differs from fp32's by {size:.0%}"
        # A kernel that refuses fp32 would refuse a whole model in fp32 too.
        may_widen = comparison.plan.places == batch.all_fp32().places
        if self._history.policy.on_overflow != "repair" or not (found or may_widen):
            outcome.error, outcome.incurable = size, excess
        if found is None:
            kind = Verdict.INCURABLE if outcome.incurable else Verdict.NEEDS_FP32
            return [Finding(kind, cause=f"{fault}, and no module is to blame", size=size)]
        findings = [Finding(Verdict.INACCURATE, found.scale, found.sites, what, size)]
        if not found.minimal:
            text = "the search for a cure reached its bound, so fewer modules might be enough"
            findings.append(Finding(Verdict.BOUNDED, cause=text))
        if outcome.error:
            findings.append(Finding(Verdict.INCURABLE, cause=f"{fault}, and stays so", size=size))
        return findings

    def _due(self) -> list[str]:
        """The promotions that have served their probation. Only training can show there is room."""
        history, promoted = self._history, self._engine.promoted * self._batch.differentiates
        probations = zip(promoted, map(history.probation, promoted), strict=True)
        return [name for name, each in probations if history.step - each.since >= each.wait]

    def _demotions(self, comparison: Comparison, scale: float, excess: float) -> list[Finding]:
        """Those that are due, and that this batch can do without."""
        engine, due = self._engine, {}
        for pattern in self._due():
            ran = plan.resolve(engine.tree, pattern) & set(comparison.costs)
            if len(ran - engine.plan_of(()).places) == 1:
                due[pattern] = next(iter(ran))
        released: list[str] = []
        groups = [list(due), *([pattern] for pattern in due if len(due) > 1)] if due else []
        for group in groups[:_DEMOTION_TRIALS]:
            without = engine.plan_of(x for x in engine.promoted if x not in released + group)
            census = Census(engine.tree, frozenset(map(due.__getitem__, group)))
            left = comparison.trial(without, scale, census).errors.excess(comparison.tolerated)
            largest = max(to_host(census.sizes), default=0.0)
            has_headroom = not self._batch.ranks.any(MARGIN * largest > FP16_MAX)
            # Far within the limit, so that it stays demoted, or else hardly worse than before.
            if has_headroom and left <= max(cure.CURED / 2, _UNCHANGED * excess):
                released += group
                if len(released) == len(due):
                    break
            elif len(group) == 1:
                self.outcome.still_needed += group
        sites = [Site(due[pattern]) for pattern in released]
        return [Finding(Verdict.HEADROOM, sites=sites)] if sites else []


def _is_misled_by_recomputation(comparison: Comparison, excess: float) -> bool:
    """A kernel may keep state that no repeated call restores, so a finding needs a plain pass."""
    with torch.autograd.graph.save_on_cpu():  # Nothing is recomputed under it.
        plain = comparison.trial(comparison.plan, 1.0)
    return plain.result.ok and plain.errors.excess(comparison.tolerated) > excess / _RENEWED


def _no_longer_linear(batch: Batch, scale: float) -> list[str]:
    """A custom function may add a gradient of its own only after a warm-up."""
    known = batch.engine.linear_functions
    linear = [name for name in known if known[name]] if batch.differentiates else []
    for name in linear:
        del known[name]
    return faults.not_linear(batch, scale) if linear else []


def _curing_scale(comparison: Comparison, trial: Trial) -> float | None:
    batch = comparison.batch
    if not (comparison.scale_may_rise and trial.result.ok):
        return None
    probe = comparison.trial(batch.engine.plan, trial.result.scale, probe=True).result
    # With room for the next batch, which may be larger.
    higher = min(batch.engine.policy.loss_scale.max, batch.highest_scale(probe) / 2)
    if higher <= trial.result.scale:
        return None
    errors = comparison.trial(batch.engine.plan, higher).errors
    return higher if errors.excess(comparison.tolerated) <= cure.CURED else None


def _worst(comparison: Comparison, errors: Errors, limits: Errors) -> tuple[str, float]:
    """What is wrong, and by how much."""
    if errors.gradient > limits.gradient:
        return "gradient", min(errors.gradient, 1e6)
    if errors.outputs > limits.outputs:
        return "output", errors.outputs
    key = max(errors.parameters, key=lambda key: errors.parameters[key] / limits.parameters[key])
    named = comparison.batch.engine.tree.named_parameters().items()
    name = next((name for name, parameter in named if id(parameter) == key), "an input")
    return f"gradient of {name}", errors.parameters[key]
