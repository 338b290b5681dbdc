"""The backward half of a wrapped call, as a batch for the guard.

Its loss is the sum of the outputs times the gradients that have reached them. It runs on the graph
that forward has recorded. Only when that has been freed, or other dtypes are to be tried, is the
call replayed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import traceback
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from safetrain.compat import autograd
from safetrain.errors import SafetrainError
from safetrain.guard import gradients
from safetrain.guard.gradients import EarlierGradients, Gradients, Graph
from safetrain.guard.guard import AUDITED_FALL
from safetrain.guard.losses import InnerDifferentiation
from safetrain.guard.parallel import ALONE
from safetrain.guard.passes import Batch
from safetrain.guard.results import MARGIN, Failure, Objective, PassResult, PassSpec
from safetrain.guard.state.buffers import Buffers
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.verdict import is_faint
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.differentiation import differentiating
from safetrain.precision.scope import capturing
from safetrain.wrapping.call import NOT_REPEATABLE, Call, is_stuck_in_16_bits
from safetrain.wrapping.cuts import Stage
from safetrain.wrapping.replay import Repeat, Replay
from safetrain.wrapping.steps import Steps
from safetrain.wrapping.units import NoCollectives

# The square of a larger gradient is not finite, and an optimizer's state would not be either.
_LARGEST = 2.0**64
_NOT_AUDITED = (
    "its gradients overflowed at any but a far lower loss scale, and the call cannot be repeated "
    "to check what that has lost"
)
_NOT_REPEATED = (
    "its backward pass needed a replay, and the call cannot be repeated: something that the model "
    "reads has changed since, or it gave other outputs"
)


class Root(NamedTuple):
    """An output that is part of the call's graph."""

    position: int  # Among ``Outputs.tensors``.
    dtype: torch.dtype
    edge: GradientEdge


class Recorded(NamedTuple):
    """What forward has left for backward."""

    name: str  # The call's, in ``Steps.records``.
    roots: list[Root]
    leaves: list[Tensor]
    custom: Graph  # Only the nodes whose backward is the user's code.
    replay: Replay | None
    is_shared: bool  # Whether part of the graph is also another's, and so not ours to free.
    is_reusable: bool  # Whether it can be differentiated twice, although the caller does not ask.
    changes_state: bool  # Whether the call has left something, which a replay would find.
    derivative: Any  # If the call is one of another call.
    stages: Sequence[Stage] = ()  # Under DDP, all of backward's but the last.


class Differentiated(Batch):
    """A batch whose gradients are handed to its owner, and reach no ``.grad``."""

    is_whole = False

    def __init__(self, steps: Steps, name: str, snapshot: Snapshot) -> None:
        super().__init__(steps.guard.engine, ALONE, snapshot)
        self.history, self.record, self.loss = steps.guard.history, steps.records[name], f"@{name}"

    def scale_for(self, graph: Graph) -> float:
        return self.history.scale_of(self.loss or "")

    def highest_scale(self, probe: PassResult) -> float:
        """With room to spare, since a scale that fails later may cost a batch."""
        return super().highest_scale(probe) / MARGIN

    def capture(
        self,
        mode: PrecisionMode,
        objective: Objective,
        spec: PassSpec,
        leaves: Iterable[Tensor],
        inner: InnerDifferentiation,
        *,
        retain: bool,
        edges: Sequence[GradientEdge] = (),
    ) -> Gradients:
        """The gradients of ``leaves`` and ``edges``, by their ids."""
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        seeds, wanted = objective.seeds(spec.scale or 1.0), list[Any]((*leaves, *edges))
        run = functools.partial(autograd.capture, objective.roots, seeds, wanted, retain=retain)
        # A checkpoint of a library's own may call backward() itself, which writes to `.grad`.
        earlier = EarlierGradients(None, may_be_overwritten=False)
        inner.running = earlier
        outer = capturing.set(True)
        try:
            # The leaves' hooks run later, on the true gradients.
            with gradients.hooks_replaced(leaves, gradients.ignore):
                captured = differentiating(mode, run) if objective.roots else ()
        finally:
            capturing.reset(outer)
            inner.running = None
            found = earlier.release()
        for leaf, each in zip(wanted, captured, strict=False):
            if each is not None:
                found[id(leaf)] = leaf, each + found[id(leaf)][1] if id(leaf) in found else each
        return found


