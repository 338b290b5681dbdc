"""Repairs for passes that are finite but wrong: gradients that underflow, and audit mismatches."""

from __future__ import annotations

import math

import torch

from safetrain.guard import repair, search
from safetrain.guard.audit import Audit, Trial
from safetrain.guard.batch import Batch, Outcome
from safetrain.guard.ledger import Ledger
from safetrain.guard.locate import Site
from safetrain.precision.places import Placement

# A scaled gradient whose whole norm is below _FAINT has many elements below fp16's range.
_FAINT, _COMFORTABLE = 2.0**-2, 2.0**10
_BLIND_RAISE = 2.0**24  # For a gradient that has vanished altogether.
_CURED = 0.6  # As a share of the allowed error, so that a cure is not a near miss.


def expose_overflow(batch: Batch, ledger: Ledger, outcome: Outcome) -> Outcome:
    """Look for an overflow that a division, or the user's own test for NaN, has hidden."""
    backoff = ledger.backoffs["hidden"]
    if (outcome.norm and not outcome.may_hide_overflow) or backoff.waits():
        return outcome
    sites = repair.overflows(batch)
    backoff.searched(found=bool(sites))  # If not, fp32 has that inf or zero too.
    if sites and not repair.promote_or_drop(batch, ledger, sites):
        return Outcome(outcome.scale, result=outcome.result)
    outcome = batch.run(outcome.scale)
    return outcome if outcome.ok else repair.recover(batch, ledger, outcome)


def raise_faint_scale(batch: Batch, ledger: Ledger, outcome: Outcome) -> Outcome:
    """Replay at a higher scale if the gradient is so small that it has probably underflowed."""
    counters, limits = ledger.counters, ledger.policy.loss_scale
    if not is_faint(outcome, ledger):
        counters.faint_in_a_row = 0
        return outcome
    backoff = ledger.backoffs["faint"]
    if backoff.waits():
        return outcome
    scale = outcome.scale
    while outcome.ok and is_faint(outcome, ledger):
        factor = _power_of_two(_COMFORTABLE / outcome.norm) if outcome.norm else _BLIND_RAISE
        outcome = batch.run(min(limits.max, outcome.scale * factor))
    found = outcome.ok and outcome.norm > 0  # If not, there is no room above, or a true zero.
    backoff.searched(found=found)
    if not found:
        return outcome if outcome.ok else batch.run(scale)
    counters.faint_in_a_row += 1
    # One faint loss among several must not raise the scale that the others overflow at.
    if counters.faint_in_a_row > 1 or not ledger.batches:
        ledger.rescale(outcome.scale, "gradients underflowed")
    return outcome


def is_faint(outcome: Outcome, ledger: Ledger) -> bool:
    """Whether the gradient is very small, and the scale may rise."""
    limits = ledger.policy.loss_scale
    return ledger.scales and limits.dynamic and outcome.norm < _FAINT and outcome.scale < limits.max


def audit(batch: Batch, ledger: Ledger, scale: float) -> float:
    """Compare with fp32 and cure a mismatch. Returns the scale at which to run the batch."""
    try:
        return _audit(batch, ledger, scale)
    except (torch.OutOfMemoryError, MemoryError):
        if batch.ranks.many:  # The other ranks are waiting in a collective.
            raise
    ledger.record(
        "audit_skipped",
        "the comparison with fp32 ran out of memory; precision.audit_every=0 turns it off",
    )
    return scale


def _audit(batch: Batch, ledger: Ledger, scale: float) -> float:
    yardstick = Audit(batch)
    if not yardstick.reference.ok:
        if "memory" in str(yardstick.reference.error):  # The CPU allocator has no error class.
            raise MemoryError
        return scale
    trial, placement = _finite_trial(yardstick, ledger, scale)
    if not trial.outcome.ok or yardstick.excess(trial) <= 1:
        return scale
    if not _repeats(yardstick, trial.outcome.scale, placement):
        return scale
    error = yardstick.relative_error(trial)
    del trial
    if higher := _curing_scale(yardstick, ledger, scale):
        ledger.rescale(higher, "gradients underflowed")
        return higher
    text = f"the {ledger.policy.dtype} gradient differs from fp32's by {error:.0%}"
    ledger.record("audit", f"{text}; looking for the place", Site("", magnitude=error))
    return _promote(yardstick, ledger, scale, f"made the gradient {error:.0%} wrong")


