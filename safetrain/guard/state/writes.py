"""Saves a tensor when a pass first edits it in place, whoever owns it."""

from __future__ import annotations

import inspect
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.compact.tensors import ORDINARY, with_low_bits
from safetrain.compat import autograd, modes


class _View(NamedTuple):
    """A part of a storage. Only that part is saved: the storage may hold a whole data set."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    storage_size: int

    @classmethod
    def of(cls, tensor: Tensor) -> _View:
        strides = tensor.stride()
        shape = tuple(
            n if step else min(n, 1) for n, step in zip(tensor.shape, strides, strict=True)
        )
        offset, size = int(tensor.storage_offset()), tensor.untyped_storage().size()
        return cls(tensor.dtype, offset, shape, strides, size)

    def into(self, storage: Any) -> Tensor | None:
        """A tensor with its own version counter, so that graphs that saved the data stay valid."""
        if storage.size() < self.storage_size:
            return None
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return with_low_bits(empty.set_(storage, self.offset, self.shape, self.strides))


class _Binding(NamedTuple):
    """What an edit can change of a tensor besides its values."""

    tensor: weakref.ref[Tensor]
    data: Tensor  # For its memory, shape and dtype.
    history: Tensor | None  # A differentiable copy, if it came from a graph outside the pass.


class Writes:
    """The tensors that have been edited, as they were. A copy is freed with its original."""

    def __init__(self) -> None:
        self._first_node = autograd.next_node_number()
        self._fresh: set[int] = set()  # Storages that are known to be the pass's own.
        self._values: weakref.WeakKeyDictionary[Any, dict[_View, Tensor]]
        self._values = weakref.WeakKeyDictionary()
        self._bindings: dict[int, _Binding] = {}

    def begin(self) -> None:
        """A pass starts, perhaps on autograd's thread, which numbers its nodes by itself."""
        self._first_node = autograd.next_node_number()

    def note_fresh(self, result: Tensor) -> None:
        """Without this, an in-place ReLU in a frozen network would cost a copy."""
        if not result.requires_grad and _is_plain(result):
            self._fresh.add(autograd.storage_id(result))

    def save(self, target: Tensor) -> None:
        base = autograd.base(target)
        node = base.grad_fn
        new = node is not None and autograd.node_number(node) >= self._first_node
        if new and id(base) not in self._bindings:
            return
        target = autograd.local_shard(target)
        if not _is_plain(target) or autograd.storage_id(target) in self._fresh or called_by_fsdp():
            return
        self._bind(base, with_history=node is not None)
        self._bind(target, with_history=False)
        saved, view = self._values.setdefault(target.untyped_storage(), {}), _View.of(target)
        if view not in saved:
            part = target.detach().as_strided(view.shape, view.strides, view.offset)
            saved[view] = part.clone()

    def has_copy(self, tensor: Tensor) -> bool:
        """Whether a part of its memory has been saved."""
        shard = autograd.local_shard(tensor)
        return _is_plain(shard) and shard.untyped_storage() in self._values

    def present(self) -> Writes:
        """The same tensors as they are now."""
        now = Writes()
        for storage, saved in list(self._values.items()):
            parts = ((view, view.into(storage)) for view in saved)
            now._values[storage] = {view: part.clone() for view, part in parts if part is not None}
        for binding in list(self._bindings.values()):
            if (tensor := binding.tensor()) is not None:
                now._bind(tensor, with_history=binding.history is not None)
        return now

    def restore(self) -> None:
        for storage, saved in list(self._values.items()):
            for view, values in reversed(saved.items()):
                if (part := view.into(storage)) is not None:
                    part.copy_(values)
        for reference, data, history in list(self._bindings.values()):
            if (tensor := reference()) is None:
                continue
            if _is_plain(tensor) and not (tensor.dtype is data.dtype and tensor.is_set_to(data)):
                tensor.data = data
            if tensor.grad_fn is not None and autograd.base(tensor) is tensor:
                tensor.detach_()  # Or the next pass would differentiate the edit twice.
            if history is not None:
                with torch.enable_grad():
                    tensor.copy_(history)

    def _bind(self, tensor: Tensor, *, with_history: bool) -> None:
        key, bindings = id(tensor), weakref.ref(self)
        if key in self._bindings:
            return

        def forget(_: object) -> None:
            if (owner := bindings()) is not None:
                owner._bindings.pop(key, None)

        with torch.enable_grad():
            history = tensor.clone() if with_history else None
        self._bindings[key] = _Binding(weakref.ref(tensor, forget), tensor.data, history)


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in ORDINARY and tensor.layout is torch.strided
    odd = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return plain and not (odd or modes.function_transforms_active())


def called_by_fsdp() -> bool:
    """Whether the intercepted call moves FSDP's buffers about, and is none of the model's."""
    frame = inspect.currentframe() if "torch.distributed.fsdp" in sys.modules else None
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed.fsdp"):
            return True
        # torch's own Python wrappers may lie in between, but no module's code.
        if not module.startswith(("safetrain.", "torch.")) or module.startswith("torch.nn."):
            return False
        frame = frame.f_back
    return False