class Backward(Differentiated):
    """``is_scaled`` says that the cotangents carry a loss scale, whose owner looks for NaN."""

    def __init__(
        self, steps: Steps, recorded: Recorded, given: Mapping[int, Tensor], *, is_scaled: bool
    ) -> None:
        super().__init__(steps, recorded.name, Snapshot(Reach(()), steps.guard.engine.device))
        self._steps, self._recorded, self.is_scaled = steps, recorded, is_scaled
        self._reached = [(recorded.roots[index], each) for index, each in given.items()]
        self._inner = InnerDifferentiation(self.snapshot)
        self.observers += [self._inner, NoCollectives()]
        replay = recorded.replay
        self._replay = replay if replay is not None and replay.has_its_inputs() else None
        self._plan, self.why_no_replay = self.engine.plan, NOT_REPEATABLE
        self._must_retain = autograd.retains_graph() or recorded.is_shared
        self._retains = self._must_retain or (recorded.is_reusable and self._may_need_its_graph())
        self.replays = self._replay is not None
        self.retries = self.replays or self._retains
        self._has_graph, self._uses_graph, self._is_given_nan = True, True, False
        self._call: Call | None = None  # The replay's, from the first pass that has needed one.
        self._replaying = contextlib.ExitStack()
        self._first: PassResult | None = None
        self._scale = 1.0  # The latest pass's.
        self._sizes: dict[int, Tensor] = {}
        self._has_raised = False  # Whether a backward pass itself has, as the model's code may.

    def settle(self) -> dict[int, tuple[Tensor, Tensor]] | None:
        """Each leaf with its true gradient, by its id, unless the batch is dropped."""
        guard, result = self._steps.guard, None
        try:
            with self._replaying:
                self._measure_cotangents()
                result = guard.settle(self)
        except (SafetrainError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            if self._has_raised and (self._first is None or self._first.error is not None):
                raise
            if self._call is None:  # Else a replay has raised what the call itself did not.
                guard.use_fp32_after(error)
                self._steps.drop()
                guard.count_drop("its gradient could not be checked")
                return None
        if result is not None and not result.ok:
            return None
        if result is None or (result.output is not None and not self._is_faithful(result)):
            if self._first is not None and self._first.error is not None:
                raise self._first.error  # As for a weight that has been edited since.
            self.record.replays, result = False, self._first
            if result is None or not (result.ok and result.gradients):
                self._give_up(lowers_scale=result is None or not result.ok)
                guard.count_drop(_NOT_REPEATED)
                return None
        if self.passes > 1 and self._has_fallen() and not self._can_be_audited:
            self.history.loss(self.loss or "").overdue = True
            if result.scale < 1:  # Lower than with no scale at all.
                self.record.proven_scale = None
                self._give_up(lowers_scale=False)
                guard.count_drop(_NOT_AUDITED)
                return None
        self.record.proven_scale, self.record.gradient_sizes = result.scale, self._sizes
        self._scale = result.scale
        return {id(pair[0]): pair for pair in self._unscaled(result.gradients)}

    @property
    def audits(self) -> bool:  # type: ignore[override]
        """Only after a repair, which may have lost other gradients: the call has had its audit."""
        is_repaired = self._has_fallen() or self.engine.plan is not self._plan
        return is_repaired and self._can_be_audited

    @functools.cached_property
    def _can_be_audited(self) -> bool:
        replay = self._replay if self.replays and self.history.policy.audit_every else None
        return replay is not None and replay.is_faithful(self.engine)

    def _has_fallen(self) -> bool:
        """Whether the scale is so far below the latest that worked, that it calls for an audit."""
        proven = (
            self.history.scales and self.history.policy.audit_every and self.record.proven_scale
        )
        return self.passes > 1 and self._scale * AUDITED_FALL < (proven or 0)

    def run(self, spec: PassSpec) -> PassResult:
        self._uses_graph = self._has_graph and spec.backward and spec.plan is self._plan
        if not (self._uses_graph or self._call):
            assert self._replay is not None
            self.rewind()
            self._call = self._replaying.enter_context(self._replay.call(self.engine))
            self.snapshot, self._inner = self._call.snapshot, self._call.inner
            self.observers = [*self._call.observers, NoCollectives()]
        try:
            result = super().run(spec)
        except torch.OutOfMemoryError as error:
            if self._must_retain or not (self._uses_graph and self._retains):
                raise
            traceback.clear_frames(error.__traceback__)
            self._retains, self.retries = False, self.replays  # It fits if it is freed on the way.
            result = super().run(spec)
        self._has_graph, self._scale = self._has_graph and self._retains, result.scale
        if self.passes == 1 and result.failure is Failure.FORWARD:
            return self._after_bad_cotangents(spec, result)
        if self._first is None:
            is_kept = not result.ok or is_faint(self.history, result)  # Or memory would be held.
            self._first = result if is_kept else PassResult(None, result.scale)
        return result

    def compute(self, mode: PrecisionMode) -> Any:
        if self._uses_graph:
            return None
        assert self._replay is not None and self._call is not None
        return self._replay.run(self._call, self.engine, mode)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        roots: list[Any] = [root.edge for root, _ in self._reached]
        dtypes = [root.dtype for root, _ in self._reached]
        graph, checksums = None if spec.probe else self._recorded.custom, None
        if computed is not None and self._call is not None:
            outputs = self._call.outputs(computed)
            found = {root.position: outputs.root_at(root.position) for root in self._recorded.roots}
            roots = [found[root.position] for root, _ in self._reached]
            dtypes, graph, checksums = [each.dtype for each in roots], None, Repeat.of(found)
        seeds = functools.partial(self._seeds, dtypes)
        return Objective(checksums, [self._square], roots=roots, seeds=seeds, graph=graph)

    def gradients(
        self, mode: PrecisionMode, objective: Objective, graph: Graph, spec: PassSpec
    ) -> Gradients:
        return self._differentiate(mode, objective, spec, self._recorded.leaves)

    def factor(self, spec: PassSpec) -> Any:
        return self._factor(spec.scale or 1.0)

    def unit(self) -> float:
        return 1.0 if self._unit is None else float(self._unit)

    def counts(self, history: Any) -> bool:
        return False  # Forward has.

    def can_widen(self) -> bool:
        return self.replays and not is_stuck_in_16_bits(self._recorded.derivative)

    def buffers(self) -> Buffers:
        return Buffers(())  # Forward has checked them, and a replay's writes are undone.

    def accept(self, result: PassResult) -> None:
        self._dirty = False

    def discard(self) -> bool:
        if self._is_given_nan and (self.is_scaled or self._steps.has_dropped):
            return False
        self._give_up(lowers_scale=not (self._is_given_nan or self.retries))
        if self.retries and not self._is_given_nan:  # So no loss scale has helped.
            self._steps.needs_fp32 |= is_stuck_in_16_bits(self._recorded.derivative)
        return True

    def _differentiate(
        self,
        mode: PrecisionMode,
        objective: Objective,
        spec: PassSpec,
        leaves: Iterable[Tensor],
        edges: Sequence[GradientEdge] = (),
    ) -> Gradients:
        retain = self._retains if self._uses_graph else self._recorded.is_shared
        had_raised, self._has_raised = self._has_raised, True
        found = self.capture(mode, objective, spec, leaves, self._inner, retain=retain, edges=edges)
        self._has_raised = had_raised
        return found

    def _unscaled(self, found: Gradients) -> list[tuple[Tensor, Tensor]]:
        unit = 1 if self._unit is None else self._unit
        return gradients.multiplied(found, unit / self._scale)

    def _may_need_its_graph(self) -> bool:
        """Whether the scale may well turn out wrong, or a replay would not serve if it did."""
        if not self.history.scales:
            return False
        is_new = self.history.scale_of(self.loss or "") != self.record.proven_scale
        changes_state = self._recorded.changes_state or self.engine.setup.has_backward_hooks
        return is_new or self._replay is None or changes_state

    def _measure_cotangents(self) -> None:
        if not self._sizes:
            self._measure([each for _, each in self._reached])

    def _measure(self, cotangents: Sequence[Tensor]) -> None:
        """With an L1 norm of 1, as a mean's gradient has, one scale suits losses of any size."""
        sizes = [torch.linalg.vector_norm(gradients.stored(each), 1) for each in cotangents]
        self._sizes = {root.position: x for (root, _), x in zip(self._reached, sizes, strict=True)}
        size = functools.reduce(lambda a, b: a + b.to(a.device), sizes)
        self._square = size * size
        self._unit = power_of_two(size) if self.history.scales else None
        self._factors: dict[float, Any] = {}  # By scale, as each takes two launches.

    def _after_bad_cotangents(self, spec: PassSpec, result: PassResult) -> PassResult:
        """An infinite slope does no harm if the model stops it, as a ReLU does a square root's."""
        self._is_given_nan, self.replays = True, False
        self.why_no_replay = "Check the labels, and the loss code outside the model"
        if self.record.non_finite:
            self.why_no_replay += ". An output has held NaN or inf, in fp32 too"
        self.is_scaled |= self.record.has_scaled_gradients()
        square = self._square
        self._measure([gradients.stored(each).nan_to_num(0, 0, 0) for _, each in self._reached])
        if square.isfinite() or not self._square.isfinite() or self.is_scaled:
            self.retries = False
        elif self._unit is None and math.isfinite(result.norm):
            return dataclasses.replace(result, failure=None)
        elif self.retries:
            self._first = result
            return self.run(spec)
        return result

    def _is_faithful(self, result: PassResult) -> bool:
        """A replay in other dtypes can only be near the call, so one in its own has to prove it."""
        assert self._replay is not None
        if self.engine.plan == self._replay.plan and not result.in_fp32:
            return self._replay.is_repeated_by(result.output)
        is_near = self._replay.is_repeated_by(result.output, exactly=False)
        return is_near and self._replay.is_faithful(self.engine)

    def _give_up(self, *, lowers_scale: bool) -> None:
        """As torch.amp would. The next call is audited, which finds any place that is to blame."""
        self._steps.drop()
        if not (self._is_given_nan or self.is_scaled):
            self._steps.withhold_gradients()
        loss = self.history.loss(self.loss or "")
        loss.overdue |= not self._is_given_nan
        if lowers_scale and self._first is not None and loss.scale.value >= self._first.scale:
            loss.scale.overflowed()

    def _factor(self, scale: float) -> Any:
        if self._unit is not None and scale not in self._factors:
            self._factors[scale] = self._unit.reciprocal().mul_(scale)
        return self._factors.get(scale, scale)

    def _seeds(self, dtypes: list[torch.dtype], scale: float) -> list[Tensor]:
        """Each in its root's dtype, without another fp32 tensor of that size."""
        seeds = [each for _, each in self._reached]
        for index, seed in enumerate(seeds) if self._unit is not None else ():
            factor, is_dense = self._factor(scale).to(seed.device), seed.layout is torch.strided
            out = torch.empty_like(seed, dtype=dtypes[index]) if is_dense else None
            seeds[index] = torch.mul(seed, factor, out=out)
        return seeds


def power_of_two(size: Tensor) -> Tensor:
    """The next above a size, so that dividing by it is exact."""
    return size.float().clamp(1 / _LARGEST, _LARGEST).log2_().ceil_().exp2_()
