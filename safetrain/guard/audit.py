"""Compares a finite batch with fp32, to promote what is wrong and demote what no longer is.

A difference alone proves nothing: in a chaotic network any rounding changes the gradient. An error
counts as the fault of some places if moving them to fp32 removes it. Any other is reported.
"""

from __future__ import annotations

import torch

from safetrain.guard import cure, verdict
from safetrain.guard.comparison import Comparison, Errors, Trial, values_of
from safetrain.guard.history import History, Loss
from safetrain.guard.locate import Site, quoted
from safetrain.guard.passes import ROOMY, Batch, Failure, PassResult
from safetrain.guard.verdict import Finding, Verdict
from safetrain.precision import plan
from safetrain.runtime.tensors import to_host

_RENEWED = 2  # An error that had no cure is looked into again once it has grown this much.
_DEMOTION_TRIALS = 4


def audit(batch: Batch, history: History, result: PassResult) -> list[Finding]:
    """``result`` is that of the latest pass, whose state must not have been undone yet."""
    try:
        return _audit(batch, history, result)
    except (torch.OutOfMemoryError, MemoryError):
        if batch.parallel.many:  # The other ranks are waiting in a collective.
            raise
        return _skipped("ran out of memory")
    except Exception as error:
        if batch.parallel.many or not batch.is_from_a_replay(error):
            raise
        return _skipped(f"replays the batch, and that raised {quoted(error)}")


def _audit(batch: Batch, history: History, result: PassResult) -> list[Finding]:
    result = batch.with_outputs(result)
    loss, values = history.record_of(batch), values_of(batch, result)
    comparison = Comparison(batch)
    if not comparison.reference.ok:
        error = comparison.reference.error
        cause = f"raised {quoted(error)}" if error else "is not finite"
        return _skipped(f"replays the batch in fp32, which {cause}")
    excess = comparison.excess(comparison.errors(result, values))
    if excess > 1:  # So far it may be another dropout mask, a compiler's order, or a near tie.
        trial = comparison.fitting_trial(batch.engine.plan, result.scale)
        # A trial is eager, so it may overflow where a fused kernel has not. That is cured first.
        if not trial.result.ok and (sites := verdict.overflows(batch)[0]):
            return [Finding(Verdict.OVERFLOW, sites=sites)]
        if trial.result.failure is Failure.ERROR:
            return _skipped("replays the batch in 16 bits, which raised an error")
        if (excess := comparison.excess(trial.errors)) > 1:
            return _examine_error(comparison, history, loss, trial)
    loss.error = loss.incurable = 0.0
    return _with_headroom(comparison, history, result.scale, excess)


def _examine_error(
    comparison: Comparison, history: History, loss: Loss, trial: Trial
) -> list[Finding]:
    batch, excess = comparison.batch, comparison.excess(trial.errors)
    what, size = _worst(comparison, trial.errors)
    if excess <= _RENEWED * loss.incurable:
        loss.error = size
        return _with_headroom(comparison, history, trial.result.scale, excess)
    if comparison.excess(comparison.trial(comparison.plan, 1.0).errors) > excess / _RENEWED:
        loss.incurable = excess
        return _skipped("needs a batch that repeats, and two replays of it in fp32 differ")
    if higher := _curing_scale(comparison, history, trial):
        return [Finding(Verdict.SCALE_TOO_LOW, higher)]
    findings, errors = [], trial.errors
    if found := cure.find(comparison, history, trial):
        findings.append(Finding(Verdict.INACCURATE, found.scale, found.sites, what, size))
        if not found.minimal:
            text = "the search for a cure reached its bound, so fewer places might have been enough"
            findings.append(Finding(Verdict.BOUNDED, cause=text))
        errors = found.errors if history.policy.on_overflow == "repair" else errors
    loss.error = loss.incurable = 0.0
    if (left := comparison.excess(errors)) > 1:
        what, loss.error = _worst(comparison, errors)
        loss.incurable = left
        text = (
            f"the {batch.engine.dtype} {what} differs from fp32's by {loss.error:.0%}, and no few "
            "places in fp32 cure that. It is harmless in a deep network early in training; if the "
            f"result suffers, try {'precision=fp16 or ' * (not history.scales)}fp32_modules"
        )
        findings.append(Finding(Verdict.INCURABLE, cause=text, size=loss.error))
    return findings


def _curing_scale(comparison: Comparison, history: History, trial: Trial) -> float | None:
    limits, batch = history.policy.loss_scale, comparison.batch
    if not (history.scales and limits.dynamic and batch.differentiates and trial.result.ok):
        return None
    higher = min(limits.max, batch.highest_scale(trial.result) / 2)  # The next may be larger.
    if higher <= trial.result.scale:
        return None
    errors = comparison.trial(batch.engine.plan, higher).errors
    return higher if comparison.excess(errors) <= cure.CURED else None


def _with_headroom(
    comparison: Comparison, history: History, scale: float, excess: float
) -> list[Finding]:
    """The promoted places that have served their probation, and that this batch can do without."""
    batch, engine = comparison.batch, comparison.batch.engine
    if not batch.differentiates:  # It cannot show that a gradient has room.
        return []
    ran = {step.place for step in comparison.sampler.steps.values()}
    ran = set().union(*batch.ranks.all_gather(ran))
    configured = engine.plan_of(()).places
    due = {}
    for pattern in engine.promoted:
        probation, places = history.probation(pattern), plan.resolve(engine.tree, pattern)
        if history.step - probation.since >= probation.wait and len(places & ran - configured) == 1:
            due[pattern] = next(iter(places & ran))
    released: list[str] = []
    groups = [list(due), *([pattern] for pattern in due if len(due) > 1)] if due else []
    for group in groups[:_DEMOTION_TRIALS]:
        without = engine.plan_of(each for each in engine.promoted if each not in released + group)
        trial = comparison.trial(without, scale, frozenset(map(due.__getitem__, group)))
        crowded = batch.ranks.any(max(to_host(trial.sampler.sizes), default=0.0) > ROOMY)
        if not crowded and comparison.excess(trial.errors) <= max(cure.CURED / 2, 1.1 * excess):
            released += group
            if len(released) == len(due):
                break
        elif len(group) == 1:
            history.probation(group[0]).since = history.step
    sites = [Site(due[pattern]) for pattern in released]
    return [Finding(Verdict.HEADROOM, sites=sites)] if sites else []


def _worst(comparison: Comparison, errors: Errors) -> tuple[str, float]:
    """What is wrong, and by how much."""
    if errors.gradient > comparison.tolerance:
        return "gradient", min(errors.gradient, 1e6)
    if errors.outputs > comparison.tolerance:
        return "output", errors.outputs
    key = max(errors.parameters, key=errors.parameters.__getitem__)
    named = comparison.batch.engine.tree.named_parameters().items()
    name = next((name for name, parameter in named if id(parameter) == key), "an input")
    return f"gradient of {name}", errors.parameters[key]


def _skipped(why: str) -> list[Finding]:
    text = f"the comparison with fp32 {why}; precision.audit_every=0 turns it off"
    return [Finding(Verdict.UNAUDITED, cause=text)]
