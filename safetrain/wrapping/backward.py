"""The backward half of a wrapped call, as a batch for the guard.

Its loss is the sum of the outputs times the gradients that have reached them. Its first pass uses
the graph that forward has recorded, and only a further one replays the call.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, saved_tensors_hooks

from safetrain.compat import autograd
from safetrain.guard import gradients
from safetrain.guard.buffers import Buffers
from safetrain.guard.gradients import EarlierGradients, Gradients, Graph, Peak
from safetrain.guard.losses import InnerDifferentiation
from safetrain.guard.parallel import ALONE
from safetrain.guard.passes import Batch, Failure, Objective, PassResult, PassSpec
from safetrain.guard.reach import Reach
from safetrain.guard.snapshot import Snapshot
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.plan import Plan
from safetrain.precision.rules.differentiation import differentiating
from safetrain.precision.scope import capturing
from safetrain.runtime.tensors import to_host
from safetrain.wrapping.boundary import Outputs
from safetrain.wrapping.curvature import Curvature, RoundedWeights, has_examples
from safetrain.wrapping.forward import Call
from safetrain.wrapping.habits import Range, ranges_of
from safetrain.wrapping.steps import Steps
from safetrain.wrapping.units import NoCollectives

_SAME = 0.1  # Kernels that sum in no fixed order move a 16-bit output by a few percent at most.


class Root(NamedTuple):
    """An output that is part of the call's graph."""

    position: int  # Among ``Outputs.tensors``.
    dtype: torch.dtype
    edge: GradientEdge | None


class Recorded(NamedTuple):
    """What forward has left for backward."""

    place: str
    plan: Plan
    roots: list[Root]
    leaves: list[Tensor]
    shares_graph: bool  # Whether part of it is older than the call, and so not ours to free.
    ranges: dict[int, Range]  # Of the outputs that the caller got, by position.


