"""The forward half of a wrapped call, as a batch for the guard."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain.compat import autograd
from safetrain.guard.locate import Watch
from safetrain.guard.losses import InnerDifferentiation
from safetrain.guard.parallel import ALONE
from safetrain.guard.passes import Batch, Failure, Objective, PassResult, PassSpec
from safetrain.guard.snapshot import Snapshot
from safetrain.guard.walks import reach_of
from safetrain.precision.engine import Engine
from safetrain.precision.mode import Observer, PrecisionMode
from safetrain.precision.plan import Plan
from safetrain.precision.scope import call_place, capturing
from safetrain.runtime.tensors import Args, Function, Kwargs, floats_in, tensors_in
from safetrain.wrapping.boundary import Inputs, Outputs, refuse_if_unguarded
from safetrain.wrapping.habits import Range, ranges_of
from safetrain.wrapping.steps import Steps
from safetrain.wrapping.units import Collectives


class Call(Observer):
    """A module's call with the state before it, so that it can be made again, also in backward."""

    def __init__(
        self, engine: Engine, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> None:
        self.module, self.forward = module, forward
        self.place = engine.tree.names.get(id(module), "")
        arguments = args, tuple(kwargs.items())
        reach = reach_of(engine.tree, [module], [*args, *kwargs.values()])
        self.inputs = Inputs(reach, engine.tree, arguments)
        self.snapshot = Snapshot(reach, engine.device)
        self.inner = InnerDifferentiation(self.snapshot)
        self.first_node, self._results = 0, 0

    @property
    def observers(self) -> list[Observer]:
        return [self.snapshot, self.inner, self]

    def run(self, mode: PrecisionMode) -> tuple[Any, list[Tensor]]:
        """What it returns, and the aliases that it was given."""
        self.first_node, self._results = autograd.next_node_number(), 0
        outer = capturing.set(True)
        try:
            with torch.enable_grad():
                (args, kwargs), aliases = self.inputs.alias()
                return call_place(mode, self.place, self.forward, args, dict(kwargs)), aliases
        finally:
            capturing.reset(outer)

    def on_result(self, result: Tensor) -> None:
        # A hook on the first is cheap, and it lies behind nearly anything that could slip out.
        if not self._results and result.requires_grad:
            self._results = 1
            result.register_hook(refuse_if_unguarded)

    def before_write(self, target: Tensor) -> None:
        """An alias is new in each pass, but its memory is the caller's."""
        if self.inputs.leaves and target.layout is torch.strided and target.requires_grad:
            storage = autograd.storage_id(target)
            for leaf in self.inputs.leaves.values():
                if leaf.layout is torch.strided and autograd.storage_id(leaf) == storage:
                    self.snapshot.before_write(leaf)


class Latest(NamedTuple):
    """What a pass has left."""

    outputs: Outputs
    aliases: list[Tensor]
    plan: Plan
    ranges: dict[int, Range]  # Of the floating outputs, by position.


class Forward(Batch):
    """The latest pass's graph hangs on ``outputs`` alone, so that a replay frees it."""

    differentiates = is_whole = False

    def __init__(self, steps: Steps, call: Call) -> None:
        super().__init__(steps.guard.engine, ALONE, call.snapshot)
        self._steps, self._call = steps, call
        self.observers = [*call.observers, Collectives(self.engine.tree)]
        self._habits = steps.habits[call.place]
        self.observers += [Watch()] if self._habits.returns_no_floats else []
        self.latest: Latest | None = None

    def compute(self, mode: PrecisionMode) -> Any:
        return self._call.run(mode)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        value, aliases = computed
        outputs = Outputs(value, self.snapshot, aliases)
        ranges = ranges_of(outputs.tensors, outputs.own)
        self.latest = Latest(outputs, aliases, spec.plan, ranges)
        # -inf may be a mask. And what is not differentiated, such as a metric, may be NaN.
        trained = {key: each for key, each in ranges.items() if outputs.tensors[key].requires_grad}
        checks = self._habits.checks(trained)
        doubts = [-lowest for lowest, _ in ranges.values()]
        doubts += [
            each[1]
            for key, each in ranges.items()
            if key not in trained or key in self._habits.excused
        ]
        if not (ranges or self._habits.returns_no_floats or self.engine.device.type == "meta"):
            self._habits.returns_no_floats = True
            doubts.append(torch.tensor(math.inf))  # This once, as nothing has watched it.
        return Objective(None, checks, doubts)

    def counts(self, is_due: bool) -> bool:
        return self._steps.counts

    def run(self, spec: PassSpec) -> PassResult:
        result = super().run(spec)
        if result.failure is Failure.FORWARD and spec.plan.places >= {*self.engine.half_places()}:
            result = self._excused(spec, result)
        if self.passes == 1 and self._steps.has_dropped and not result.ok:
            # A NaN that an earlier call has handed on is neither looked into nor counted again.
            inputs = floats_in(list(self._call.inputs.leaves.values()))
            self.replays = all(each.detach().isfinite().all() for each in inputs)
        return result

    def _excused(self, spec: PassSpec, result: PassResult) -> PassResult:
        """fp32 too may make a NaN or an inf of sound inputs. Backward shows if the loss minds."""
        assert self.latest is not None
        outputs, before = self.latest.outputs.tensors, self._habits.excused
        trained = {k: each for k, each in self.latest.ranges.items() if outputs[k].requires_grad}
        inputs = [*tensors_in(self._call.inputs.arguments), *self.engine.tree.parameters.values()]
        if not self._habits.excuse(trained, inputs):
            return result
        if not (result := super().run(spec)).ok:
            self._habits.excused = before
        return result

    def rewind(self) -> None:
        if self._dirty:
            self.latest = None
        super().rewind()

    def accept(self, result: PassResult) -> None:
        self._dirty = False

    def discard(self) -> bool:
        self.rewind()
        self._steps.drop()
        return self.replays

    @contextlib.contextmanager
    def aside(self, latest: PassResult) -> Iterator[None]:
        kept, first_node = self.latest, self._call.first_node
        with super().aside(latest):
            yield
        self.latest, self._call.first_node = kept, first_node
