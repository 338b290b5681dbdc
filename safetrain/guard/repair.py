"""Turns a failed pass into a good one, after telling its cause from the others.

| cause               | evidence                                  | response          |
|---------------------|-------------------------------------------|-------------------|
| loss scale too high | forward is finite; a lower scale cures it | lower it, replay  |
| 16-bit overflow     | finite in fp32                            | promote, replay   |
| bad batch           | not finite in fp32 either                 | drop              |

Every rank takes every branch together: each test is of an outcome that the ranks agree on.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence

import torch

from safetrain.guard import samples, search
from safetrain.guard.batch import Batch, Outcome, eagerly
from safetrain.guard.inspectors import OverflowFinder, Tracer
from safetrain.guard.ledger import Ledger
from safetrain.guard.locate import Site, largest_finite
from safetrain.guard.ranks import unvalidated
from safetrain.guard.samples import Sampler
from safetrain.precision import torch_private

_ROUNDS = 128  # Two are usual. In place, or on several ranks, one overflow hides the next.
_LEAP = 4  # Times the largest error before it.
_NAMES_NON_FINITE = re.compile(
    r"\bnan|\binf\b|infinit|finite|constraint|probabilit|between 0 and 1|converge|singular|"
    r"out of (range|bounds)|invalid (numeric|value)|non-negative",
    re.IGNORECASE,
)


def recover(batch: Batch, ledger: Ledger, failed: Outcome) -> Outcome:
    """The outcome to accept, or one that is not ``ok`` if the batch has been dropped."""
    if ledger.scales and failed.forward_ok:  # Most often the scale has just grown.
        half = failed.scale / 2
        if half >= ledger.policy.loss_scale.min and (retry := batch.run(half)).ok:
            ledger.rescale(half, "gradients overflowed")
            return retry
    reference = batch.trial(1.0, batch.all_fp32()) if batch.engine.mixed else failed
    # An error in fp32 alone comes from a kernel that needs 16 bits, and says nothing of the data.
    if not reference.ok and (failed.raised or not reference.raised):
        return _drop_bad_batch(batch, ledger, failed, reference)
    del reference
    outcome = failed
    for _ in range(_ROUNDS):
        scale = outcome.scale
        if lower := working_scale(batch, ledger, outcome):
            ledger.rescale(lower, "gradients overflowed")
            scale = lower
        elif not (sites := overflows(batch) or _culprits(batch, ledger, outcome)):
            break
        elif not promote_or_drop(batch, ledger, sites):
            return outcome
        if (outcome := batch.run(scale)).ok:
            return outcome
    return _run_in_fp32(batch, ledger, outcome)


def promote_or_drop(batch: Batch, ledger: Ledger, sites: Sequence[Site]) -> bool:
    """True if the places are promoted. Under ``on_overflow=skip`` the batch is dropped instead."""
    if ledger.overflowed(sites):
        return True
    batch.undo()
    ledger.drop(f"{ledger.describe(sites[0])} overflowed, and on_overflow is skip", sites[0])
    return False


def working_scale(batch: Batch, ledger: Ledger, failed: Outcome) -> float | None:
    """The highest scale at which a pass whose forward was finite has finite gradients."""
    if not (ledger.scales and failed.forward_ok):
        return None
    floor = ledger.policy.loss_scale.min
    return search.highest_scale(lambda scale: batch.run(scale).ok, floor, failed.scale)


def overflows(batch: Batch) -> list[Site]:
    """The places that overflow in forward on any rank, in the order in which they run."""
    finder = OverflowFinder(batch)
    batch.trial(None, mode=finder)
    known = batch.engine.placement.places
    return _shared(batch, [site for site in finder.sites.values() if site.place not in known])


def sites_of(batch: Batch, places: Sequence[str]) -> list[Site]:
    """Each place with its operator to blame: one out of range, or else where the error leaps."""
    fp32, limits = batch.all_fp32(), torch.finfo(batch.engine.setup.dtype)
    tracer, wide, half = Tracer(batch), *(Sampler(batch, every_operator=True) for _ in range(2))
    batch.trial(1.0, fp32, tracer)
    batch.trial(None, fp32, wide)
    batch.trial(None, None, half)
    jumps = samples.jumps(samples.errors(half.samples, wide.samples, typical=False), limits.eps)
    sites = []
    for place in places:
        site = tracer.peaks.get(place, Site(place))
        own = [key for key in jumps if key[0] == place and jumps[key] > _LEAP]
        if own and (site.in_backward or (site.magnitude or 0) <= limits.max):
            key = max(own, key=jumps.__getitem__)
            site = Site(place, key[1], largest_finite(wide.samples[key]))
        sites.append(site)
    return _shared(batch, sites)


def _culprits(batch: Batch, ledger: Ledger, failed: Outcome) -> list[Site]:
    """By bisection, for faults that no one operator shows: in backward, or from an underflow."""
    engine = batch.engine
    scale = ledger.policy.loss_scale.min if ledger.scales else 1.0

    def cures(places: list[str]) -> bool:
        placement = engine.placement_with(places)
        return batch.trial(scale if needs_backward else None, placement).ok

    needs_backward = failed.forward_ok or batch.trial(None).ok
    if cures([]) or not cures(engine.half_places()):
        return []
    return sites_of(batch, search.smallest_cure(cures, search.cheapest_first(engine)))


def _run_in_fp32(batch: Batch, ledger: Ledger, failed: Outcome) -> Outcome:
    """The last resort, for a fault that does not repeat or appears only when compiled."""
    if batch.ranks.any(torch_private.is_compiler_error(failed.error)):  # It would never compile.
        raise failed.error or RuntimeError("torch.compile failed on another rank")
    with eagerly():
        outcome = batch.run(1.0, batch.all_fp32())
    if outcome.ok:
        fault = "" if failed.error is None else f" for {failed.error!r:.200}"
        text = f"no one place could be blamed{fault}, so this batch ran in fp32"
        ledger.record("fp32_replay", text)
        return outcome
    batch.undo()
    if failed.error is not None:
        raise failed.error
    ledger.drop("its loss or gradient is not finite, and no replay has shown why")
    return failed


def _drop_bad_batch(batch: Batch, ledger: Ledger, failed: Outcome, reference: Outcome) -> Outcome:
    """Name what is wrong with a batch that fp32 fails too; re-raise an error that is a bug."""
    tracer, fp32 = Tracer(batch), batch.all_fp32()
    batch.trial(1.0, fp32, tracer)
    origin = tracer.backward_origin if reference.forward_ok else tracer.forward_origin
    error = reference.error
    explained = error is None or (origin is not None and _is_symptom(error, origin.is_nan))
    if batch.ranks.any(not explained):
        batch.undo()
        raise error or RuntimeError("the loss function raised an error on another rank")
    result = reference
    if reference.raised:  # The caller still expects a result of the usual structure.
        with unvalidated():
            result = batch.trial(None, fp32)
    batch.undo()
    # A rank with a clean batch sees only the NaN gradients that the reduction brought it.
    own = [] if origin is None else [dataclasses.replace(origin.site, operator=origin.description)]
    found = _shared(batch, own)
    site, cause = None, "the loss, a buffer or a gradient's norm is not finite"
    if found:
        cause = f"in {ledger.describe(Site(found[0].place))}, {found[0].operator}"
        site = origin.site if origin else Site(found[0].place)
    also = ", in fp32 too" if batch.engine.mixed else ""
    ledger.drop(f"{cause}{also}. Check the data and the learning rate", site, error)
    return Outcome(failed.scale, result=result.result)


def _is_symptom(error: Exception, saw_nan: bool) -> bool:
    """Whether a non-finite value explains an error. A ``-inf`` mask before a bug does not."""
    if saw_nan:
        checks = isinstance(error, AssertionError | ArithmeticError) or type(error) is Exception
        return checks or bool(_NAMES_NON_FINITE.search(str(error)))
    return bool(re.search(r"\b(inf|nan|infinity|(non-?|not )finite)\b", str(error), re.IGNORECASE))


def _shared(batch: Batch, sites: Sequence[Site]) -> list[Site]:
    """All ranks' sites, each place once."""
    texts = batch.ranks.gather(json.dumps([dataclasses.astuple(site) for site in sites]))
    merged: dict[str, Site] = {}
    for fields in (fields for text in texts for fields in json.loads(text)):
        merged.setdefault(fields[0], Site(*fields))
    return list(merged.values())