class Backward(Batch):
    is_whole = False

    def __init__(
        self,
        steps: Steps,
        recorded: Recorded,
        call: Call | None,
        cotangents: Sequence[Tensor | None],
        *,
        is_scaled: bool,
    ) -> None:
        """``is_scaled`` says that the cotangents carry a loss scale, whose owner checks them."""
        engine = steps.guard.engine
        super().__init__(
            engine, ALONE, call.snapshot if call else Snapshot(Reach(()), engine.device)
        )
        self._steps, self._recorded, self._call = steps, recorded, call
        pairs = zip(recorded.roots, cotangents, strict=True)
        self._reached = [(root, each) for root, each in pairs if each is not None]
        self._inner = call.inner if call else InnerDifferentiation(self.snapshot)
        self.observers = [*(call.observers if call else [self._inner]), NoCollectives()]
        self.loss, self.replays = f"@{recorded.place}", call is not None
        self.why_no_replay = "The call cannot be replayed: its inputs or state have changed since"
        self._retains = autograd.retains_graph() or recorded.shares_graph or call is None
        self._has_graph = self._reached[0][0].edge is not None
        self._dirty = not self._has_graph
        self._present: Snapshot | None = None  # The caller's state, while the call's is in place.
        self._curvature: Curvature | None = None
        self._is_scaled, self._is_given_nan = is_scaled, False
        # With an L1 norm of 1, as a mean's gradient has, one scale suits losses of any size.
        sizes = [torch.linalg.vector_norm(gradients.stored(each), 1) for _, each in self._reached]
        size = functools.reduce(lambda a, b: a + b.to(a.device), sizes)
        self._square = size * size  # It has to be finite, or an optimizer's state would not be.
        self._unit = power_of_two(size) if steps.guard.history.scales else None

    def compute(self, mode: PrecisionMode) -> Any:
        return self._call.run(mode) if self._call and self._is_replaying else None

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        checks = [self._square]
        if computed is None:
            edges = [root.edge for root, _ in self._reached]
            seeds = functools.partial(self._seeds, [(r.dtype, c) for r, c in self._reached])
            graph = None if spec.probe else Graph([], [])
            return Objective(None, checks, roots=edges, seeds=seeds, graph=graph)
        tensors = Outputs(computed[0], self.snapshot, computed[1]).tensors
        roots = [tensors[r.position] for r, _ in self._reached if r.position < len(tensors)]
        cotangents = [each for _, each in self._reached]
        if [each.shape for each in roots] != [each.shape for each in cotangents]:
            raise RuntimeError("the call's outputs have other shapes than in its first run")
        outputs = [each.detach() for each in roots]
        ranges = ranges_of(tensors, [root.position for root, _ in self._reached])
        checks += self._steps.habits[self._recorded.place].checks(ranges)
        share = torch.ones(())
        if self._curvature is not None:
            if spec.reference:
                self._curvature.fit(outputs, cotangents)
            cotangents, share = self._curvature.at(outputs, cotangents)
        pairs = [pair for pair in zip(roots, cotangents, strict=True) if pair[0].requires_grad]
        seeds = functools.partial(self._seeds, [(root.dtype, each) for root, each in pairs])
        return Objective((outputs, share), checks, roots=[root for root, _ in pairs], seeds=seeds)

    def scale_for(self, graph: Graph) -> float:
        return self._steps.guard.history.scale_of(self.loss or "")

    def gradients(
        self, mode: PrecisionMode, objective: Objective, graph: Graph, spec: PassSpec, peak: Peak
    ) -> Gradients:
        leaves = [leaf for leaf in self._recorded.leaves if leaf.requires_grad]
        seeds = objective.seeds(spec.scale or 1.0)
        run = functools.partial(
            autograd.capture, objective.roots, seeds, leaves, retain=self._retains
        )
        # A checkpoint of a library's own may call backward() itself, which writes to `.grad`.
        earlier = EarlierGradients(None, may_be_overwritten=False)
        self._inner.running = earlier, peak if spec.probe else None
        outer = capturing.set(True)
        try:
            # The leaves' hooks run later, on the true gradients.
            with gradients.hooks_replaced(leaves, gradients.ignore):
                captured = differentiating(mode, run) if objective.roots else ()
        finally:
            capturing.reset(outer)
            self._inner.running = None
            found = earlier.release()
        for leaf, each in zip(leaves, captured, strict=False):
            if each is not None:
                found[id(leaf)] = leaf, each + found[id(leaf)][1] if id(leaf) in found else each
        return found

    def run(self, spec: PassSpec) -> PassResult:
        result = super().run(spec)
        if self.passes == 1 and result.failure is Failure.FORWARD and not self._square.isfinite():
            self._is_given_nan, self.replays, self.retries = True, False, False
            self.why_no_replay = "Check the labels, and the loss code outside the model"
            if self._steps.habits[self._recorded.place].excused:
                self.why_no_replay += ". An output has held NaN or inf, in fp32 too"
        return result

    def counts(self, is_due: bool) -> bool:
        """Forward has, unless a promotion has started the count afresh."""
        return not self._steps.guard.history.tally.total

    def buffers(self) -> Buffers:
        return super().buffers() if self._is_replaying else Buffers(())

    def unit(self) -> float:
        return 1.0 if self._unit is None else float(self._unit)

    def with_outputs(self, result: PassResult) -> PassResult:
        seen = result
        if result.output is None or self.engine.plan is not self._recorded.plan:
            seen = self.run(PassSpec(self._recorded.plan, backward=False))
        if seen.ok:
            dtype, smooth = self.engine.setup.dtype, None
            # A first batch is far from any minimum, and is spared the pass.
            if self._steps.guard.history.batches and any(map(has_examples, seen.output[0])):
                with saved_tensors_hooks(_discard, _discard):  # It has no backward pass.
                    smooth = self.trial(self.all_fp32(), RoundedWeights(), backward=False).output
            self._curvature = Curvature(seen.output[0], smooth and smooth[0], dtype)
        return dataclasses.replace(result, output=seen.output)

    def rewind(self) -> None:
        if self._call is None:
            return
        if self._dirty and self._present is None:
            self._present = self.snapshot.present()
        super().rewind()

    def accept(self, result: PassResult) -> None:
        self._dirty = False

    def discard(self) -> bool:
        if self._is_given_nan and (self._is_scaled or self._steps.has_dropped):
            return False
        self._steps.drop()
        return True

    def close(self) -> None:
        """Return to the caller's state."""
        if self._present is not None:
            self.snapshot.restore()
            self._present.restore()

    def is_faithful(self, result: PassResult) -> bool:
        """False if it comes from a replay, in the same dtypes, whose outputs span other ranges."""
        if result.output is None or result.in_fp32 or self.engine.plan is not self._recorded.plan:
            return True
        for index, found in ranges_of(result.output[0], range(len(self._reached))).items():
            seen = self._recorded.ranges.get(self._reached[index][0].position, found)
            low, high, new_low, new_high = to_host([*seen, *found])
            size = max(map(abs, (low, high, new_low, new_high)))
            if max(abs(new_low - low), abs(new_high - high)) > _SAME * size:
                return False
        return True

    def unscaled(self, result: PassResult) -> list[tuple[Tensor, Tensor]]:
        """Each leaf with its true gradient."""
        factor = 1 / result.scale if self._unit is None else self._unit / result.scale
        return gradients.multiplied(result.gradients, factor)

    @property
    def _is_replaying(self) -> bool:
        return self._call is not None and (self.passes > 1 or not self._has_graph)

    def _seeds(self, pairs: list[tuple[torch.dtype, Tensor]], scale: float) -> list[Tensor]:
        if self._unit is None:
            return [each for _, each in pairs]
        factor = scale / self._unit
        return [_product(each, factor.to(each.device), dtype) for dtype, each in pairs]


def power_of_two(size: Tensor) -> Tensor:
    """The next above a size, so that dividing by it is exact."""
    return size.float().clamp(2.0**-64, 2.0**64).log2().ceil().exp2()


def _discard(saved: Any) -> Any:
    return None


def _product(cotangent: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In ``dtype``, without another fp32 tensor of that size."""
    if cotangent.layout is not torch.strided:
        return cotangent * factor
    return torch.mul(cotangent, factor, out=torch.empty_like(cotangent, dtype=dtype))
