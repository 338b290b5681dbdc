"""The forward half of a wrapped call, as a batch for the guard."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.compat import distributions
from safetrain.guard import gradients
from safetrain.guard.flags import OverflowFlags
from safetrain.guard.gradients import Graph
from safetrain.guard.parallel import ALONE
from safetrain.guard.passes import Batch
from safetrain.guard.results import Failure, Objective, PassResult, PassSpec
from safetrain.guard.tally import Tally
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.plan import Plan
from safetrain.runtime.tensors import floats_in, tensors_in, to_host
from safetrain.wrapping.audit import audit, find_small_heads
from safetrain.wrapping.boundary import Outputs
from safetrain.wrapping.call import NOT_REPEATABLE, Call, is_stuck_in_16_bits
from safetrain.wrapping.cuts import Stage, cut
from safetrain.wrapping.records import CallRecord, Range, ranges_of
from safetrain.wrapping.reducer import Reducer
from safetrain.wrapping.replay import Repeat
from safetrain.wrapping.steps import Steps
from safetrain.wrapping.units import LARGEST_SHARE, Collectives, HasNoCuts


class Overlap(NamedTuple):
    """Asks for a graph that is cut into stages."""

    reducer: Reducer
    can_split: bool  # Whether the call can be split instead.


class ForwardPass(NamedTuple):
    """What a pass has left."""

    outputs: Outputs
    plan: Plan
    trained: dict[int, Range]  # Of the outputs that have a gradient, by position.
    overflow_flags: dict[tuple[int, int], Tensor]  # By position, and end of the range.
    graph: Graph
    is_shared: bool  # Whether part of that graph is also another's.
    repeat: Repeat
    stages: Sequence[Stage]


class Forward(Batch):
    """The latest pass's graph hangs on ``latest`` alone, so that a replay frees it."""

    differentiates = is_whole = False

    def __init__(
        self, steps: Steps, call: Call, record: CallRecord, overlap: Overlap | None = None
    ) -> None:
        super().__init__(steps.guard.engine, ALONE, call.snapshot)
        self._steps, self._call, self._record, self._overlap = steps, call, record, overlap
        self.observers = [*call.observers, Collectives(self.engine.tree)]
        self.observers += [OverflowFlags()] if record.returns_no_floats else []
        self.latest: ForwardPass | None = None
        self.learns, self._has_own_fault = call.module is not None, True
        self.why_no_replay = NOT_REPEATABLE

    def state(self) -> Hashable:
        return self.snapshot.version, self._record.calls_since_backward > 1

    def compute(self, mode: PrecisionMode) -> Any:
        self._notes = mode.notes
        return self._call.run(mode)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        outputs, record = self._call.outputs(computed), self._record
        ranges = ranges_of(outputs.tensors, outputs.own)
        # -inf may be a mask. And what is not differentiated, such as a metric, may be NaN.
        trained = {key: each for key, each in ranges.items() if outputs.tensors[key].requires_grad}
        flags = {(key, 0): -lowest for key, (lowest, _) in ranges.items()}
        flags |= {
            (key, 1): highest
            for key, (_, highest) in ranges.items()
            if key not in trained or key in record.non_finite
        }
        # Before the host waits, as the device idles from then until backward begins.
        graph = gradients.survey(outputs.roots.values())
        shared, repeat = self._call.shares_its_graph(graph.nodes), Repeat.of(outputs.roots, graph)
        stages = () if self._overlap is None or spec.trial else self._cut(graph, shared)
        self.latest = ForwardPass(outputs, spec.plan, trained, flags, graph, shared, repeat, stages)
        open_flags = [each for key, each in flags.items() if key not in record.masked]
        if not (ranges or record.returns_no_floats):
            record.returns_no_floats = True
            open_flags.append(torch.tensor(math.inf))  # This once, as nothing has watched it.
        return Objective(None, record.checks(trained), open_flags)

    def counts(self, history: Any) -> bool:
        return self._steps.counts

    def can_widen(self) -> bool:
        return self.replays and not is_stuck_in_16_bits(self._call.derivative)

    def run(self, spec: PassSpec) -> PassResult:
        result = super().run(spec)
        is_forward = result.failure is Failure.FORWARD and self.replays
        if is_forward and spec.plan.places >= {*self.engine.half_places()}:
            result = self._with_non_finite_allowed(spec, result)
        if self.passes == 1 and self._steps.has_dropped and not result.ok:
            # A NaN that an earlier call has handed on is neither looked into nor counted again.
            self._has_own_fault = _are_finite(self._call.inputs.leaves)
            self.replays &= self._has_own_fault
        return result

    def _cut(self, graph: Graph, is_shared: bool) -> list[Stage]:
        assert self._overlap is not None
        (reducer, can_split), notes, stages = self._overlap, self._notes, []
        if reducer.total <= reducer.stage_size:
            return []
        knows_its_hooks = not (self.router and self.router.is_surprised)
        if knows_its_hooks and not (is_shared or self._call.inner.nodes):
            size, hooked = reducer.stage_size, set(notes.hooked)
            stages = cut(graph.nodes, reducer.sizes, size, hooked, notes.checkpoints)
        # Only a watched pass is sure to be undone whole.
        if can_split and self.replays and not (self.router and self.router.trusted):
            early = [set(map(id, stage.leaves)) for stage in stages]
            for keys in (*early, set(map(id, graph.leaves)).difference(*early)):
                sizes = sorted(reducer.sizes.get(key, 0) for key in keys)[
                    :-1
                ]  # One is indivisible.
                if sum(sizes) > LARGEST_SHARE * reducer.total + reducer.stage_size:
                    raise HasNoCuts
        return stages

    def _with_non_finite_allowed(self, spec: PassSpec, result: PassResult) -> PassResult:
        """fp32 too may make a NaN or an inf of sound inputs. Backward shows if the loss minds."""
        assert self.latest is not None
        before = self._record.non_finite
        inputs = [*tensors_in(self._call.inputs.arguments), *self.engine.tree.parameters.values()]
        if not self._record.allow_non_finite(self.latest.trained, inputs):
            return result
        if not (result := super().run(spec)).ok:
            self._record.non_finite = before
        return result

    def rewind(self) -> None:
        if self._dirty:
            self.latest = None
        super().rewind()

    def undo(self) -> None:
        """Take back a pass that has been accepted."""
        self._dirty = True
        self.rewind()

    def accept(self, result: PassResult) -> None:
        self._dirty = False
        if result.may_hide_overflow and self.latest is not None:
            # A mask that raised a flag in every call would make the guard deaf to real ones.
            flags = self.latest.overflow_flags
            values = zip(flags, to_host(list(flags.values())), strict=True)
            self._record.masked |= {key for key, value in values if not value < math.inf}

    def discard(self) -> bool:
        self.rewind()
        self._steps.drop()
        if is_stuck_in_16_bits(self._call.derivative) and _are_finite(self._call.args):
            self._steps.needs_fp32 = True
        return self._has_own_fault

    @contextlib.contextmanager
    def keeping(self, latest: PassResult) -> Iterator[None]:
        kept, first_node = self.latest, self._call.first_node
        with super().keeping(latest):
            yield
        self.latest, self._call.first_node = kept, first_node


