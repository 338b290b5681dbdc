"""One batch as a transaction: it can be run any number of times, then accepted or undone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.errors import ConfigError, SafetrainError
from safetrain.guard import gradients, strangers, verdict
from safetrain.guard.gradients import EarlierGradients, Gradients
from safetrain.guard.ranks import Ranks
from safetrain.guard.snapshot import Snapshot
from safetrain.precision import torch_private
from safetrain.precision.casting import map_tensors, tensors_in, widen
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, Tally
from safetrain.precision.places import Placement
from safetrain.precision.rules.differentiation import run_backward

# What a NaN or a 16-bit tensor can make code raise. Anything else goes straight to the user.
_SYMPTOMS = (RuntimeError, ValueError, ArithmeticError, AssertionError, IndexError, TypeError)


@dataclass
class Outcome:
    """What one pass gave. The flags and the norm are the same on every rank."""

    scale: float
    result: Any = None  # What the function returned, detached and in fp32.
    error: Exception | None = None
    gradients: Gradients = field(default_factory=dict)  # Still scaled.
    includes_earlier: bool = False
    raised: bool = False
    forward_ok: bool = False
    ok: bool = False
    norm: float = 0.0
    # It divided by inf, or its loss is a constant, as after `if not loss.isfinite()`.
    may_hide_overflow: bool = False
    tally: Tally = field(default_factory=Tally)


class BatchMode(PrecisionMode):
    """Reports to its batch what the user's function does behind the batch's back."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.engine.setup)
        self.tree, self.snapshot = batch.engine.tree, batch.snapshot
        self.divisors: list[Tensor] = []  # The largest magnitude of each.
        self.earlier: EarlierGradients | None = None  # Set while backward runs.

    def may_skip_inner_calls(self) -> bool:
        return not self.tallies

    def reads_alarms(self) -> bool:
        return True

    def before_edit(self, target: Tensor) -> None:
        self.snapshot.before_edit(target)

    def before_division(self, divisor: Tensor) -> None:
        self.divisors.append(divisor.detach().abs().amax())

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        if accumulates:
            leaves = gradients.survey(list(tensors_in(roots))).leaves
            if self.earlier is None:
                self.snapshot.save_gradients(leaves)
            else:  # A reentrant checkpoint, whose parameters the outer graph does not show.
                self.earlier.hold(leaf for leaf in leaves if isinstance(leaf, nn.Parameter))
        return run()


