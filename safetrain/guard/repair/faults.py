"""Finds out what is wrong with a pass, running the batch again where its result cannot tell.

Every rank takes every branch together: each test is of a result that the ranks agree on.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from safetrain.compat import compiler, distributions
from safetrain.guard import backward_code, gradients, messages
from safetrain.guard.backoff import Backoff
from safetrain.guard.history import History
from safetrain.guard.passes import Batch
from safetrain.guard.repair import search
from safetrain.guard.repair.locate import Finder, Site, quoted
from safetrain.guard.repair.tracer import Tracer
from safetrain.guard.results import Failure, PassResult
from safetrain.guard.verdict import Finding, Verdict, is_faint

# The norm that a faint gradient is raised to. No element is larger, and activations' gradients
# may be 64 times that before they overflow.
_TARGET_NORM = 2.0**10
_UNDERFLOW = 2.0**-24  # fp16's smallest number. A gradient that has vanished was below it.


def examine(batch: Batch, history: History, result: PassResult, tried: set[Verdict]) -> Finding:
    """``tried`` are this batch's earlier verdicts."""
    if result.ok:
        return _examine_finite(batch, history, result, tried)
    engine = batch.engine
    result.gradients.clear()  # The trials need their memory.
    if result.failure is Failure.BACKWARD and history.scales and batch.retries:
        floor = history.policy.loss_scale.min
        if lower := batch.settled_scale(engine.plan, result.scale, floor):
            return Finding(Verdict.SCALE_TOO_HIGH, lower)
    if not batch.can_widen():
        if result.error is not None:
            return Finding(Verdict.ERROR)
        what = "gradient" if result.forward_ok else "loss"
        return Finding(Verdict.BAD_BATCH, cause=f"its {what} is not finite. {batch.why_no_replay}")
    sites, repaired = overflows(batch, is_first=not tried) if engine.mixed else ([], False)
    if batch.is_evaluation:  # It is never dropped, so its data need not be told from its code.
        return Finding(Verdict.OVERFLOW if sites else Verdict.UNEXPLAINED, sites=sites)
    if sites and repaired:
        return Finding(Verdict.OVERFLOW, sites=sites)
    tracer = Tracer(engine.tree)
    reference = batch.trial(batch.all_fp32(), tracer, scale=1.0, backward=batch.differentiates)
    # An error in fp32 alone comes from a kernel that needs 16 bits, and says nothing of the data.
    refused = reference.failure is Failure.ERROR and result.failure is not Failure.ERROR
    if not (reference.ok or refused):
        return _blame_batch(batch, reference, tracer)
    if sites := sites or _culprits(batch, history, result, tracer):
        return Finding(Verdict.OVERFLOW, sites=sites)
    if batch.ranks.any(compiler.is_compiler_error(result.error)):
        return Finding(Verdict.ERROR)  # It would never compile.
    return Finding(Verdict.UNEXPLAINED)


def _examine_finite(
    batch: Batch, history: History, result: PassResult, tried: set[Verdict]
) -> Finding:
    if result.in_fp32 or not batch.engine.mixed:
        return Finding(Verdict.GOOD)
    if result.untested and batch.can_test_functions():
        with batch.keeping(result), gradients.on_host(result.gradients):
            names = not_linear(batch, result.scale)
        if names:
            return Finding(Verdict.NOT_LINEAR, result.scale, functions=names)
    # A division, or the user's own test for NaN, may have hidden an overflow.
    trains = batch.differentiates and batch.loss is not None
    suspect = result.may_hide_overflow or (trains and not result.norm)
    # An evaluation's outputs are used as they are, so it lets no chance to search pass.
    hidden = Backoff() if batch.is_evaluation else history.backoffs["hidden"]
    if suspect and Verdict.SCALE_TOO_LOW not in tried and not hidden.waits() and batch.replays:
        with batch.keeping(result):
            sites, _ = overflows(batch, is_first=not tried)
        hidden.searched(found=bool(sites))  # If not, fp32 has that inf or zero too.
        if sites:
            return Finding(Verdict.OVERFLOW, sites=sites)
    may_rise = trains and batch.retries and Verdict.SCALE_TOO_HIGH not in tried
    faint = may_rise and is_faint(history, result)
    if faint and (Verdict.SCALE_TOO_LOW in tried or not history.backoffs["faint"].waits()):
        room = _TARGET_NORM / result.norm if result.norm else 1 / _UNDERFLOW
        higher = min(history.policy.loss_scale.max, result.scale * 2 ** math.floor(math.log2(room)))
        return Finding(Verdict.SCALE_TOO_LOW, higher)
    return Finding(Verdict.GOOD)


