"""A call's gradient as a function in its own right: to differentiate again, or of an output."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from safetrain.compat import modes
from safetrain.errors import PrecisionError
from safetrain.guard import gradients
from safetrain.guard.backward_code import Effects
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, active_mode
from safetrain.runtime.tensors import Function, map_tuples
from safetrain.wrapping.backward import Recorded, Root
from safetrain.wrapping.replay import Repeat

# Whether a batch of gradients is being computed with a graph, which has to join the caller's.
_joins_the_caller: ContextVar[bool] = ContextVar("joins_the_caller", default=False)
_CANNOT_JOIN = (
    "a vectorized gradient with create_graph=True has to replay a wrapped model's call, and this "
    "call cannot be repeated; pass vectorize=False, or is_grads_batched=False"
)


class Derivative:
    """From the cotangents of the roots ``given``, the gradients of leaves, or of roots by index.

    It differentiates the recorded graph. A pass in other dtypes has to replay the call, which it
    does only if that can be repeated. ``originals`` are the caller's tensors, by the leaves' ids.
    """

    def __init__(
        self,
        engine: Engine,
        recorded: Recorded,
        given: Sequence[int],
        wanted: Sequence[Tensor | int],
        originals: Mapping[int, Tensor],
        *,
        runs_hooks: bool,
    ) -> None:
        self._engine, self._recorded, self._plan = engine, recorded, engine.plan
        self._given, self._wanted, self._originals = given, wanted, originals
        self._runs_hooks, self._creates_graph = runs_hooks, torch.is_grad_enabled()

    @functools.cached_property
    def replays(self) -> bool:
        replay = self._recorded.replay
        with self._engine.suspended():
            return replay is not None and replay.is_faithful(self._engine)

    def __call__(self, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        mode = active_mode()
        assert mode is not None
        if not self._runs_hooks:
            mode.call_hook = functools.partial(_without_effects, weakref.proxy(mode))
        # An observer of operators, as in an audit or a search, has to see those of forward.
        joins, is_observed = _joins_the_caller.get(), bool(mode.hooks["call"])
        if (joins or is_observed or mode.plan is not self._plan) and self.replays:
            replay, recorded = self._recorded.replay, self._recorded.roots
            assert replay is not None
            wanted = [self._originals.get(id(x), x) if joins else x for x in self._wanted]
            with replay.call(self._engine, is_cut=not joins) as call:
                outputs = call.outputs(replay.run(call, self._engine, mode))
                found = {root.position: outputs.root_at(root.position) for root in recorded}
                # Other dtypes may draw other masks, or make other choices.
                if is_observed or replay.is_repeated_by(Repeat.of(found), exactly=False):
                    return self._differentiate(roots_of(found), wanted, cotangents)
        if joins:
            raise PrecisionError(_CANNOT_JOIN)
        return self._differentiate(self._recorded.roots, self._wanted, cotangents)

    def in_fp32(self, cotangents: Sequence[Tensor], *, creates_graph: bool) -> Any:
        """For a batch of gradients, which cannot be checked."""
        engine = self._engine
        plan = engine.plan_with(engine.half_places()) if self.replays else self._plan
        mode, outer = PrecisionMode(engine.setup, plan), _joins_the_caller.set(creates_graph)
        try:
            with engine.passing(mode), engine.forward(mode), torch.enable_grad():
                return self(*cotangents)
        finally:
            _joins_the_caller.reset(outer)

    def _differentiate(
        self, roots: Sequence[Root], wanted: Sequence[Tensor | int], cotangents: Sequence[Tensor]
    ) -> tuple[Tensor | None, ...]:
        edges = [roots[index].edge for index in self._given]
        seeds = [x.to(roots[i].dtype) for i, x in zip(self._given, cotangents, strict=True)]
        inputs: Any = [roots[each].edge if isinstance(each, int) else each for each in wanted]
        leaves = [each for each in inputs if isinstance(each, Tensor) and each.is_leaf]
        with gradients.hooks_replaced(leaves, gradients.ignore):
            return torch.autograd.grad(
                edges,
                inputs,
                seeds,
                retain_graph=True,
                create_graph=self._creates_graph,
                allow_unused=True,
            )


def _without_effects(mode: PrecisionMode, hook: Function, *args: Any) -> Any:
    """Call the user's hook only for what it does to the gradient."""
    effects = Effects()
    with modes.without_torch_function():
        effects.save(hook, args[0])
    mode.hooks["before_write"].append(effects.writes.save)
    try:
        result = hook(*args)
        return map_tuples(torch.clone, result)
    finally:
        mode.hooks["before_write"].pop()
        with modes.without_torch_function():
            effects.undo()


def roots_of(outputs: Mapping[int, Tensor]) -> list[Root]:
    return [Root(key, each.dtype, get_gradient_edge(each)) for key, each in outputs.items()]
