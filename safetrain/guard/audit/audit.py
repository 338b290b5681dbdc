"""Compares a finite batch with fp32, to promote what is wrong and demote what no longer is.

A difference alone proves nothing: in a chaotic network any rounding changes the gradient. So an
error is set against a control, which is fp32 with rounded weights. One far beyond that is promoted
away at any cost, and any other only if it has a local cause.
"""

from __future__ import annotations

import torch

from safetrain.errors import SafetrainError
from safetrain.guard import messages
from safetrain.guard.audit import cure
from safetrain.guard.audit.comparison import MOSTLY_WRONG, Comparison, Errors, Trial, values_of
from safetrain.guard.audit.observers import Census
from safetrain.guard.history import Audit, History, Loss
from safetrain.guard.passes import ROOMY, Batch, Failure, PassResult, is_alive
from safetrain.guard.repair import faults
from safetrain.guard.repair.locate import Site, quoted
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
        return _skipped(history, "ran out of memory")
    except Exception as error:
        if (
            batch.parallel.many
            or isinstance(error, SafetrainError)
            or not is_alive(batch.engine.device)
        ):
            raise
        if not batch.is_from_a_replay(error):
            return [Finding(Verdict.NEEDS_FP32, cause=messages.own_error(error))]
        return _skipped(history, f"replays the batch, and that raised {quoted(error)}")


def _audit(batch: Batch, history: History, result: PassResult) -> list[Finding]:
    result = batch.with_outputs(result)
    loss, values = history.record_of(batch), values_of(batch, result)
    comparison = Comparison(batch)
    if not comparison.reference.ok:
        error = comparison.reference.error
        cause = f"raised {quoted(error)}" if error else "is not finite"
        return _skipped(history, f"replays the batch in fp32, which {cause}")
    errors = comparison.errors(result, values)
    excess = errors.excess(comparison.tolerated)
    if excess > 1:  # So far it may be another dropout mask, a compiler's order, or a near tie.
        trial = comparison.fitting_trial(batch.engine.plan, result.scale)
        # A trial is eager, so it may overflow where a fused kernel has not. That is cured first.
        if not trial.result.ok and (sites := faults.overflows(batch)[0]):
            return [Finding(Verdict.OVERFLOW, sites=sites)]
        if trial.result.failure is Failure.ERROR:
            return _skipped(history, "replays the batch in 16 bits, which raised an error")
        errors, excess = trial.errors, trial.errors.excess(comparison.tolerated)
    _note(history, batch, errors)
    if excess > 1:
        return _examine_error(comparison, history, loss, trial)
    loss.error = loss.incurable = 0.0
    return _with_headroom(comparison, history, result.scale, excess)


def _examine_error(
    comparison: Comparison, history: History, loss: Loss, trial: Trial
) -> list[Finding]:
    tolerated = comparison.tolerated
    excess = trial.errors.excess(tolerated)
    if excess <= _RENEWED * loss.incurable:
        loss.incurable = min(loss.incurable, excess)
        return _with_headroom(comparison, history, trial.result.scale, excess)
    loss.error = loss.incurable = 0.0
    if comparison.trial(comparison.plan, 1.0).errors.excess(tolerated) > excess / _RENEWED:
        loss.incurable = excess
        return _skipped(history, "needs a batch that repeats, and two replays of it in fp32 differ")
    if higher := _curing_scale(comparison, trial):
        return [Finding(Verdict.SCALE_TOO_LOW, higher)]
    limits = comparison.explained(trial.errors)
    is_explained = trial.errors.excess(limits) <= 1
    is_bearable = is_explained and max(trial.errors.gradient, trial.errors.outputs) < MOSTLY_WRONG
    if not is_explained and (names := _no_longer_linear(comparison.batch, trial.result.scale)):
        return [Finding(Verdict.NOT_LINEAR, trial.result.scale, functions=names)]
    found = cure.find_local(comparison, trial, [] if is_bearable else cure.negligible(comparison))
    if is_explained and found is None:
        loss.incurable = excess if excess > cure.GROSS else 0.0
        return _with_headroom(comparison, history, trial.result.scale, excess)
    found = found or cure.find(comparison, trial, cure.candidates(comparison), limits)
    what, size = _worst(comparison, trial.errors, tolerated)
    fault = f"the {comparison.batch.engine.dtype} {what} differs from fp32's by {size:.0%}"
    # A kernel that refuses fp32 would refuse a whole model in fp32 too.
    may_widen = comparison.plan.places == comparison.batch.all_fp32().places
    if history.policy.on_overflow != "repair" or not (found or may_widen):
        loss.error, loss.incurable = size, excess
    if found is None:
        text = f"{fault}, and no module is to blame"
        kind = Verdict.INCURABLE if loss.incurable else Verdict.NEEDS_FP32
        return [Finding(kind, cause=text, size=size)]
    findings = [Finding(Verdict.INACCURATE, found.scale, found.sites, what, size)]
    if not found.minimal:
        text = "the search for a cure reached its bound, so fewer modules might be enough"
        findings.append(Finding(Verdict.BOUNDED, cause=text))
    if loss.error:
        findings.append(Finding(Verdict.INCURABLE, cause=f"{fault}, and stays so", size=size))
    return findings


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
    # With room for the next batch, which may be larger.
    higher = min(batch.engine.policy.loss_scale.max, batch.highest_scale(trial.result) / 2)
    if higher <= trial.result.scale:
        return None
    errors = comparison.trial(batch.engine.plan, higher).errors
    return higher if errors.excess(comparison.tolerated) <= cure.CURED else None


def _with_headroom(
    comparison: Comparison, history: History, scale: float, excess: float
) -> list[Finding]:
    """The promoted places that have served their probation, and that this batch can do without."""
    batch, engine = comparison.batch, comparison.batch.engine
    if not (batch.differentiates and engine.promoted):  # Only training can show that there is room.
        return []
    ran = set(comparison.costs)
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
        census = Census(engine.tree, frozenset(map(due.__getitem__, group)))
        left = comparison.trial(without, scale, census).errors.excess(comparison.tolerated)
        crowded = batch.ranks.any(max(to_host(census.sizes), default=0.0) > ROOMY)
        if not crowded and left <= max(cure.CURED / 2, 1.1 * excess):
            released += group
            if len(released) == len(due):
                break
        elif len(group) == 1:
            history.probation(group[0]).since = history.step
    sites = [Site(due[pattern]) for pattern in released]
    return [Finding(Verdict.HEADROOM, sites=sites)] if sites else []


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


def _skipped(history: History, why: str) -> list[Finding]:
    return [Finding(Verdict.UNAUDITED, cause=history.wording.unaudited(why))]


def _note(history: History, batch: Batch, errors: Errors) -> None:
    """Once the model trains, an evaluation's audit does not hide that of its gradient."""
    if batch.differentiates:
        history.latest_audit = Audit(history.step, "gradient", errors.gradient)
    elif history.latest_audit is None or history.latest_audit.subject == "output":
        history.latest_audit = Audit(history.step, "output", errors.outputs)