def not_linear(batch: Batch, scale: float) -> list[str]:
    """Test the custom functions that are new to the guard, and note those that are linear."""
    code, responses = batch.backward_code, []
    met = set(code.untested)
    for size in backward_code.TEST_SIZES:
        batch.trial(batch.engine.plan, scale=scale, test=size)
        responses.append(code.responses)
        met |= code.untested
    by_rank = batch.ranks.all_gather((met, backward_code.not_linear(*responses)))
    met, found = (set().union(*each) for each in zip(*by_rank, strict=True))
    batch.engine.linear_functions.update(dict.fromkeys(met - found, True))
    return sorted(found)


def overflows(batch: Batch, *, is_first: bool = False) -> tuple[list[Site], bool]:
    """The places that fail in forward, in order, and whether repairing them made it finite."""
    # An fp32 result on one rank alone would not fit a collective in the user's loss.
    finder, plan = Finder(batch.engine.tree, repairs=not batch.parallel.many), batch.engine.plan
    result = batch.trial(plan, finder, backward=False)
    # An fp32 place may write to a 16-bit tensor. Only an evaluation's replay can redo that.
    known = () if is_first and batch.is_evaluation else plan.places
    own = [site for site in finder.sites.values() if site.place not in known]
    return shared(batch, own), result.ok


def shared(batch: Batch, sites: Sequence[Site]) -> list[Site]:
    """All ranks' sites, each place once."""
    merged: dict[str, Site] = {}
    for site in (site for each in batch.ranks.all_gather(list(sites)) for site in each):
        merged.setdefault(site.place, site)
    return list(merged.values())


def _culprits(batch: Batch, history: History, failed: PassResult, tracer: Tracer) -> list[Site]:
    """By bisection, for faults that no one operator shows: in backward, or from an underflow."""
    engine = batch.engine
    scale = history.policy.loss_scale.min if history.scales else 1.0
    in_forward = not (failed.forward_ok or batch.trial(engine.plan, backward=False).ok)
    backward = batch.differentiates and not in_forward

    def cures(places: list[str]) -> bool:
        return batch.trial(engine.plan_with(places), scale=scale, backward=backward).ok

    if (backward and cures([])) or not (backward or in_forward) or not cures(engine.half_places()):
        return []
    budget = 3 * search.MOST_TRIALS  # An overflow may recur in every block, and is searched once.
    places = search.smallest_cure(cures, search.cheapest_first(engine), budget).places
    error = None if failed.error is None else quoted(failed.error)
    sites = [tracer.peaks.get(place, Site(place)) for place in places]
    if error is not None:
        sites = [Site(site.place, error=error) for site in sites]
    return shared(batch, sites)


def _blame_batch(batch: Batch, reference: PassResult, tracer: Tracer) -> Finding:
    """Name what is wrong with a batch that fp32 fails too, unless its error is a bug."""
    if batch.ranks.any(reference.error is not None and not tracer.explains_error):
        return Finding(Verdict.ERROR, result=reference)
    origin = tracer.backward_origin if reference.forward_ok else tracer.forward_origin
    if reference.failure is Failure.ERROR:  # The caller expects a result of the usual structure.
        with distributions.unvalidated():
            output = batch.trial(batch.all_fp32(), backward=False).output
        reference = dataclasses.replace(reference, output=output)
    # A rank with a clean batch sees only the NaN gradients that the reduction brought it.
    own = [] if origin is None else [origin]
    sites, cause = shared(batch, own)[:1], "the loss, a buffer or a gradient's norm is not finite"
    if sites:
        cause = f"in {messages.name(Site(sites[0].place))}, {sites[0].error}"
    also = ", in fp32 too" if batch.engine.mixed else ""
    cause = f"{cause}{also}. Check the data and the learning rate"
    return Finding(Verdict.BAD_BATCH, sites=sites, cause=cause, result=reference)
