"""Everything that a pass may change besides its own gradients, saved so that it can be undone."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Iterable
from itertools import compress

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safetrain.compat import autograd
from safetrain.compat import modules as private
from safetrain.guard.state.buffers import Buffers
from safetrain.guard.state.contents import Contents
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.writes import Writes
from safetrain.precision.mode import Observer
from safetrain.runtime import random_streams
from safetrain.runtime.tensors import HALF

_kind = operator.attrgetter("dtype", "requires_grad")


class Snapshot(Observer):
    """The state before a call. It has to observe the call, to save what is edited in place."""

    def __init__(self, reach: Reach, device: torch.device) -> None:
        self.reach, self._device = reach, device
        if device.type == "cuda" and torch.cuda.device_count() > 1:  # A model may span several.
            reach.stateful += torch.cuda.default_generators
        self.random = random_streams.capture(device)
        self.contents, self.buffers = Contents(reach), Buffers(reach.buffers)
        self._writes = Writes()
        self._counters = autograd.versions(reach.tensors)
        # Equal for two calls if the modules' Python state is, whatever their tensors' values.
        self.version = reach.version, hash(tuple(map(_kind, reach.parameters)))
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}
        # What a lazy module is about to allocate has no values to go back to.
        lazy = [module for module in reach.modules if private.is_lazy(vars(module))]
        self._unborn = {id(each) for m in lazy for each in (*m.parameters(), *m.buffers())}

    def has_unsaved_writes(self) -> bool:
        """Whether a tensor has been edited in place, by its version counter, and has no copy."""
        tensors = self.reach.tensors
        edited = compress(tensors, map(operator.ne, autograd.versions(tensors), self._counters))
        return not all(
            self.buffers.has_copy(each) or self._writes.has_copy(each) or id(each) in self._unborn
            for each in edited
        )

    def on_start(self) -> None:
        self._writes.begin()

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
        if hooks is not None and not any(each is hooks for each in self.reach.containers):
            self.reach.containers.append(hooks)
            self.contents.add(hooks, {key: hooks[key] for key in hooks if key != handle.id})

    def save_gradients(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._gradients:
                self._gradients[id(leaf)] = leaf, _clone(leaf.grad)

    def present(self) -> Snapshot:
        """The same things as they are now. To return to it, restore this snapshot first."""
        now = copy.copy(self)
        now.random, now.contents = random_streams.capture(self._device), Contents(self.reach)
        now.buffers, now._writes = self.buffers.present(), self._writes.present()
        now._gradients = {}
        now.save_gradients(leaf for leaf, _ in self._gradients.values())
        return now

    def restore(self) -> None:
        self.contents.restore()
        self._writes.restore()
        self.buffers.restore()
        random_streams.restore(self.random, self._device)
        for leaf, gradient in self._gradients.values():
            leaf.grad = _clone(gradient)

    def widen(self, quantised: Collection[int]) -> None:
        """Keep buffers and attributes in fp32, also one that is now a 16-bit activation."""
        self.contents.widen_new_attributes()
        for owner, name, _ in (x for x in self.buffers.slots if id(x[0]) not in quantised):
            if name in owner and (buffer := owner[name]) is not None and buffer.dtype in HALF:
                owner[name] = buffer.float()


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()