def _finite_trial(yardstick: Audit, ledger: Ledger, scale: float) -> tuple[Trial, Placement]:
    """A 16-bit trial to judge. It is eager, so it may overflow where a fused kernel has not."""
    engine = yardstick.batch.engine
    trial, placement = yardstick.trial(scale), engine.placement
    if not trial.outcome.forward_ok:
        placement = engine.placement_with(site.place for site in repair.overflows(yardstick.batch))
        trial = yardstick.trial(scale, placement)
    if trial.outcome.forward_ok and not trial.outcome.ok and ledger.scales:
        floor = ledger.policy.loss_scale.min
        lower = search.highest_scale(
            lambda each: yardstick.trial(each, placement).outcome.ok, floor, scale
        )
        trial = yardstick.trial(lower, placement) if lower else trial
    return trial, placement


def _repeats(yardstick: Audit, scale: float, placement: Placement) -> bool:
    """A sample that rounding has flipped is chance, and does not flip under another seed."""
    if not yardstick.draws:
        return True
    second = Audit(yardstick.batch, reseeded=True)
    return second.reference.ok and second.excess(second.trial(scale, placement)) > 1


def _curing_scale(yardstick: Audit, ledger: Ledger, scale: float) -> float | None:
    limits = ledger.policy.loss_scale
    if not (ledger.scales and limits.dynamic):
        return None
    highest = search.highest_scale(
        lambda each: yardstick.trial(each).outcome.ok, scale, 2 * limits.max
    )
    if highest is None or highest <= scale:
        return None
    higher = max(scale, highest / 2)  # The next batch may be a little larger.
    return higher if yardstick.excess(yardstick.trial(higher)) <= _CURED else None


def _promote(yardstick: Audit, ledger: Ledger, scale: float, what: str) -> float:
    batch, engine = yardstick.batch, yardstick.batch.engine
    limits = ledger.policy.loss_scale
    # If one place's huge gradient has pushed the scale down, that place is the one to promote.
    comfortable = _power_of_two(2.0**4 / (yardstick.typical_size() or 1))
    trial_scale = scale
    if ledger.scales and limits.dynamic:
        trial_scale = max(scale, min(limits.init, comfortable))

    def cures(places: list[str]) -> bool:
        placement = engine.placement_with(places)
        trial = yardstick.trial(trial_scale, placement)
        if trial.outcome.forward_ok and not trial.outcome.ok and ledger.scales:
            # A cure may bring back a gradient that is too large for the present scale.
            trial = yardstick.trial(min(trial_scale / 16, 16 * comfortable), placement)
        return yardstick.excess(trial) <= _CURED

    swallowed = repair.overflows(batch)  # An inf that a sigmoid or a division has hidden.
    if swallowed and cures([site.place for site in swallowed]):
        promoted = ledger.overflowed(swallowed)
    elif cures(engine.half_places()):
        places = search.smallest_cure(cures, search.cheapest_first(engine))
        words = f"{what} in {ledger.policy.dtype}"
        promoted = ledger.overflowed(repair.sites_of(batch, places), words)
    else:
        ledger.record(
            "audit",
            "no place in fp32 cures that difference. Does a hook or a custom backward function "
            "depend on the gradient's size? It sees it scaled, which precision=bf16 avoids",
        )
        return scale
    if promoted and trial_scale > scale:
        ledger.rescale(trial_scale, "gradients underflowed")
    return trial_scale if promoted else scale


def _power_of_two(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))
