"""What a pass may change besides gradients, saved so that it can be undone."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.guard.buffers import Buffers, put_back, rebind
from safetrain.guard.random_streams import RandomStreams
from safetrain.precision import torch_private
from safetrain.precision.casting import map_tuples, widen
from safetrain.precision.tree import ModelTree, Slot

_PLAIN = (Tensor, nn.Parameter)


class Snapshot:
    """The state before a batch. Other tensors than buffers are saved when about to be edited."""

    def __init__(self, tree: ModelTree, device: torch.device, others: Iterable[Slot] = ()) -> None:
        self.random = RandomStreams(device)
        self.buffers = Buffers(tree, others)
        self._modules = list(tree.modules.values())
        # A cached buffer often has its length, or a parameter its "initialised", in an attribute.
        self._attributes = list(map(dict.copy, map(vars, self._modules)))
        self._parameter_slots, self._buffer_slots = tree.parameter_slots, tree.buffer_slots
        self._edited: dict[int, tuple[Tensor, Tensor]] = {}
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}

    def before_edit(self, target: Tensor) -> None:
        """Save the parameters and tensor attributes that share the target's memory."""
        if self.buffers.holds(target):
            return
        for tensor in self._editable.get(_memory(target), ()):
            if id(tensor) not in self._edited:
                self._edited[id(tensor)] = tensor, tensor.detach().clone()

    def save_gradients(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._gradients:
                self._gradients[id(leaf)] = leaf, _clone(leaf.grad)

    def restore(self) -> None:
        self.random.restore()
        self.buffers.restore()
        known = {(id(owner), name) for owner, name, _ in self._buffer_slots}
        for module, saved in zip(self._modules, self._attributes, strict=True):
            if torch_private.was_lazy(saved):  # It stays initialised, but has seen no data.
                if not torch_private.was_lazy(vars(module)):
                    getattr(module, "reset_running_stats", lambda: None)()
                continue
            vars(module).clear()
            vars(module).update(saved)
            buffers = torch_private.own_buffers(module)
            for name in [name for name, _ in buffers.items() if (id(buffers), name) not in known]:
                del buffers[name]
        rebind(self._parameter_slots)
        for tensor, value in self._edited.values():
            put_back(tensor, value)
        for leaf, gradient in self._gradients.values():
            leaf.grad = _clone(gradient)

    def widen_new_attributes(self) -> None:
        """State that forward leaves on a module, as a stateful RNN does, must suit fp32 code."""
        present = list(map(vars, self._modules))
        if not _differ(present, self._attributes):
            return
        for now, saved in zip(present, self._attributes, strict=True):
            if _differ([now], [saved]):
                for name in [name for name in now if now[name] is not saved.get(name)]:
                    now[name] = map_tuples(widen, now[name])

    @functools.cached_property
    def _editable(self) -> dict[int, list[Tensor]]:
        """By the address of their memory. What a lazy module has just allocated holds no values."""
        states = [saved for saved in self._attributes if not torch_private.was_lazy(saved)]
        lazy = {
            id(torch_private.own_parameters(module))
            for module, saved in zip(self._modules, self._attributes, strict=True)
            if torch_private.was_lazy(saved)
        }
        candidates = [tensor for owner, _, tensor in self._parameter_slots if id(owner) not in lazy]
        candidates += [value for value in _values(states) if type(value) in _PLAIN]
        editable: dict[int, list[Tensor]] = {}
        for tensor in candidates:
            if memory := _memory(tensor):
                editable.setdefault(memory, []).append(tensor)
        return editable


def _values(dicts: list[dict[str, Any]]) -> Iterable[Any]:
    return itertools.chain.from_iterable(map(dict.values, dicts))


def _differ(first: list[dict[str, Any]], second: list[dict[str, Any]]) -> bool:
    if sum(map(len, first)) != sum(map(len, second)):
        return True
    return any(map(operator.is_not, _values(first), _values(second)))


def _memory(value: Any) -> int:
    """The address of a plain, dense tensor's storage, or 0."""
    plain = type(value) in _PLAIN and value.layout is torch.strided
    return value.untyped_storage().data_ptr() if plain else 0


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()
