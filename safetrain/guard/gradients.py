"""Keeps a pass's gradients apart from those already in ``.grad`` until the pass is accepted."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.precision import torch_private
from safetrain.precision.scope import NOTHING

Gradients = dict[int, tuple[Tensor, Tensor]]  # By the id of a leaf: the leaf and its gradient.
_DENSE = torch.strided


class Graph(NamedTuple):
    leaves: list[Tensor]
    has_older_nodes: bool


def survey(roots: Iterable[Tensor], first_node_number: int = 0) -> Graph:
    """The leaves that ``roots`` reach, and whether a node on the way predates the given number."""
    leaves = [root for root in roots if root.is_leaf and root.requires_grad]
    nodes: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen: set[Any] = {None, *nodes}
    for node in nodes:
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                if type(following) is torch_private.LeafNode:
                    leaves.append(following.variable)
                else:
                    nodes.append(following)
    oldest = min(map(torch_private.node_number, nodes), default=first_node_number)
    return Graph(leaves, oldest < first_node_number)


class EarlierGradients:
    """Takes ``.grad`` away from leaves for one backward pass, and gives it back.

    With ``carried_scale``, a scaled copy stays in place for the pass to add to. DDP needs that,
    as it reduces whatever it finds in ``.grad``, including what ``no_sync`` held back.
    """

    def __init__(self, carried_scale: float | None, *, may_be_overwritten: bool) -> None:
        self._scale = carried_scale
        self._may_be_overwritten = may_be_overwritten
        self._held: dict[int, tuple[Tensor, Tensor | None]] = {}

    def hold(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) in self._held:
                continue
            earlier = leaf.grad
            if earlier is not None:
                if self._may_be_overwritten:  # It is a view of one of DDP's buckets.
                    earlier = earlier.clone()
                leaf.grad = None if self._scale is None else earlier * self._scale
            self._held[id(leaf)] = leaf, earlier

    def release(self) -> Gradients:
        """Put the earlier gradients back, and return the pass's."""
        fresh = {}
        for key, (leaf, earlier) in self._held.items():
            if (gradient := leaf.grad) is not None:
                fresh[key] = leaf, gradient
            leaf.grad = earlier
        return fresh


def hooks_unscaled(
    leaves: Iterable[Tensor], scale: float
) -> contextlib.AbstractContextManager[None]:
    """Show a leaf's hooks its true gradient, so that one that clamps or adds noise is right."""
    hooks = list(filter(None, map(torch_private.tensor_hooks, leaves)))
    return _unscaling(hooks, scale) if hooks else NOTHING


@contextlib.contextmanager
def _unscaling(leaves_hooks: list[dict[int, Any]], scale: float) -> Iterator[None]:
    def on_true_gradient(hook: Callable[[Tensor], Any], gradient: Tensor) -> Tensor | None:
        changed = hook(true := gradient / scale)
        # The zero keeps an overflow visible that a clamp would hide.
        return (true if changed is None else changed) * scale + 0 * gradient

    found = [(hooks, dict(hooks)) for hooks in leaves_hooks]
    for hooks, originals in found:
        hooks.update((key, functools.partial(on_true_gradient, h)) for key, h in originals.items())
    try:
        yield
    finally:
        for hooks, originals in found:
            hooks.update((key, hook) for key, hook in originals.items() if key in hooks)


def stored(gradient: Tensor) -> Tensor:
    """The dense, local tensor that holds a gradient's numbers."""
    if type(gradient) is not Tensor:
        gradient = torch_private.local_shard(gradient)
    return gradient if gradient.layout is torch.strided else torch_private.sparse_values(gradient)


def all_stored(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [g if type(g) is Tensor and g.layout is _DENSE else stored(g) for _, g in pairs]


def commit(gradients: Gradients, scale: float, *, include_earlier: bool) -> None:
    """Unscale an accepted pass's gradients and add them to ``.grad``."""
    pairs = list(gradients.values())
    if pairs and scale != 1:
        numbers = all_stored(pairs)
        # DDP's gradients share a bucket, and never overlap.
        if not include_earlier and len(set(map(torch_private.storage_id, numbers))) < len(pairs):
            pairs = list(_unshared(pairs))
            numbers = all_stored(pairs)
        torch_private.multiply_(numbers, 1 / scale)
    for leaf, gradient in pairs:
        earlier = leaf.grad
        if earlier is None:
            leaf.grad = gradient
        elif earlier.layout is not torch.strided:
            leaf.grad = gradient if include_earlier else gradient + earlier
        elif include_earlier:
            earlier.copy_(gradient)
        else:
            earlier.add_(gradient)


def _unshared(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Autograd may give two leaves views of one tensor, which would then be unscaled twice."""
    storages = set()
    for leaf, gradient in pairs:
        storage = torch_private.storage_id(stored(gradient))
        shared = storage in storages and type(gradient) is Tensor  # FSDP's are as DDP's.
        storages.add(storage)
        yield leaf, gradient.clone() if shared else gradient
