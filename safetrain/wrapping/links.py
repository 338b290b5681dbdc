"""Gives the caller the whole gradient of an output from which other outputs were computed.

A gate is one node, so in the caller's graph its outputs do not depend on each other. Here they are
chained in the order in which they were made. If the caller asks for an output's gradient, each
later link works out its part and hands that down the chain. The part is taken off again before the
gate, whose own backward pass covers it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import autograd, compiler

# From an output's index, its gradient and earlier outputs' indices, to their parts of it.
Parts = Callable[[int, Tensor, list[int]], Sequence[Tensor | None]]


def linked(values: Sequence[Tensor], gated: Sequence[Tensor], parts: Parts) -> list[Tensor]:
    """``gated`` are the gate's outputs for the pass's ``values``."""
    chain, found, previous = _Chain(parts), list(gated), None
    order = sorted(range(len(values)), key=lambda i: autograd.node_number(values[i].grad_fn))
    for index in order:
        previous = found[index] = _Link.apply(chain, len(chain.links), gated[index], previous)
        if values[index].retains_grad:
            previous.retain_grad()
        # A hook outlives its tensor, so what is kept is the dict that it will be put in.
        previous.register_hook(print).remove()
        chain.links.append((index, weakref.ref(previous), autograd.tensor_hooks(previous)))
    return found


class _Chain:
    def __init__(self, parts: Parts) -> None:
        self.links: list[tuple[int, weakref.ref[Tensor], Any]] = []
        self._parts, self._asked = parts, list[int]()
        self._handed: dict[int, Tensor] = {}  # By place in the chain.
        self._backward: int | None = None

    def backward(self, place: int, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The gradients for the gate and for the previous link."""
        if (running := autograd.running_backward()) != self._backward:
            self._backward, self._handed = running, {}
            self._asked = self._asked_for()
        if gradient is not None and place in self._handed:
            gradient = gradient - self._handed.pop(place)
        if gradient is not None and (asked := [each for each in self._asked if each < place]):
            indices = [self.links[each][0] for each in asked]
            parts = self._parts(self.links[place][0], gradient, indices)
            for each, part in zip(asked, parts, strict=True):
                if part is not None:
                    self._handed[each] = part + self._handed[each] if each in self._handed else part
        return gradient, self._handed.get(place - 1)

    def _asked_for(self) -> list[int]:
        """The places of the outputs that retain their gradient, have a hook, or are ``inputs``."""
        nodes = () if autograd.is_for_all_leaves() else autograd.asked_nodes()
        named = {node.place for node in nodes if getattr(node, "chain", None) is self}
        return [
            place
            for place, (_, tensor, hooks) in enumerate(self.links)
            if place in named or hooks or getattr(tensor(), "retains_grad", False)
        ]


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chain: _Chain, place: int, gated: Tensor, previous: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.chain, ctx.place = chain, place
        return gated.detach()

    @staticmethod
    @compiler.never_compile_alone
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.chain.backward(ctx.place, gradient)
