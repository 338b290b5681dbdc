"""A call's backward pass in stages, so that DDP reduces one's gradients while the next runs.

Together the stages are the batch's first pass, with its one read at the end. Any later pass is of
the whole call, and serves only the parameters that have not had their gradients.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from safetrain.compat import autograd, operators
from safetrain.guard import gradients
from safetrain.guard.backward_code import Effects
from safetrain.guard.gradients import Gradients, Graph
from safetrain.guard.results import Checks, Failure, Objective, PassResult, PassSpec
from safetrain.guard.verdict import FAINT, is_faint
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.trust import PERIOD
from safetrain.runtime.tensors import to_host
from safetrain.wrapping.backward import Backward, Recorded
from safetrain.wrapping.cuts import Stage
from safetrain.wrapping.steps import Steps


class StagedBackward(Backward):
    """``advance`` runs a stage, and ``settle`` all that is left.

    Unless it ``may_be_late``, it reads after each stage whether the gradients are good.
    """

    def __init__(
        self,
        steps: Steps,
        recorded: Recorded,
        given: Mapping[int, Tensor],
        *,
        is_scaled: bool,
        may_be_late: bool,
    ) -> None:
        super().__init__(steps, recorded, given, is_scaled=is_scaled)
        # A faint stage costs a second pass if it is not read, and may well be faint again.
        was_faint = self.history.step - self.record.faint_stage_at < PERIOD
        self._may_be_late = may_be_late and self.retries and not was_faint
        self._scale = self.history.scale_of(self.loss or "")
        self._stage: Stage | None = None  # The one that is running, unless it is the last.
        self._pending: list[tuple[GradientEdge, Tensor]] | None = None  # What later ones start at.
        self._held: Gradients = {}  # Found, still scaled, and not handed over.
        self._effects: Effects | None = None
        self._error: Exception | None = None  # A stage's, which the last one raises again.
        self._checks: list[Checks] = []
        # For each stage that was handed over unread, its leaves, and whether they were good.
        self._unread: list[list[Tensor]] = []
        self._flags: list[Tensor] = []
        self._were_good: list[float] | None = None

    def advance(self, stage: Stage) -> list[Tensor | None] | None:
        """The true gradients of a stage's leaves, or zeros. None if it is time to ``settle``."""
        if self.engine.plan is not self._plan:
            return None
        self._stage = stage
        try:
            self._measure_cotangents()
            result = self._attempt(PassSpec(self._plan, self._scale))
            self._error = result.error
        except Exception as error:
            self._error = error
        self._stage, self.passes, self._dirty = None, 0, False
        if self._error is not None:
            return None
        found, is_good = result.gradients, self._is_good_so_far()
        is_whole = found.keys() <= set(map(id, stage.leaves))  # Else a nested backward has run.
        is_late = self._may_be_late and all(_is_plain(each) for _, each in found.values())
        if not (is_whole and (is_late or bool(is_good))):
            self._held = dict(found)
            found.clear()
            return None
        true = {id(leaf): x for leaf, x in self._unscaled(self._unshared(found))}
        found.clear()
        if is_late and true:
            # As integers, since a NaN times zero is a NaN.
            operators.multiply_([each.view(torch.int32) for each in true.values()], is_good.int())
            self._unread.append(stage.leaves)
            self._flags.append(is_good)
        return [true.get(id(leaf)) for leaf in stage.leaves]

    def zeroed(self) -> list[Tensor]:
        """The leaves that have been given zeros in place of their gradients."""
        if self._were_good is None:
            self._were_good = to_host(self._flags)
        pairs = zip(self._unread, self._were_good, strict=True)
        return [leaf for leaves, was_good in pairs if not was_good for leaf in leaves]

    def run(self, spec: PassSpec) -> PassResult:
        self._dirty |= not self.passes and spec.plan is not self._plan  # Undo the stages' hooks.
        result = super().run(spec)
        if self._is_first and result.ok and self.zeroed():
            self.record.faint_stage_at = self.history.step
            self._first = PassResult(None, result.scale)
            result.gradients.clear()
            return super().run(spec)
        return result

    def scale_for(self, graph: Graph) -> float:
        return self._scale if self._is_first else super().scale_for(graph)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        objective = super().objective(computed, spec)
        if not self._is_first:
            return objective
        if self._pending is None:
            self._pending = list(zip(objective.roots, objective.seeds(self._scale), strict=True))
        due: list[tuple[GradientEdge, Tensor]] = []
        pending, self._pending = self._pending, []
        for pair in pending:
            is_due = self._stage is None or pair[0].node in self._stage.nodes
            (due if is_due else self._pending).append(pair)
        seeds = [seed for _, seed in due]
        return objective._replace(roots=[edge for edge, _ in due], seeds=lambda scale: seeds)

    def gradients(
        self, mode: PrecisionMode, objective: Objective, graph: Graph, spec: PassSpec
    ) -> Gradients:
        if not self._is_first:
            return super().gradients(mode, objective, graph, spec)
        self.backward_code.effects = self._effects
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # Its frames lead back here.
        if (stage := self._stage) is None:
            return super().gradients(mode, objective, graph, spec)
        assert self._pending is not None
        try:
            found = self._differentiate(mode, objective, spec, stage.leaves, stage.edges)
        finally:
            self._effects = self.backward_code.effects
        self._pending += [(x, found.pop(id(x))[1]) for x in stage.edges if id(x) in found]
        return found

    def conclude(self, checks: Checks) -> PassResult:
        if not self._is_first:
            return super().conclude(checks)
        self._checks.append(checks)
        if self._stage is not None:
            return checks.unchecked
        stages, self._checks = self._checks, []
        values = iter(to_host([*self._flags, *(x for each in stages for x in each.scalars)]))
        take = functools.partial(itertools.islice, values)
        self._were_good = list(take(len(self._flags)))
        results = [each.result(list(take(len(each.scalars))), self.ranks) for each in stages]
        found = checks.unchecked.gradients
        while self._held:
            key, (leaf, each) = self._held.popitem()
            found[key] = leaf, each + found[key][1] if key in found else each
        failures = {each.failure for each in results}
        return dataclasses.replace(
            results[-1],
            failure=next(filter(failures.__contains__, Failure), None),
            norm=math.hypot(*(each.norm for each in results)),
            may_hide_overflow=any(each.may_hide_overflow for each in results),
            untested=any(each.untested for each in results),
        )

    @property
    def _is_first(self) -> bool:
        return self.passes == 1 and self._uses_graph

    def _is_good_so_far(self) -> Tensor:
        """On the device. If this is so, no rise of the scale can be called for later."""
        device = self.engine.device
        norms = [each.to(device) for checks in self._checks for each in checks.norms]
        norm = torch.linalg.vector_norm(torch.stack(norms)) if norms else self._square * 0
        floor = FAINT if is_faint(self.history, PassResult(None, self._scale)) else 0
        return (norm > floor) & (norm + self._square.to(device) < math.inf)

    def _unshared(self, found: Gradients) -> Gradients:
        """These are edited in place, and a sum's backward gives both its inputs one tensor."""
        others = (gradients.stored(each) for _, each in (*self._reached, *(self._pending or ())))
        used = set(map(autograd.storage_id, others))

        def own(gradient: Tensor) -> Tensor:
            numbers = gradients.stored(gradient)
            is_shared = autograd.storage_id(numbers) in used or 0 in numbers.stride()
            return gradient.clone() if is_shared else gradient

        return {key: (leaf, own(each)) for key, (leaf, each) in found.items()}


def _is_plain(gradient: Tensor) -> bool:
    is_dense = type(gradient) is Tensor and gradient.layout is torch.strided
    return is_dense and gradient.dtype is torch.float32
