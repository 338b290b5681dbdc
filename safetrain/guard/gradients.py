"""Keeps a pass's gradients apart from those already in ``.grad`` until the pass is accepted."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from safetrain.compact import gradients as exact
from safetrain.compat import autograd, dispatch, operators
from safetrain.precision.hooks import is_users
from safetrain.precision.scope import NOTHING

Gradients = dict[int, tuple[Tensor, Tensor]]  # By the id of a leaf: the leaf and its gradient.
_DENSE = torch.strided
_edges, _node = operator.attrgetter("next_functions"), operator.itemgetter(0)


class Graph(NamedTuple):
    leaves: list[Tensor]
    nodes: list[Any]  # Without the leaves', breadth first.
    kinds: Counter[type]  # Of the nodes.


def survey(roots: Iterable[Any]) -> Graph:
    """What lies behind some tensors or gradient edges."""
    first: list[Any] = [
        each.node if isinstance(each, GradientEdge) else each.grad_fn or _leaf_node(each)
        for each in roots
        if isinstance(each, GradientEdge) or each.requires_grad
    ]
    leaves: list[Tensor] = []
    nodes: list[Any] = []
    seen: set[Any] = {None}
    # A graph has thousands of nodes, so the list feeds itself through iterators written in C.
    earlier = map(_node, itertools.chain.from_iterable(map(_edges, nodes)))
    for node in itertools.filterfalse(seen.__contains__, itertools.chain(first, earlier)):
        seen.add(node)
        if type(node) is autograd.LeafNode:
            leaves.append(node.variable)
        else:
            nodes.append(node)
    return Graph(leaves, nodes, Counter(map(type, nodes)))


def _leaf_node(leaf: Tensor) -> Any:
    return get_gradient_edge(leaf).node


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
                exact.copy_low_bits(leaf.grad, earlier)
            self._held[id(leaf)] = leaf, earlier

    def release(self) -> Gradients:
        """Put the earlier gradients back, and return the pass's."""
        fresh = {}
        for key, (leaf, earlier) in self._held.items():
            if (gradient := leaf.grad) is not None:
                fresh[key] = leaf, gradient
            leaf.grad = earlier
        return fresh


def hooks_replaced(
    leaves: Iterable[Tensor], call: Callable[[Any, Tensor], Tensor | None]
) -> contextlib.AbstractContextManager[None]:
    """For a block, have ``call(hook, gradient)`` run in place of each hook of the leaves."""
    hooks = list(filter(None, map(autograd.tensor_hooks, leaves)))
    return _replacing(hooks, call) if hooks else NOTHING


class _Replaced(functools.partial[Any]):
    """Its only argument is the hook that it stands for."""


def _original(hook: Any) -> Any:
    return hook.args[0] if isinstance(hook, _Replaced) else hook


@contextlib.contextmanager
def _replacing(leaves_hooks: list[dict[int, Any]], call: Callable[..., Any]) -> Iterator[None]:
    found = [(hooks, dict(hooks)) for hooks in leaves_hooks]

    def restore() -> None:
        for hooks, originals in found:
            # After Ctrl-C an outer block may have ended first, and put the user's hooks back.
            replaced = [key for key in originals if isinstance(hooks.get(key), _Replaced)]
            hooks.update((key, originals[key]) for key in replaced)

    try:
        for hooks, originals in found:
            hooks.update((key, _Replaced(call, _original(hook))) for key, hook in originals.items())
        yield
        restore()
    except BaseException:  # Also Ctrl-C in the line above.
        restore()
        raise


def ignore(hook: Callable[[Tensor], Any], gradient: Tensor) -> None:
    """Leave a hook out."""


def accumulation_hooks_postponed(
    leaves: Iterable[Tensor],
) -> contextlib.AbstractContextManager[None]:
    """For a block, leave out the user's hooks that read ``.grad``. ``commit`` calls them."""
    hooks = list(filter(None, map(autograd.accumulation_hooks, leaves)))
    return _replacing(hooks, _unless_users) if hooks else NOTHING