def _are_finite(tensors: Any) -> bool:
    return all(each.detach().isfinite().all() for each in floats_in(tensors))


def settled_forward(
    steps: Steps, call: Call, name: str, can_be_audited: Callable[[], bool], overlap: Overlap | None
) -> tuple[Forward, bool]:
    """The real pass comes after any audit, so that nothing disturbs what it leaves."""
    guard, record = steps.guard, steps.records[name]
    is_first, record.is_new = record.is_new, False
    if is_first and guard.engine.mixed and guard.policy.audit_every and can_be_audited():
        find_small_heads(steps, call, name)
    history, plan, fits = guard.history, guard.engine.plan, True
    loss, ahead = history.loss(f"@{name}"), record.calls_since_backward
    record.calls_since_backward += 1
    if is_audited := history.audit_is_due(loss, repaired=False, ahead=ahead) and can_be_audited():
        loss.overdue, fits = False, audit(steps, call, name)
        history.counters.replayed += guard.engine.plan is not plan
    batch = Forward(steps, call, record, overlap)
    is_good = guard.settle(batch).ok
    is_repaired = is_good and not is_audited and guard.engine.plan is not plan
    if is_repaired and history.audit_is_due(loss, repaired=True) and can_be_audited():
        batch.undo()
        history.tally = Tally()  # It is about to be counted again.
        fits = audit(steps, call, name)
        is_good = guard.settle(batch).ok
    if not fits:
        history.record("audit_skipped", history.wording.unaudited("ran out of memory"))
    if not is_good:  # The caller still needs its outputs, and a graph to differentiate.
        with distributions.unvalidated():
            error = batch.run(PassSpec(guard.engine.plan, backward=False)).error
        if error is not None:
            batch.rewind()
            raise error
    return batch, is_good
