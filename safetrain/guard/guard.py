"""The guard behind every entry point. Given a batch, it settles it: see ``Guard.settle``."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Sequence

import torch

from safetrain.compat import compiler, dispatch
from safetrain.errors import DivergenceError, PrecisionError
from safetrain.guard import messages
from safetrain.guard.audit import audit, recomputation
from safetrain.guard.history import PROBATION, History, Loss
from safetrain.guard.passes import Batch
from safetrain.guard.repair import faults
from safetrain.guard.repair.locate import Site, quoted
from safetrain.guard.results import Failure, PassResult, PassSpec
from safetrain.guard.tally import Tally
from safetrain.guard.verdict import FAINT, Finding, Verdict, is_faint
from safetrain.precision import plan
from safetrain.precision.engine import Engine
from safetrain.runtime import frames

# A gradient that was normal in fp16 keeps 6 of its 10 bits after such a fall of the scale, which is
# an error of under 2%. A larger fall may pass the audit's 5%, and so is audited.
AUDITED_FALL = 16
_REPORTS = {
    Verdict.INCURABLE: "inaccurate",
    Verdict.BOUNDED: "audit",
    Verdict.UNAUDITED: "audit_skipped",
}


class Dropped(Exception):
    """Leaves the repair of a batch that has been given up."""

    def __init__(self, result: PassResult) -> None:
        super().__init__()
        self.result = dataclasses.replace(result, failure=result.failure or Failure.FORWARD)


class Guard:
    """Owns the plan, the loss scales, the events and the audits' schedule of one model."""

    def __init__(self, engine: Engine, optimizers: int = 0) -> None:
        self.engine, self.policy = engine, engine.policy
        self.history = History(engine, optimizers)
        self.audits = 0  # Completed by this object. One that finds nothing leaves no event.

    def settle(self, batch: Batch) -> PassResult:
        """Run a batch, repair and audit it, and accept it. Unless it is ``ok``, it is dropped."""
        history = self.history
        if batch.learns and not batch.parallel.many:
            batch.snapshot.expect_no_replay()
        try:
            with batch:
                result = self._run(batch, None)
                is_suspect = result.failure or result.may_hide_overflow or result.untested
                record = None if batch.loss is None else history.record_of(batch)
                if record and batch.differentiates and result.norm < FAINT:
                    is_suspect = is_suspect or not result.norm or is_faint(history, result)
                if is_suspect or (record and history.audit_is_due(record)):
                    result = self._repair_and_audit(batch, result)
                    record = None if batch.loss is None else history.record_of(batch)
                elif record:
                    record.faint_in_a_row = 0
                is_new = batch.passes > 1 or not history.batches
                if is_new if batch.is_whole else not history.tally.total:
                    batch.before_replay()
                    self._count_compiled(batch, result)
                batch.accept(result)
        except Dropped as dropped:
            return dropped.result
        if batch.tally.total:
            self.count(batch.tally)
            if batch.is_whole:
                self.review_share()
        for place in result.near_overflow:
            history.probation(plan.pattern_for(self.engine.tree, place)).since = history.step
        if record:
            record.batches += 1
        if record and batch.differentiates:
            history.batches += 1
            history.counters.dropped_in_a_row = 0
            if history.scales and result.scale >= record.scale.value:
                record.scale.succeeded()
        return result

    def _run(self, batch: Batch, scale: float | None) -> PassResult:
        engine, history = self.engine, self.history
        if batch.passes:
            batch.tally = Tally()
        watches = engine.promoted and not batch.is_evaluation
        spec = PassSpec(
            engine.plan,
            scale if batch.differentiates else None,
            backward=batch.differentiates,
            observers=[batch.tally] if batch.counts(history) else (),
            measured=history.measured_places() if watches else frozenset(),
        )
        return batch.run(spec)

    # ---- A batch that is suspect, or due for an audit

    def _repair_and_audit(self, batch: Batch, result: PassResult) -> PassResult:
        history, plan_before, repairs = self.history, self.engine.plan, self._repairs()
        batch.before_replay()
        result = self._repair(batch, result)
        if batch.loss is not None and not result.in_fp32:
            record, repaired = history.record_of(batch), self.engine.plan is not plan_before
            if batch.differentiates:
                start = history.scale_of(batch.loss)
                repaired |= result.scale * AUDITED_FALL < start
                self._follow_scale(record, start, result)
            if history.audit_is_due(record, repaired=repaired) and batch.audits:
                record.overdue = not batch.replays
                result = self._audit(batch, result) if batch.replays else result
        history.counters.replayed += self._repairs() > repairs and not batch.is_evaluation
        return result

    def _repair(self, batch: Batch, result: PassResult) -> PassResult:
        """The one repair loop: find the fault and respond to it, until none is left."""
        tried: set[Verdict] = set()
        seen = []
        while True:
            finding = faults.examine(batch, self.history, result, tried)
            if finding.verdict is Verdict.GOOD:
                return result
            places = [site.place for site in finding.sites]
            if (key := (finding.verdict, finding.scale, places, finding.functions)) in seen:
                finding = Finding(Verdict.UNEXPLAINED)  # Its response has not helped.
            seen.append(key)
            tried.add(finding.verdict)
            result = RESPONSES[finding.verdict](self, batch, finding, result)

    def audit_ahead(self, batch: Batch) -> bool:
        """Repair and audit a stand-in for a batch, and undo it. False if it is not finite."""
        try:
            with batch:
                result = self._repair(batch, self._run(batch, None))
                if not result.in_fp32:
                    self._audit(batch, result)
        except Dropped:
            return False
        return True

    def _audit(self, batch: Batch, result: PassResult) -> PassResult:
        self.engine.trust.renew()  # Under `wrap`, the real pass follows.
        has_trusted = batch.ranks.any(bool(batch.router and batch.router.trusted))
        # A FLOP counter around the batch is to see its operators once.
        with dispatch.without_dispatch_modes(), batch.keeping(result):
            outcome = audit.audit(batch, self.history, result)
        history, record, findings = self.history, self.history.record_of(batch), outcome.findings
        record.incurable, record.error = outcome.incurable, outcome.error
        record.needs_evidence, latest_audit = outcome.needs_evidence, history.latest_audit
        # Once the model trains, an evaluation's audit does not hide that of its gradient.
        if batch.differentiates or latest_audit is None or latest_audit.subject == "output":
            history.latest_audit = outcome.measured or latest_audit
        for pattern in outcome.still_needed:
            history.probation(pattern).since = history.step
        self.audits += batch.differentiates and all(
            finding.verdict is not Verdict.UNAUDITED for finding in findings
        )
        if has_trusted and outcome.needs_evidence:  # The findings are of a watched pass.
            result.gradients.clear()
            result = self._repair(batch, self._run(batch, result.scale))
        for finding in findings:
            latest, result = result, RESPONSES[finding.verdict](self, batch, finding, result)
            if result is not latest:
                result = result if result.ok else self._repair(batch, result)
                rescaled = batch.differentiates and result.scale != latest.scale
                if self.history.scales and rescaled and not result.in_fp32:
                    self._rescale(self.history.record_of(batch), result.scale)
        return result

    # ---- Responses. Each returns the result with which the batch goes on.

    def _replay_at_scale(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        return self._run(batch, finding.scale)

    def _unscale_functions(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        known = self.engine.linear_functions
        known.update(dict.fromkeys(finding.functions, False))
        result.gradients.clear()
        if (result := self._run(batch, finding.scale)).failure is not Failure.ERROR:
            return result
        known.update(dict.fromkeys(finding.functions, True))
        text = "refuses fp32 gradients, so it gets scaled ones, although it is not linear in them"
        self.history.record("inaccurate", f"{', '.join(finding.functions)} {text}")
        return self._run(batch, finding.scale)

    def _promote_and_replay(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        sites = [site for site in finding.sites if site.place not in self.engine.plan.places]
        if sites and not self.promote(sites, trains=batch.differentiates or batch.loss is None):
            if batch.is_evaluation:
                result = batch.run(PassSpec(self.engine.plan, backward=False, shielded=False))
                if result.error is not None:
                    return self._run_in_fp32(batch, finding, result)
            cause = f"{messages.name(sites[0])} overflowed, and on_overflow is skip"
            self._drop(batch, dataclasses.replace(finding, cause=cause), result)
        if result.error is not None:
            traceback.clear_frames(result.error.__traceback__)  # They hold the pass's graph.
        return self._run(batch, result.scale if result.failure is not Failure.ERROR else None)

    def _cure(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        dtype, size = self.engine.dtype, f"{finding.size:.0%}"
        text = f"the {dtype} {finding.cause} differs from fp32's by {size}"
        self.history.record("audit", text, Site("", magnitude=finding.size))
        what = f"made the {finding.cause} {size} wrong in {dtype}"
        if not self.promote(finding.sites, what):
            return result
        return self._run(batch, finding.scale)

    def _widen_all(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        self.use_fp32(finding.cause)
        return self._run(batch, None)

    def _run_in_fp32(self, batch: Batch, finding: Finding, failed: PassResult) -> PassResult:
        """The last resort, for a fault that does not repeat or appears only when compiled."""
        with compiler.eagerly():
            spec = PassSpec(batch.all_fp32(), 1.0, backward=batch.differentiates)
            result = batch.run_or_offload(spec._replace(shielded=not batch.is_evaluation))
        if result.ok:
            fault = "" if failed.error is None else f" for {quoted(failed.error)}"
            text = f"no one module could be blamed{fault}, so this batch ran in fp32"
            if batch.runs_hooks:
                self.history.record("fp32_replay", text)
            return dataclasses.replace(result, in_fp32=True)
        if batch.is_evaluation:
            return (self._drop if result.error is None else self._raise)(batch, finding, result)
        if failed.error is not None:
            raise batch.explained(failed.error)
        cause = "its loss or gradient is not finite, and no replay has shown why"
        return self._drop(batch, Finding(Verdict.BAD_BATCH, cause=cause), failed)

    def _drop(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        result = finding.result or result
        if batch.discard():
            self.count_drop(finding.cause, next(iter(finding.sites), None), result.error)
        raise Dropped(result)

    def _raise(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        error = (finding.result or result).error
        if plain := self.without_the_table(batch, error):
            return plain
        raise batch.explained(error or RuntimeError("the function raised an error on another rank"))

    def _report(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        kind = _REPORTS[finding.verdict]
        self.history.record(kind, finding.cause, Site("", magnitude=finding.size or None))
        return result

    def _demote(self, batch: Batch, finding: Finding, result: PassResult) -> PassResult:
        engine, history = self.engine, self.history
        for site in finding.sites:
            pattern = plan.pattern_for(engine.tree, site.place)
            probation = history.probation(pattern)
            engine.promote(each for each in engine.promoted if each != pattern)
            steps, probation.wait = history.step - probation.since, 2 * probation.wait or PROBATION
            text = f"has not needed fp32 for {steps:,} steps; it runs in {engine.dtype} again"
            history.record("demoted", f"{messages.name(site)} {text}", site)
        history.tally = batch.tally = Tally()
        return result

    # ---- What outlasts a batch

    def promote(
        self, sites: Sequence[Site], what: str | None = None, *, trains: bool = True
    ) -> bool:
        """Respond as ``on_overflow`` says to places that fail. True if they are promoted."""
        engine, history = self.engine, self.history
        texts = [f"{messages.name(site)} {what or messages.fault(engine, site)}" for site in sites]
        patterns = [plan.pattern_for(engine.tree, site.place) for site in sites]
        wording = history.wording
        override = wording.fp32_modules(messages.fp32_entries(engine, patterns))
        if self.policy.on_overflow == "raise":
            history.record("overflow", texts[0], sites[0])
            remedy = f"Set {wording.setting('on_overflow', 'repair')} or {override}"
            raise PrecisionError(wording.about(f"step {history.step}: {texts[0]}. {remedy}"))
        if self.policy.on_overflow == "skip":
            history.record("overflow", f"{texts[0]}. To run it in fp32: {override}", sites[0])
            return False
        engine.promote([*engine.promoted, *patterns])
        history.tally = Tally()
        for site, fault, pattern in zip(sites, texts, patterns, strict=True):
            history.probation(pattern).since = history.step
            if not (trains or history.batches):  # As by a FLOP counter's uninitialised input.
                history.probation(pattern).wait = 0
            remedy = f". To start that way: {override}" if site is sites[-1] else ""
            history.record("promoted", f"{fault}; it now runs in fp32{remedy}", site)
        return True

    def count_drop(
        self, cause: str, site: Site | None = None, error: Exception | None = None
    ) -> None:
        history, counters = self.history, self.history.counters
        counters.dropped += 1
        counters.dropped_in_a_row += 1
        history.record("dropped", f"dropped the batch: {cause}", site)
        if counters.dropped_in_a_row >= self.policy.max_bad_steps:
            text = (
                f"step {history.step}: {counters.dropped_in_a_row} batches in a row were "
                f"dropped ({history.wording.key('max_bad_steps')}), the last because {cause}. "
                "The weights are those of the last good step"
            )
            raise DivergenceError(history.wording.about(text)) from error

    def count(self, tally: Tally) -> None:
        total = self.history.tally
        total.half, total.total = total.half + tally.half, total.total + tally.total

    def review_share(self) -> None:
        """Once a whole step has been counted, say so if fp16 is of little use to it."""
        history, total = self.history, self.history.tally
        share = 1 - total.half_fraction if total.total else 0.0
        if not (history.scales and share > 0.5) or history.log.counts["mostly_fp32"]:
            return
        text = f"{share:.0%} of the matmul arithmetic runs in fp32"
        if self.engine.promoted:
            bf16 = history.wording.setting("dtype", "bf16")
            advice = f"{bf16} has fp32's range and may suit better"
            history.record("mostly_fp32", f"{text}; {advice}")
        elif not self.policy.fp32_modules and not total.half:
            history.record("mostly_fp32", f"{text}; does the code turn torch.autocast off?")

    def review_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if isinstance(optimizer, torch.optim.LBFGS) or optimizer.defaults.get("line_search_fn"):
            name = type(optimizer).__name__
            self.use_fp32(f"{name} compares losses more finely than 16 bits can")

    def use_fp32(self, reason: str) -> None:
        """Run the whole model as plain PyTorch in fp32 from now on."""
        if self.engine.mixed:
            self.history.record("fp32_model", f"{reason}, so the model now runs in fp32")
            self.history.tally = Tally()
            self.engine.give_up_16_bits()

    def use_fp32_after(self, error: Exception) -> None:
        """For an error in safetrain's own inspection of the model."""
        self.use_fp32(messages.own_error(error))

    def without_the_table(self, batch: Batch, error: Exception | None) -> PassResult | None:
        """If a batch that has raised ``error`` runs with nothing converted, the fault is ours."""
        engine = self.engine
        is_alone = (batch.is_whole or batch.is_evaluation) and not batch.parallel.many
        may_retry = engine.mixed and is_alone and batch.replays
        if error is None or not (may_retry and frames.arose_in_safetrain(error)):
            return None
        with engine.unconverted():
            result = batch.run(PassSpec(engine.plan, 1.0, backward=batch.differentiates))
        if not result.ok:
            return None
        self.use_fp32_after(error)
        return dataclasses.replace(result, in_fp32=True)

    def _repairs(self) -> int:
        counts = self.history.log.counts
        return counts["promoted"] + counts["rescaled"] + counts["fp32_replay"]

    def _follow_scale(self, loss: Loss, start: float, result: PassResult) -> None:
        """A scale falls at once. It rises for two faint batches in a row, as one may be a fluke."""
        if result.scale <= start:
            loss.faint_in_a_row = 0
        else:
            self.history.backoffs["faint"].searched(found=result.norm > 0)
            loss.faint_in_a_row += result.norm > 0
        rises = loss.faint_in_a_row > 1 or (loss.faint_in_a_row and not loss.batches)
        if result.scale < start or (rises and result.norm > 0):
            self._rescale(loss, result.scale)

    def _rescale(self, loss: Loss, scale: float) -> None:
        """Record that this batch needs ``scale``, and follow it as far as the policy allows."""
        before = loss.scale.value
        if scale < before:
            loss.scale.overflowed(lower_to=scale)
        elif self.policy.loss_scale.dynamic:
            loss.scale.value = scale
        reason = "overflowed" if scale < before else "underflowed"
        outcome = "the scale is now" if loss.scale.value == scale else "this batch was replayed at"
        text = f"gradients {reason} at loss scale {before:g}; {outcome} {scale:g}"
        self.history.record("rescaled", text, Site("", magnitude=scale))

    def _count_compiled(self, batch: Batch, result: PassResult) -> None:
        """Compiled code is not counted, so an eager pass is, at first and after a promotion."""
        if batch.is_evaluation or not (self.engine.mixed and batch.audits and batch.replays):
            return
        uncounted = not (self.history.tally.total or batch.tally.total) and compiler.is_loaded()
        if batch.ranks.any(uncounted):
            with dispatch.without_dispatch_modes(), batch.keeping(result):
                batch.tally = recomputation.counted(batch)


RESPONSES: dict[Verdict, Callable[[Guard, Batch, Finding, PassResult], PassResult]] = {
    Verdict.SCALE_TOO_HIGH: Guard._replay_at_scale,
    Verdict.SCALE_TOO_LOW: Guard._replay_at_scale,
    Verdict.NOT_LINEAR: Guard._unscale_functions,
    Verdict.OVERFLOW: Guard._promote_and_replay,
    Verdict.UNEXPLAINED: Guard._run_in_fp32,
    Verdict.BAD_BATCH: Guard._drop,
    Verdict.ERROR: Guard._raise,
    Verdict.INACCURATE: Guard._cure,
    Verdict.NEEDS_FP32: Guard._widen_all,
    Verdict.INCURABLE: Guard._report,
    Verdict.BOUNDED: Guard._report,
    Verdict.UNAUDITED: Guard._report,
    Verdict.HEADROOM: Guard._demote,
}
