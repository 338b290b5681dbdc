"""The 16-bit copy of the fp32 master weights."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from safetrain.compact.rounding import before_write
from safetrain.compat.autograd import ordinary_version as _version
from safetrain.compat.autograd import storage_id
from safetrain.runtime.tensors import widen


class WeightCopy:
    """Makes a master's 16-bit copy when a pass first reads it, for a matmul or a convolution.

    That one cast also records the autograd edge along which the gradient reaches the master in
    fp32, so it needs no Python in backward, DDP's buckets fill in their usual order, and an unused
    parameter keeps ``grad is None``. A copy lives as long as a graph needs it, so the copies make
    room for the gradients, and all graphs that are alive share one.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._cast = Tensor.half if dtype is torch.float16 else lambda each: each.to(dtype)
        self._masters: Mapping[int, Tensor] = {}
        self._latest: dict[int, weakref.ref[Tensor]] = {}
        self._sources: dict[int, Any] = {}  # What each was copied from.
        # This pass's, each with its master's version. A frozen weight's is left to its graph.
        self._current: dict[int, tuple[Tensor | None, int]] = {}
        # Memory that an earlier graph has saved and a later read has filled: its masters by offset.
        self._refilled: weakref.WeakKeyDictionary[Any, dict[int, tuple[Tensor, Any]]]
        self._refilled = weakref.WeakKeyDictionary()

    def track(self, masters: Mapping[int, Tensor]) -> None:
        """Serve these parameters, keyed by id."""
        if masters is not self._masters:
            self._masters, self._latest, self._sources = masters, {}, {}

    def invalidate(self, master: Tensor | None = None) -> None:
        """Make one copy anew, or all, at the next read: a ``.data`` edit leaves no other trace."""
        if master is None:
            self._current.clear()
        else:
            self._current.pop(id(master), None)
            before_write(master)

    def has_copy(self, master: Tensor) -> bool:
        """Whether an earlier read's copy is still alive, in this pass or in a graph."""
        return id(master) in self._latest and self._latest[id(master)]() is not None

    def read(self, master: Tensor) -> Tensor:
        """The master in 16 bits, differentiably. Not for use inside a ``torch.func`` transform."""
        key = id(master)
        latest = self._latest[key]() if key in self._latest else None
        if latest is not None and key in self._current:
            linked = master.requires_grad and torch.is_grad_enabled()
            usable = latest.requires_grad == linked and not latest.is_inference()
            if usable and self._current[key][1] == _version(master):
                return latest
        if key not in self._masters or master.layout is not torch.strided or master.is_inference():
            return master.to(self.dtype)
        if latest is None or not self._can_refill(latest, master):
            return self._keep(master, self._cast(master))
        places = self._refilled.setdefault(latest.untyped_storage(), {})
        places[int(latest.storage_offset())] = master, _source(master)
        # `.data` has its own version counter, so graphs that saved the memory stay valid.
        return self._keep(master, latest.data.copy_(master))

    def before_backward(self) -> None:
        """Give shared copies the masters' present values, which is what backward reads in fp32.

        A later call may have run with other weights swapped in, as an average of them often is.
        """
        if not self._refilled:
            return
        for storage, places in list(self._refilled.items()):
            empty = torch.empty(0, dtype=self.dtype, device=storage.device)
            for offset, (master, source) in list(places.items()):
                if _source(master) == source:
                    empty.set_(storage, offset, master.shape, master.stride()).copy_(master.data)
                    del places[offset]
            if not places:
                del self._refilled[storage]

    def lay_out_alike(self, masters: Sequence[Tensor]) -> None:
        """If these masters share one storage, give their copies the same places in another."""
        if not all(id(each) in self._masters and type(each) is Parameter for each in masters):
            return
        if any(each.is_inference() for each in masters):
            return
        first = masters[0]
        if first.dtype is not torch.float32 or len(set(map(storage_id, masters))) > 1:
            return
        found = [self._latest.get(id(each), lambda: None)() for each in masters]
        alive = [each for each in found if each is not None]
        lasts = len(alive) == len(masters) and all(map(self._can_refill, alive, masters))
        if lasts and len(set(map(storage_id, alive))) == 1:
            return
        size = first.untyped_storage().size() // first.element_size()
        if size > 2 * sum(each.numel() for each in masters):  # It holds other layers too.
            return
        # Zeros, which cuDNN reads in the place of biases that a layer lacks.
        flat = torch.zeros(size, dtype=self.dtype, device=first.device)
        for each in masters:
            place = flat.as_strided(each.shape, each.stride(), each.storage_offset())
            self._current[id(each)] = self._keep(each, place.data.copy_(each)), _version(each)

    def snapshot(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Independent 16-bit tensors with the masters' present values."""
        return {
            name: widen(master.detach()).to(
                self.dtype if master.is_floating_point() else None, copy=True
            )
            for name, master in masters.items()
        }

    def _keep(self, master: Tensor, copy: Tensor) -> Tensor:
        self._current[id(master)] = copy if master.requires_grad else None, _version(master)
        self._latest[id(master)], self._sources[id(master)] = weakref.ref(copy), _source(master)
        return copy

    def _can_refill(self, latest: Tensor, master: Tensor) -> bool:
        """Not after an edit or a move that leaves a trace: earlier graphs keep the old weights."""
        is_alike = not latest.is_inference() and _geometry(latest) == _geometry(master)
        return is_alike and self._sources.get(id(master)) == _source(master)


def _source(master: Tensor) -> tuple[object, ...]:
    return *_geometry(master), master.data_ptr(), _version(master)


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.device