class Batch:
    """A loss function and the state before it. Every pass starts from that state."""

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks,
        function: Callable[[], Any],
        *,
        retain_graph: bool | None,
        inputs: Any,
    ) -> None:
        self.engine, self.ranks, self.function = engine, ranks, function
        # None retains only a graph from outside the function, which a replay would need again.
        self.retain_graph = retain_graph
        self.inputs = inputs
        self.snapshot = Snapshot(
            engine.tree, engine.device, strangers.buffer_slots(function, engine.tree)
        )
        self.alarms: list[Tensor] = []  # From a forward pass that ran elsewhere.
        self.keeps_state = False  # If so, that forward pass is not undone between passes.
        self.tallies = True
        self.passes = 0
        self._reach: str | None = None
        self._dirty = self._has_outer_graph = False

    def run(self, scale: float, placement: Placement | None = None) -> Outcome:
        """A pass that may be accepted."""
        carries = self.ranks.reduces_in_place or not self.engine.mixed  # fp32 keeps plain bits so.
        mode = BatchMode(self)
        mode.tallies = self.tallies or self.passes > 0
        return self._pass(mode, placement, scale, carries=carries)

    def trial(
        self,
        scale: float | None,
        placement: Placement | None = None,
        mode: BatchMode | None = None,
        *,
        before: Callable[[], object] | None = None,
    ) -> Outcome:
        """An eager pass to learn from. Without a scale it has no backward pass."""
        with eagerly():
            outcome = self._pass(mode or BatchMode(self), placement, scale, before=before)
        if self.ranks.reuses_gradients:
            outcome.gradients = {k: (p, g.clone()) for k, (p, g) in outcome.gradients.items()}
        return outcome

    def all_fp32(self) -> Placement:
        """With a graph from outside, only by scope: its checkpoints must repeat what they did."""
        if self._has_outer_graph and not self.engine.placement.places:
            return Placement.by_scope_alone(self.engine.tree, self.engine.setup)
        return self.engine.placement_with(self.engine.half_places())

    def reach(self, outcome: Outcome) -> str:
        """Which optimizers the loss feeds. Each such loss is audited on its own schedule."""
        optimizers = self.engine.optimizers
        if self._reach is None and len(optimizers) > 1:
            fed = (
                any(
                    id(p) in outcome.gradients
                    for group in each.param_groups
                    for p in group["params"]
                )
                for each in optimizers
            )
            counts = self.ranks.sum(list(map(float, fed)))
            self._reach = ",".join(str(index) for index, count in enumerate(counts) if count)
        return self._reach or "all"

    def undo(self) -> None:
        if self._dirty:
            self.ranks.reset()
            self.snapshot.restore()
        self._dirty = False

    def accept(self, outcome: Outcome) -> None:
        """Keep what the latest pass did."""
        gradients.commit(outcome.gradients, outcome.scale, include_earlier=outcome.includes_earlier)
        if self.engine.mixed:
            self.engine.tree.widen_buffers()
            self.snapshot.widen_new_attributes()
        self._dirty = False

    def _pass(
        self,
        mode: BatchMode,
        placement: Placement | None,
        scale: float | None,
        *,
        carries: bool = False,
        before: Callable[[], object] | None = None,
    ) -> Outcome:
        if not self.keeps_state:
            self.undo()
        if before is not None:
            before()
        self.passes += 1
        self._dirty = True
        outcome = Outcome(scale or 1.0, includes_earlier=carries, tally=mode.tally)
        placement = placement or self.engine.placement
        first_node = torch_private.next_node_number()
        with self.engine.placed(mode, placement), self.ranks.in_lockstep():
            try:
                with self.engine.forward(mode, placement):
                    result = self.function()
            except Exception as error:
                if not _may_be_symptom(error):
                    raise
                outcome.error = error
            # Agreed before backward: a rank that raised would miss the others' reduction.
            outcome.raised = self.ranks.any(outcome.error is not None)
            if outcome.raised:
                return outcome
            loss = loss_of(result)
            if scale is not None and loss.requires_grad:
                try:
                    self._backward(mode, loss, outcome, first_node)
                except Exception as error:
                    if self.ranks.many or not _may_be_symptom(error):
                        raise
                    outcome.error, outcome.raised = error, True
        if not outcome.raised:
            outcome.result = map_tensors(lambda tensor: widen(tensor.detach()), result)
            self._judge(outcome, mode, constant=loss.is_leaf)
        return outcome

    def _backward(self, mode: BatchMode, loss: Tensor, outcome: Outcome, first_node: int) -> None:
        graph = gradients.survey([loss], first_node)
        self._has_outer_graph = graph.has_older_nodes
        retain = graph.has_older_nodes if self.retain_graph is None else self.retain_graph
        earlier = mode.earlier = EarlierGradients(
            outcome.scale if outcome.includes_earlier else None,
            may_be_overwritten=self.ranks.reuses_gradients,
        )
        try:
            earlier.hold(graph.leaves)
            if self.ranks.many or self.ranks.sharded or not self.engine.mixed:
                # These write to parameters that this rank's graph does not show.
                earlier.hold(p for p in self.engine.tree.parameters.values() if p.requires_grad)
            if self.engine.mixed:
                loss = widen(loss)
                seed = torch.full_like(loss, outcome.scale)
                with gradients.hooks_unscaled(graph.leaves, outcome.scale):
                    run_backward(mode, loss, seed, retain_graph=retain, inputs=self.inputs)
            else:
                loss.backward(retain_graph=retain, inputs=self.inputs)
        finally:
            outcome.gradients = earlier.release()

    def _judge(self, outcome: Outcome, mode: BatchMode, *, constant: bool) -> None:
        loss = loss_of(outcome.result)
        scalars = [loss.reshape(()) if loss.ndim else loss, *mode.alarms, *self.alarms]
        stored = gradients.all_stored(outcome.gradients.values())
        local = verdict.read(scalars, self.snapshot.buffers, stored, mode.divisors)
        bad_forward, bad_gradients, doubts, squared_norm = self.ranks.sum(
            [
                not local.forward_finite,
                not local.gradients_finite,
                constant or not local.divisors_finite,
                local.squared_norm,
            ]
        )
        outcome.forward_ok = not bad_forward
        outcome.ok = not (bad_forward or bad_gradients)
        outcome.may_hide_overflow = bool(doubts)
        outcome.norm = math.sqrt(squared_norm)


def loss_of(result: Any) -> Tensor:
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor):
        raise ConfigError(
            f"backward() needs a loss tensor or (loss, extras), but got {type(loss).__name__}"
        )
    if loss.numel() != 1:
        raise ConfigError(
            f"the loss has shape {tuple(loss.shape)}; reduce it to one number, as with .mean()"
        )
    return loss


def _may_be_symptom(error: Exception) -> bool:
    symptom = isinstance(error, _SYMPTOMS) or type(error) is Exception
    return symptom and not isinstance(error, SafetrainError | torch.OutOfMemoryError)


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Run compiled code as it was written, so that a mode sees each operator."""
    if not torch_private.compiler_loaded():
        return contextlib.nullcontext()
    return torch.compiler.set_stance("force_eager")
