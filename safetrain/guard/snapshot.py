"""What a pass may change besides gradients, saved so that it can be undone."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.precision import torch_private
from safetrain.precision.tree import ModelTree, Slot


class RandomStreams:
    """The state of torch's, Python's and NumPy's global generators."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators += torch.cuda.default_generators
        self._torch = [generator.get_state() for generator in self._generators]
        self._device = device
        self._accelerator = self._other_accelerator()
        if self._accelerator:
            self._torch.append(self._accelerator.get_rng_state(device))
        self._python = random.getstate()
        self._numpy = sys.modules.get("numpy.random")
        self._numpy_state = self._numpy.get_state(legacy=False) if self._numpy else None

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._torch, strict=False):
            generator.set_state(state)
        if self._accelerator:
            self._accelerator.set_rng_state(self._torch[-1], self._device)
        random.setstate(self._python)
        if self._numpy:
            self._numpy.set_state(self._numpy_state)

    def reseed(self) -> None:
        """Move torch's streams elsewhere, as a function of where they are."""
        seed = int(torch.randint(2**31, ()))
        for generator in self._generators:
            generator.manual_seed(seed)
        if self._accelerator:
            self._accelerator.manual_seed(seed)

    def torch_has_advanced(self) -> bool:
        now = RandomStreams(self._device)._torch
        return not all(map(torch.equal, now, self._torch))

    def _other_accelerator(self) -> Any:
        known = self._device.type in ("cpu", "cuda", "meta")
        return None if known else torch.get_device_module(self._device)


class Buffers:
    """Every buffer's identity and value: forward code may rebind one, or edit it in place."""

    def __init__(self, tree: ModelTree) -> None:
        self._slots = [slot for slot in tree.buffer_slots if not nn.parameter.is_lazy(slot[2])]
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
    """The state before a batch. Parameters are saved only when the pass is about to edit them."""

    def __init__(self, tree: ModelTree, device: torch.device) -> None:
        self.random = RandomStreams(device)
        self.buffers = Buffers(tree)
        # A cached buffer often has its length, or a parameter its "initialised", in an attribute.
        self._attributes = [(each, each.copy()) for each in map(vars, tree.modules.values())]
        self._parameter_slots = tree.parameter_slots
        self._parameters: dict[int, tuple[Tensor, Tensor]] = {}
        self._gradients: dict[int, tuple[Tensor, Tensor | None]] = {}

    def save_parameter(self, parameter: Tensor) -> None:
        if id(parameter) not in self._parameters:
            self._parameters[id(parameter)] = parameter, parameter.detach().clone()

    def save_gradients(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if id(leaf) not in self._gradients:
                self._gradients[id(leaf)] = leaf, _clone(leaf.grad)

    def restore(self) -> None:
        self.random.restore()
        self.buffers.restore()
        for attributes, saved in self._attributes:
            if not torch_private.was_lazy(saved):
                attributes.clear()
                attributes.update(saved)
        _rebind(self._parameter_slots)
        for parameter, value in self._parameters.values():
            _put_back(parameter, value)
        for leaf, gradient in self._gradients.values():
            leaf.grad = _clone(gradient)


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
