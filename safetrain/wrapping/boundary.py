"""The tensors that enter and leave a call, wherever they are held.

A call's graph must begin and end at tensors that we know, so that it can be differentiated alone.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import autograd, modes
from safetrain.errors import PrecisionError
from safetrain.guard.state.contents import items_of, refill, values_in
from safetrain.guard.state.reach import Reach, is_leaf
from safetrain.guard.state.snapshot import Snapshot
from safetrain.precision.mode import Observer, active_mode
from safetrain.runtime.listing import Attributes
from safetrain.runtime.tensors import is_dense_float, map_tuples, tensors_in, widen

Convert = Callable[[Tensor], Tensor]
_CONVERTED = Tensor, tuple
_UNSEEN = (
    "a tensor has left a wrapped model's call by a way that safetrain cannot follow, so its "
    "gradient cannot be checked; return it, or keep it in an attribute of the model"
)


def refuse(gradient: Tensor | None) -> None:
    """A hook for where a gradient can only arrive by a way that no gate knows of."""
    raise PrecisionError(_UNSEEN)


def refuse_if_unguarded(gradient: Any) -> None:
    if active_mode() is None:
        refuse(gradient)


class Alias(torch.autograd.Function):
    """The same memory and history, in a tensor that can be edited in place on its own."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Masks(Observer):
    """Notes a mask's value, such as -1e9, for which fp16 has no room."""

    value: float | None = None

    def on_mask(self, value: float) -> None:
        self.value = value


class Inputs:
    """Puts a leaf in the place of each tensor that brings the caller's graph into a call."""

    def __init__(self, reach: Reach, arguments: Any, known: Mapping[int, Tensor]) -> None:
        self._known = known  # Leaves to use again.
        self.leaves: dict[int, Tensor] = {}  # By the id of the original.
        self.originals: dict[int, Tensor] = {}  # By the id of the leaf.
        self.arguments = map_tuples(self._cut, arguments)
        holders = reach.holders if reach.has_graphs else ()
        self._containers = [each for each in holders if convert_items(self._cut, each)]
        if self._containers:
            reach.read_again()

    def alias(self) -> tuple[Any, list[Tensor]]:
        """Begin a pass. The arguments to call with, and an alias of each leaf."""
        aliases = {id(leaf): Alias.apply(leaf) for leaf in self.leaves.values()}
        return self.substitute(aliases), list(aliases.values())

    def substitute(self, tensors: dict[int, Tensor]) -> Any:
        """Replace tensors, which are given by id, in the containers. Returns the arguments so."""
        if not tensors:
            return self.arguments

        def convert(tensor: Tensor) -> Tensor:
            return tensors.get(id(tensor), tensor)

        for container in self._containers:
            convert_items(convert, container)
        return map_tuples(convert, self.arguments)

    def _cut(self, tensor: Tensor) -> Tensor:
        if tensor.is_leaf:
            return tensor
        if id(tensor) not in self.leaves:
            if (leaf := self._known.get(id(tensor))) is None:
                leaf = tensor.detach().requires_grad_()
                leaf.register_hook(refuse)
            self.leaves[id(tensor)], self.originals[id(leaf)] = leaf, tensor
        return self.leaves[id(tensor)]