def spare_hooks(leaves: Sequence[Tensor]) -> None:
    """A node is about to give these no gradient, and autograd would still call their hooks."""
    stack = contextlib.ExitStack()
    for leaf in leaves:
        stack.enter_context(hooks_replaced([leaf], _unless_missing))
        if hooks := autograd.accumulation_hooks(leaf):
            call = functools.partial(_unless_unchanged, _state_of_gradient(leaf))
            stack.enter_context(_replacing([hooks], call))
    dispatch.after_backward(stack.close)


def _unless_missing(hook: Callable[[Any], Any], gradient: Tensor | None) -> Any:
    return None if gradient is None and is_users(hook) else hook(gradient)


def _unless_unchanged(before: object, hook: Callable[[Tensor], Any], leaf: Tensor) -> None:
    if _state_of_gradient(leaf) != before or not is_users(hook):
        hook(leaf)


def _state_of_gradient(leaf: Tensor) -> object:
    return None if leaf.grad is None else (id(leaf.grad), autograd.version(leaf.grad))


def _unless_users(hook: Callable[[Tensor], Any], leaf: Tensor) -> None:
    if not is_users(hook):
        hook(leaf)


def stored(gradient: Tensor) -> Tensor:
    """The dense, local tensor that holds a gradient's numbers."""
    if type(gradient) is not Tensor:
        gradient = autograd.local_shard(gradient)
    return gradient if gradient.layout is torch.strided else autograd.sparse_values(gradient)


def all_stored(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [g if type(g) is Tensor and g.layout is _DENSE else stored(g) for _, g in pairs]


@contextlib.contextmanager
def on_host(gradients: Gradients) -> Iterator[None]:
    """Make room on the device for another pass's gradients."""
    devices = {key: g.device for key, (_, g) in gradients.items() if type(g) is Tensor}
    for key in devices:
        gradients[key] = gradients[key][0], gradients[key][1].cpu()
    yield
    for key, device in devices.items():
        gradients[key] = gradients[key][0], gradients[key][1].to(device)


def multiplied(gradients: Gradients, factor: float | Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each leaf with its gradient, which is multiplied in place."""
    pairs = list(gradients.values())
    if pairs and (isinstance(factor, Tensor) or factor != 1):
        numbers = all_stored(pairs)
        shared = len(set(map(autograd.storage_id, numbers))) < len(pairs)
        if shared or 0 in itertools.chain.from_iterable(map(Tensor.stride, numbers)):
            pairs = list(_unshared(pairs))
            numbers = all_stored(pairs)
        operators.multiply_(numbers, factor)
    return pairs


def commit(gradients: Gradients, scale: float, *, include_earlier: bool) -> None:
    """Unscale an accepted pass's gradients and add them to ``.grad``."""
    if include_earlier and gradients and scale != 1:  # DDP's share a bucket, and never overlap.
        operators.multiply_(all_stored(gradients.values()), 1 / scale)
    for leaf, gradient in multiplied(gradients, 1 if include_earlier else 1 / scale):
        earlier = leaf.grad
        if earlier is None:
            leaf.grad = gradient
        elif earlier.layout is not torch.strided:
            leaf.grad = gradient if include_earlier else gradient + earlier
        elif include_earlier:
            exact.copy_low_bits(earlier.copy_(gradient), gradient)
        else:
            exact.add_(earlier, gradient)
    for leaf, _ in gradients.values():
        if hooks := autograd.accumulation_hooks(leaf):
            with torch.no_grad():
                for hook in filter(is_users, list(hooks.values())):
                    hook(leaf)


def _unshared(pairs: list[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Autograd may give views of one tensor, or an expanded one, which would be unscaled twice."""
    storages = set()
    for leaf, gradient in pairs:
        storage = autograd.storage_id(stored(gradient))
        shared = storage in storages or 0 in stored(gradient).stride()
        shared = shared and type(gradient) is Tensor  # FSDP's are as DDP's.
        storages.add(storage)
        yield leaf, gradient.clone() if shared else gradient
