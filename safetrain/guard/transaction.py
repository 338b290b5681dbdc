"""One call of ``backward(fn)``: run the batch, repair what fails, and accept or drop it."""

from __future__ import annotations

from safetrain.guard import finite_errors, repair
from safetrain.guard.batch import Batch, Outcome
from safetrain.guard.ledger import Ledger
from safetrain.precision import torch_private


def settle(batch: Batch, ledger: Ledger) -> Outcome:
    """The accepted outcome. If it is not ``ok``, or on an error, nothing has changed."""
    try:
        outcome = _settle(batch, ledger)
        if outcome.ok:
            accept(batch, ledger, outcome)
        return outcome
    finally:
        batch.undo()


def accept(batch: Batch, ledger: Ledger, outcome: Outcome) -> None:
    batch.accept(outcome)
    ledger.batches[batch.reach(outcome)] += 1
    ledger.counters.dropped_in_a_row = 0
    ledger.count(outcome.tally)
    if ledger.scales and outcome.scale >= ledger.scale:
        ledger.loss_scale.succeeded()


def _settle(batch: Batch, ledger: Ledger) -> Outcome:
    scale, events = ledger.scale, ledger.log.counts.total()
    batch.tallies = ledger.tallies
    outcome = batch.run(scale)
    if not outcome.ok:
        outcome = repair.recover(batch, ledger, outcome)
    if outcome.ok and batch.engine.mixed:
        outcome = finite_errors.expose_overflow(batch, ledger, outcome)
    if not (outcome.ok and batch.engine.mixed):
        return outcome
    # A repair beyond one halving of the scale may have harmed the rest.
    repaired = batch.passes > 2 and ledger.log.counts.total() > events
    outcome = finite_errors.raise_faint_scale(batch, ledger, outcome)
    every, number = ledger.policy.audit_every, ledger.batches[batch.reach(outcome)]
    if every and (repaired or number % every == 0):
        scale = outcome.scale
        del outcome  # The audit needs the memory.
        scale = finite_errors.audit(batch, ledger, scale)
        outcome = batch.run(scale)
    if outcome.ok and _needs_census(batch, ledger, outcome):
        tally = batch.trial(None).tally
        outcome = batch.run(outcome.scale)
        outcome.tally = tally
    if not outcome.ok:
        outcome = repair.recover(batch, ledger, outcome)
    ledger.counters.replayed += outcome.ok and ledger.log.counts.total() > events
    return outcome


def _needs_census(batch: Batch, ledger: Ledger, outcome: Outcome) -> bool:
    """Compiled code is not tallied, so one eager pass counts it, at first and after a promotion."""
    untallied = not (ledger.tally.total or outcome.tally.total) and torch_private.compiler_loaded()
    return (batch.passes > 1 or not ledger.batches) and batch.ranks.any(untallied)
