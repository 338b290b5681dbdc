"""What a pass may change besides gradients, saved so that it can be undone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.guard.random_streams import RandomStreams
from safetrain.precision import torch_private
from safetrain.precision.casting import map_tuples, widen
from safetrain.precision.tree import ModelTree, Slot


class Buffers:
    """Every buffer's identity and value: forward code may rebind one, or edit it in place."""

    def __init__(self, tree: ModelTree, others: Iterable[Slot] = ()) -> None:
        slots = (*tree.buffer_slots, *others)
        self._slots = [slot for slot in slots if not nn.parameter.is_lazy(slot[2])]
        self._copies = _copies([tensor for _, _, tensor in self._slots if tensor is not None])

    def restore(self) -> None:
        _rebind(self._slots)
        for _, _, tensor in self._slots:
            if tensor is not None:
                _put_back(tensor, self._copies[id(tensor)])

    def floating(self) -> tuple[list[Tensor], list[Tensor]]:
        """The floating buffers as they are now, and each as it was."""
        now, before = [], []
        for owner, name, tensor in self._slots:
            value = owner[name] if name in owner else None  # noqa: SIM401 - TorchScript has no get
            if value is not None and value.is_floating_point() and value.layout is torch.strided:
                now.append(value.detach())
                before.append(value.new_empty(0) if tensor is None else self._copies[id(tensor)])
        return now, before


class Snapshot:
    """The state before a batch. Other tensors than buffers are saved when about to be edited."""

    def __init__(self, tree: ModelTree, device: torch.device, others: Iterable[Slot] = ()) -> None:
        self.random = RandomStreams(device)
        self.buffers = Buffers(tree, others)
        self._modules = list(tree.modules.values())
        # A cached buffer often has its length, or a parameter its "initialised", in an attribute.
        self._attributes = [vars(module).copy() for module in self._modules]
        self._parameter_slots, self._buffer_slots = tree.parameter_slots, tree.buffer_slots
        self._edited: dict[int, tuple[Tensor, Tensor]] = {}
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}

    def before_edit(self, target: Tensor) -> None:
        """Save the parameters and tensor attributes that share the target's memory."""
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
        _rebind(self._parameter_slots)
        for tensor, value in self._edited.values():
            _put_back(tensor, value)
        for leaf, gradient in self._gradients.values():
            leaf.grad = _clone(gradient)

    def widen_new_attributes(self) -> None:
        """State that forward leaves on a module, as a stateful RNN does, must suit fp32 code."""
        for module, saved in zip(self._modules, self._attributes, strict=True):
            now = vars(module)
            if len(now) != len(saved) or any(map(operator.is_not, now.values(), saved.values())):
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
        candidates += [value for saved in states for value in saved.values()]
        editable: dict[int, list[Tensor]] = {}
        for tensor in candidates:
            if memory := _memory(tensor):
                editable.setdefault(memory, []).append(tensor)
        return editable


def _memory(value: Any) -> int:
    """The address of a plain, dense tensor's storage, or 0."""
    plain = type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided
    return value.untyped_storage().data_ptr() if plain else 0


def _clone(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def _copies(tensors: list[Tensor]) -> dict[int, Tensor]:
    """Copies by id, made with one kernel launch for each dtype."""
    copies: dict[int, Tensor] = {}
    groups: dict[torch.dtype, list[Tensor]] = {}
    with torch.no_grad():
        for tensor in tensors:
            if tensor.layout is torch.strided and not tensor.is_quantized:
                copies[id(tensor)] = torch.empty_like(tensor)
                groups.setdefault(tensor.dtype, []).append(tensor)
            else:
                copies[id(tensor)] = tensor.clone()
        for group in groups.values():
            torch_private.copy_([copies[id(tensor)] for tensor in group], group)
    return copies


def _rebind(slots: list[Slot]) -> None:
    for owner, name, tensor in slots:
        if name not in owner or owner[name] is not tensor:
            owner[name] = tensor


def _put_back(tensor: Tensor, value: Tensor) -> None:
    """Write through ``.data``: a version bump would invalidate graphs that saved the tensor."""
    if tensor.layout is not torch.strided or tensor.shape != value.shape:
        tensor.data = value.clone()
    elif 0 not in tensor.stride() and not tensor.is_inference():  # Else it cannot have been edited.
        tensor.data.copy_(value)
