"""A call's gradient as a function in its own right: to differentiate again, or of an output."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from safetrain.guard import gradients
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, active_mode
from safetrain.wrapping.backward import Recorded, Root
from safetrain.wrapping.replay import checksums_of


class Derivative:
    """From the cotangents of the roots ``given``, the gradients of leaves, or of roots by index.

    It differentiates the recorded graph. A pass in other dtypes has to replay the call, which it
    does only if that can be repeated.
    """

    def __init__(
        self,
        engine: Engine,
        recorded: Recorded,
        given: Sequence[int],
        wanted: Sequence[Tensor | int],
    ) -> None:
        self._engine, self._recorded, self._plan = engine, recorded, engine.plan
        self._given, self._wanted = given, wanted

    @functools.cached_property
    def replays(self) -> bool:
        replay = self._recorded.replay
        with self._engine.suspended():
            return replay is not None and replay.is_faithful(self._engine)

    def __call__(self, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        mode = active_mode()
        assert mode is not None
        # An observer of operators, as in an audit or a search, has to see those of forward.
        if (mode.plan is not self._plan or mode.hooks["call"]) and self.replays:
            return self._replayed(mode, self._wanted, cotangents, is_cut=True)
        return self._differentiate(self._recorded.roots, self._wanted, cotangents)

    def in_fp32(self, cotangents: Sequence[Tensor], originals: Mapping[int, Tensor]) -> Any:
        """For a batch of gradients, which cannot be checked. It is part of the caller's graph."""
        engine, replays = self._engine, self.replays
        plan = engine.plan_with(engine.half_places()) if replays else self._plan
        mode = PrecisionMode(engine.setup, plan)
        with engine.passing(mode), engine.forward(mode):
            if not replays:
                return self(*cotangents)
            wanted = [originals.get(id(each), each) for each in self._wanted]
            return self._replayed(mode, wanted, cotangents, is_cut=False)

    def _replayed(
        self,
        mode: PrecisionMode,
        wanted: Sequence[Tensor | int],
        cotangents: Sequence[Tensor],
        *,
        is_cut: bool,
    ) -> tuple[Tensor | None, ...]:
        engine, replay = self._engine, self._recorded.replay
        assert replay is not None
        with replay.call(engine, is_cut=is_cut) as call:
            outputs = call.outputs(replay.run(call, engine, mode))
            found = {root.position: outputs.root_at(root.position) for root in self._recorded.roots}
            # Other dtypes may draw other masks, or make other choices.
            if mode.hooks["call"] or replay.is_repeated_by(checksums_of(found), exactly=False):
                return self._differentiate(roots_of(found), wanted, cotangents)
        return self._differentiate(self._recorded.roots, self._wanted, cotangents)

    def _differentiate(
        self, roots: Sequence[Root], wanted: Sequence[Tensor | int], cotangents: Sequence[Tensor]
    ) -> tuple[Tensor | None, ...]:
        edges = [roots[index].edge for index in self._given]
        seeds = [x.to(roots[i].dtype) for i, x in zip(self._given, cotangents, strict=True)]
        inputs: Any = [roots[each].edge if isinstance(each, int) else each for each in wanted]
        leaves = [each for each in inputs if isinstance(each, Tensor) and each.is_leaf]
        with gradients.hooks_replaced(leaves, gradients.ignore):
            return torch.autograd.grad(edges, inputs, seeds, create_graph=True, allow_unused=True)


def roots_of(outputs: Mapping[int, Tensor]) -> list[Root]:
    return [Root(key, each.dtype, get_gradient_edge(each)) for key, each in outputs.items()]
