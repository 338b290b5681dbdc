"""A module's call with the state before it, so that it can be made more than once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compat import autograd
from safetrain.compat import modules as private
from safetrain.guard.losses import InnerDifferentiation
from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.state.walks import ModelState, reach_of
from safetrain.precision.engine import Engine
from safetrain.precision.mode import Observer, PrecisionMode
from safetrain.precision.scope import call_place, capturing
from safetrain.runtime.tensors import Args, Function, Kwargs
from safetrain.wrapping.boundary import Inputs, Masks, Outputs

NOT_REPEATABLE = "The call cannot be replayed"


def is_stuck_in_16_bits(derivative: Any) -> bool:
    """Whether this is a ``Derivative`` that has only the graph that its call has recorded."""
    return derivative is not None and not derivative.replays


class Call(Observer):
    """With no module, it is a derivative of a call. ``leaves`` are those to use for inputs, by id.

    As a context manager, it gives the caller's containers their own tensors back.
    """

    def __init__(
        self,
        engine: Engine,
        module: nn.Module | None,
        forward: Function,
        args: Args,
        kwargs: Kwargs,
        leaves: Mapping[int, Tensor] | None = None,
        state: ModelState | None = None,
    ) -> None:
        self.module, self.forward, self.args, self.kwargs = module, forward, args, kwargs
        self.place = engine.tree.names.get(id(module), "")
        self.derivative = forward if module is None else None
        modules = [] if module is None else [module]
        reach = reach_of(engine.tree, modules, [*args, *kwargs.values()], state)
        self.inputs = Inputs(reach, (args, tuple(kwargs.items())), leaves or {})
        self.snapshot = Snapshot(reach, engine.device)
        self.inner = InnerDifferentiation(self.snapshot)
        self.masks, self.first_node, self.has_run = Masks(), 0, False

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *exception: object) -> None:
        self.inputs.substitute(self.inputs.originals)

    @property
    def observers(self) -> list[Observer]:
        return [self.snapshot, self.inner, self.masks, self]

    def run(self, mode: PrecisionMode) -> tuple[Any, list[Tensor]]:
        """What it returns, and the aliases that it was given."""
        self.first_node, self.has_run = autograd.next_node_number(), True
        outer = capturing.set(True)
        try:
            with torch.enable_grad():
                (args, kwargs), aliases = self.inputs.alias()
                self.snapshot.follow(aliases)
                return call_place(mode, self.place, self.forward, args, dict(kwargs)), aliases
        finally:
            capturing.reset(outer)

    def shares_its_graph(self, nodes: list[Any]) -> bool:
        """Whether some of a pass's nodes are older than it, as all derivatives' are."""
        return self.module is None or self.inner.has_older(nodes, self.first_node)

    def can_be_audited(self) -> bool:
        """Not while a checkpoint repeats it, nor before lazy layers have drawn their weights."""
        is_lazy = any(private.is_lazy(vars(each)) for each in self.snapshot.reach.lazy)
        return not is_lazy and autograd.running_backward() is None

    def outputs(self, computed: tuple[Any, list[Tensor]]) -> Outputs:
        """Of what ``run`` has returned."""
        return Outputs(computed[0], self.snapshot, computed[1])

    def before_write(self, target: Tensor) -> None:
        """An alias is new in each pass, but its memory is the caller's."""
        if self.inputs.leaves and target.layout is torch.strided and target.requires_grad:
            storage = autograd.storage_id(target)
            for leaf in self.inputs.leaves.values():
                if leaf.layout is torch.strided and autograd.storage_id(leaf) == storage:
                    self.snapshot.before_write(leaf)
