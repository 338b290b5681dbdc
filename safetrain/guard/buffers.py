"""The modules' buffers before a pass, saved so that they can be checked and put back."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from safetrain.precision import torch_private
from safetrain.precision.casting import CASTABLE
from safetrain.precision.tree import ModelTree, Slot

_CHECKED = frozenset({*CASTABLE, torch.float64})  # torch has no norm for 8-bit floats.


class Buffers:
    """Every buffer's identity and value: forward code may rebind one, or edit it in place."""

    def __init__(self, tree: ModelTree, others: Iterable[Slot] = ()) -> None:
        self.tree = tree
        self._slots: list[Slot] = []
        self._singly: dict[int, Tensor] = {}
        self._groups: dict[tuple[torch.dtype, torch.device, int], list[Tensor]] = {}
        self._shapes: dict[int, torch.Size] = {}  # Of the grouped ones, by id.
        for slot in (*tree.buffer_slots, *others):
            tensor = slot[2]
            if type(tensor) is Tensor and _is_plain(tensor):
                kind = tensor.dtype, tensor.device, tensor.ndim
                self._groups.setdefault(kind, []).append(tensor)
                self._shapes[id(tensor)] = tensor.shape
            elif nn.parameter.is_lazy(tensor):
                continue
            elif tensor is not None:
                self._singly[id(tensor)] = tensor.detach().clone()
            self._slots.append(slot)
        with torch_private.without_autocast():  # The user's own may be on.
            self._flat = list(map(_end_to_end, self._groups.values()))

    def holds(self, tensor: Tensor) -> bool:
        return id(tensor) in self._shapes or id(tensor) in self._singly

    def restore(self) -> None:
        rebind(self._slots)
        for _, _, tensor in self._slots:
            if tensor is not None:
                put_back(tensor, self._copies[id(tensor)])

    def floating(self) -> tuple[list[Tensor], list[Tensor | None]]:
        """The floating buffers as they are now, and the tensor that was in the place of each."""
        now, former = [], []
        for owner, name, tensor in self._slots:
            value = owner[name] if name in owner else None  # noqa: SIM401 - TorchScript has no get
            if value is not None and value.dtype in _CHECKED and value.layout is torch.strided:
                now.append(value.detach() if value.requires_grad else value)
                former.append(tensor)
        return now, former

    def saved(self, buffer: Tensor | None) -> Tensor:
        """The value that a buffer had, which is empty if there was none."""
        return torch.empty(0) if buffer is None else self._copies[id(buffer)]

    @functools.cached_property
    def _copies(self) -> dict[int, Tensor]:
        copies = dict(self._singly)
        for group, flat in zip(self._groups.values(), self._flat, strict=True):
            shapes = [self._shapes[id(tensor)] for tensor in group]
            parts = flat.split([shape.numel() for shape in shapes])
            copies.update(zip(map(id, group), map(Tensor.view, parts, shapes), strict=True))
        return copies


def _is_plain(tensor: Tensor) -> bool:
    dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    return dense and not tensor.requires_grad


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    """One copy of tensors with equally many dimensions, which takes one kernel launch."""
    if tensors[0].ndim == 0:
        return torch.stack(tensors)
    return torch.cat(tensors if tensors[0].ndim == 1 else list(map(torch.flatten, tensors)))


def rebind(slots: list[Slot]) -> None:
    for owner, name, tensor in slots:
        if name not in owner or owner[name] is not tensor:
            owner[name] = tensor


def put_back(tensor: Tensor, value: Tensor) -> None:
    """Write through ``.data``: a version bump would invalidate graphs that saved the tensor."""
    if tensor.layout is not torch.strided or tensor.shape != value.shape:
        tensor.data = value.clone()
    elif 0 not in tensor.stride() and not tensor.is_inference():  # Else it cannot have been edited.
        tensor.data.copy_(value)