class Outputs:
    """What a pass has returned, or has left in an attribute, an argument or a hook's container."""

    def __init__(self, value: Any, snapshot: Snapshot, aliases: Sequence[Tensor] = ()) -> None:
        self._box, self.aliases = [value], aliases
        changes = snapshot.changed()
        self.changed = [(each, set(map(id, values_in(old)))) for each, old in changes]
        self.sets_only_attributes = all(isinstance(old, Attributes) for _, old in changes)
        self._places: list[tuple[Any, Collection[int]]] = [(self._box, ()), *self.changed]
        # Older tensors that an edit in place has made part of the pass's graph.
        older = snapshot.reach.leaves
        with modes.without_torch_function():
            self.edited = list(itertools.filterfalse(is_leaf, older))
        self.edited += itertools.compress(aliases, autograd.versions(aliases)) if aliases else ()
        self._wholes: dict[int, Tensor] = {}
        self._is_one_tensor = type(value) is Tensor and not (
            self.changed or self.edited or vars(value) or id(value) in map(id, aliases)
        )
        if self._is_one_tensor:
            self.tensors, self.own, self.roots = [value], [0], {} if value.is_leaf else {0: value}
        else:
            self._search(snapshot, older)

    def _search(self, snapshot: Snapshot, older: list[Tensor]) -> None:
        aliases, self.edited = self.aliases, list({id(x): x for x in self.edited}.values())
        new = [
            each
            for container, old in self._places
            for each in values_in(items_of(container))
            if id(each) not in old
        ]
        made = Reach(new, snapshot.contents, has_made=True)
        self._places += [(each, ()) for each in (*made.containers, *made.assigned.values())]
        # Once for each place where it is, so that the order is the same in every plan.
        self.tensors = []
        for container, old in self._places:
            values = values_in(items_of(container))
            self.tensors += _in_tuples([each for each in values if id(each) not in old])
        self.tensors += self.edited
        untouched = {id(alias) for alias in aliases if not autograd.version(alias)}
        # Where each first is, without the inputs that are only handed on.
        first = {id(each): index for index, each in reversed(list(enumerate(self.tensors)))}
        self.own = sorted(index for key, index in first.items() if key not in untouched)
        # Outputs that share their memory are gated and widened as one, by the id of each.
        self._wholes = _wholes([self.tensors[index] for index in self.own], older, aliases)
        # Those that are part of the graph, by position.
        roots = [index for index in self.own if not self.tensors[index].is_leaf]
        wholes = ((index, self.root_at(index)) for index in reversed(roots))
        self.roots = dict(sorted({id(each): (i, each) for i, each in wholes}.values()))

    def root_at(self, position: int) -> Tensor:
        """Also for a position that is not in ``roots``: in other dtypes, two outputs may be one."""
        return self._wholes.get(id(self.tensors[position]), self.tensors[position])

    def hand_over(self, replacements: dict[int, Tensor], mask: float | None) -> Any:
        """Replace the tensors with these ids, and widen the others. Returns the pass's result.

        ``mask`` is a number that the pass could only write as fp16's lowest.
        """
        if self._is_one_tensor and mask is None:
            (tensor,) = self.tensors
            return replacements[id(tensor)] if id(tensor) in replacements else widen(tensor)
        known = dict(replacements)
        for each in self.tensors:
            whole = self._wholes.get(id(each), each)
            if id(whole) not in known:
                known[id(whole)] = widen(whole)
            if mask is not None and whole.dtype is torch.float16 and is_dense_float(whole):
                known[id(whole)].data.masked_fill_(whole == torch.finfo(whole.dtype).min, mask)
            if id(each) not in known:
                wide = known[id(whole)] if each.requires_grad else known[id(whole)].detach()
                known[id(each)] = wide.as_strided(each.shape, each.stride(), each.storage_offset())

        def outside(tensor: Tensor) -> Tensor:
            found = known.get(id(tensor))
            if found is not None and found is not tensor and vars(tensor):
                found.__dict__ = vars(tensor)
            return tensor if found is None else found

        if any(known[id(each)] is not each for each in self.tensors):
            for container, old in self._places:
                convert_items(outside, container, old)
        return self._box[0]

    def stored(self) -> dict[int, Tensor]:
        """By id, the tensors that are held by an object or an argument, and are not results."""
        returned = {id(self._wholes.get(id(each), each)) for each in tensors_in(self._box)}
        pairs = ((each, self._wholes.get(id(each), each)) for each in self.tensors)
        return {id(x): x for pair in pairs if id(pair[1]) not in returned for x in pair}

    def with_graphs(self) -> list[tuple[Any, Any]]:
        """The new items of older containers that the caller may go on to differentiate."""
        found = []
        for container, old in self.changed:
            items = items_of(container)
            if isinstance(items, dict):
                items = {k: v for k, v in items.items() if id(v) not in old and _has_graph(v)}
            if items and _has_graph([each for each in values_in(items) if id(each) not in old]):
                found.append((container, items))
        return found


def _in_tuples(values: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that ``map_tuples`` finds in each."""
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, tuple):
            yield from _in_tuples(each)


def _wholes(
    outputs: Sequence[Tensor], older: Sequence[Tensor], aliases: Sequence[Tensor]
) -> dict[int, Tensor]:
    """For each output that overlaps another in new memory, a tensor that covers all of it."""
    if len(_storages(outputs)) == len(outputs):
        return {}
    groups: dict[int, list[Tensor]] = defaultdict(list)
    for each in filter(is_dense_float, outputs):
        groups[autograd.storage_id(each)].append(each)
    shared = {key: group for key, group in groups.items() if _may_overlap(group)}
    for key in shared.keys() & _storages([*older, *aliases]) if shared else ():
        del shared[key]
    found: dict[int, Tensor] = {}
    for group in shared.values():
        bases = {id(base): base for base in map(autograd.base, group) if base.requires_grad}
        storage = group[0].untyped_storage()
        whole = next(iter(bases.values())) if bases else group[0].new_empty(0).set_(storage)
        is_alike = len(bases) < 2 and all(each.dtype is whole.dtype for each in group)
        if is_alike and whole.nbytes == storage.size() and not (bases and whole.is_leaf):
            found |= dict.fromkeys(map(id, group), whole)
    return found


def _storages(tensors: Sequence[Tensor]) -> set[int]:
    try:
        return set(map(autograd.storage_id, tensors))
    except RuntimeError:  # A sparse tensor has none.
        return set(map(autograd.storage_id, filter(is_dense_float, tensors)))


def _may_overlap(views: list[Tensor]) -> bool:
    """False for slices that lie side by side, as a mean and a variance from one layer do."""
    if len(views) < 2 or len({each.stride() for each in views}) > 1:
        return len(views) > 1
    boxes = []
    for view in views:
        box, rest = [], int(view.storage_offset())
        for stride, size in sorted(zip(view.stride(), view.shape, strict=True), reverse=True):
            start, rest = divmod(rest, stride) if stride else (0, rest)
            box.append((start, start + size))
        boxes.append([*box, (rest, rest + 1)])
    pairs = itertools.combinations(boxes, 2)
    return any(all(a < d and c < b for (a, b), (c, d) in zip(*p, strict=True)) for p in pairs)


def put_back(found: list[tuple[Any, Any]]) -> None:
    """After an undo, what ``with_graphs`` gave."""
    for container, items in found:
        refill(container, items_of(container) | items if isinstance(items, dict) else items)


def convert_items(convert: Convert, container: Any, old: Collection[int] = ()) -> bool:
    """Whether that has changed the container. Items whose id is in ``old`` are passed over."""
    items = items_of(container)
    before = list(values_in(items))
    after = [
        map_tuples(convert, each) if isinstance(each, _CONVERTED) and id(each) not in old else each
        for each in before
    ]
    if changed := any(map(operator.is_not, after, before)):
        refill(
            container, dict(zip(items, after, strict=True)) if isinstance(items, dict) else after
        )
    return changed


def _has_graph(value: Any) -> bool:
    return Reach([value], has_made=True).has_graphs
