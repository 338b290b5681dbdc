"""Everything that a pass may change besides its own gradients, saved so that it can be undone."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safetrain.compat import autograd
from safetrain.guard.state.buffers import Buffers
from safetrain.guard.state.contents import Contents, refill
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.writes import Writes
from safetrain.precision.mode import Observer
from safetrain.runtime import random_streams
from safetrain.runtime.listing import Attributes, Variable
from safetrain.runtime.tensors import map_tuples, widen


class Snapshot(Observer):
    """The state before a call. It has to observe the call, to save what is edited in place."""

    def __init__(self, reach: Reach, device: torch.device) -> None:
        self.reach, self._device = reach, device
        if device.type == "cuda" and len(torch.cuda.default_generators) > 1:  # It may use several.
            reach.stateful += torch.cuda.default_generators
        self.random = random_streams.capture(device)
        self.contents, self.buffers = Contents(reach), Buffers(reach.buffers, reach.grouping)
        self._writes = Writes()
        self._counters = autograd.versions(reach.tensors)
        self._expects_no_replay = False
        self._aliases: Sequence[Tensor] = ()
        self._changed: list[tuple[Any, Any]] | None = None  # Once a pass has been accepted.
        # Equal for two calls if the modules' Python state is, whatever their tensors' values.
        self.version = reach.version
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        # What a lazy module is about to allocate has no values to go back to.
        self._unborn: set[int] = set()
        for module in reach.lazy:
            self._unborn.update(map(id, (*module.parameters(), *module.buffers())))

    def holds(self, tensor: Tensor) -> bool:
        """Whether it has been copied already, as a small buffer is before the call."""
        return self.buffers.has_copy(tensor)

    def follow(self, aliases: Sequence[Tensor]) -> None:
        """A pass gets these in the place of older tensors. They count its writes by themselves."""
        self._aliases = aliases

    def expect_no_replay(self) -> None:
        """The next pass starts with no copy of the arrays that calls have always left alone."""
        self._expects_no_replay = True

    def has_unsaved_writes(self) -> bool:
        """Whether a tensor has been edited in place, by its version counter, and has no copy."""
        tensors, aliases = self.reach.tensors, self._aliases
        edited = [*compress(tensors, map(operator.ne, autograd.versions(tensors), self._counters))]
        edited += compress(aliases, autograd.versions(aliases)) if aliases else ()
        if all(map(self.buffers.grouping.shapes.__contains__, map(id, edited))):
            return False
        return not all(
            self.holds(each) or self._writes.has_copy(each) or id(each) in self._unborn
            for each in edited
        )

    def changed(self) -> list[tuple[Any, Any]]:
        """Each container in which the pass has left something else, with the items that it had."""
        return self.contents.changed() if self._changed is None else self._changed

    def keep(self, *, is_trusted: bool) -> None:
        """The latest pass has been accepted, so what it has changed is looked for once."""
        self._changed = self.contents.changed(is_trusted=is_trusted)

    def on_start(self) -> None:
        self._writes.begin()
        if self.contents.uncopied and not self._expects_no_replay:
            self.contents.copy_data_set()

    def on_result(self, result: Tensor) -> None:
        self._writes.note_fresh(result)

    def before_write(self, target: Tensor) -> None:
        if not (self.buffers.before_write(target) or id(target) in self._unborn):
            self._writes.save(target)

    def on_pointer(self, tensor: Tensor) -> None:
        if tensor.is_floating_point():  # Large integer buffers are quantised weights.
            self.buffers.before_write(tensor)

    def on_hook(self, handle: RemovableHandle) -> None:
        hooks = handle.hooks_dict_ref()
        if hooks is not None and id(hooks) not in self.contents:
            self.contents.add(hooks, {key: hooks[key] for key in hooks if key != handle.id})

    def save_gradients(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._gradients:
                self._gradients[id(leaf)] = leaf, _clone(leaf.grad)

    def present(self) -> Snapshot:
        """The same things as they are now. To return to it, restore this snapshot first."""
        now = copy.copy(self)
        now.random, now.contents = random_streams.capture(self._device), self.contents.present()
        now.buffers, now._writes = self.buffers.present(), self._writes.present()
        now._gradients = {}
        now.save_gradients(leaf for leaf, _ in self._gradients.values())
        return now

    def restore(self) -> None:
        self._changed, self._aliases, self._expects_no_replay = None, (), False
        self.contents.restore()
        self._writes.restore()
        self.buffers.restore()
        random_streams.restore(self.random, self._device)
        for leaf, gradient in self._gradients.values():
            leaf.grad = _clone(gradient)

    def widen(self, quantised: Collection[int]) -> None:
        """Keep buffers and attributes in fp32, also one that is now a 16-bit activation."""
        for container, items in self.changed():
            if isinstance(container, Variable):
                refill(container, [map_tuples(widen, container.get())])
            elif isinstance(items, Attributes):  # As a stateful RNN's state.
                for name in [name for name in container if container[name] is not items.get(name)]:
                    container[name] = map_tuples(widen, container[name])
        for owner, name, _ in self.buffers.grouping.rebound():
            if id(owner) not in quantised and name in owner and owner[name] is not None:
                owner[name] = widen(owner[name])


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()
