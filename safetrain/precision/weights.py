"""The persistent 16-bit copy of the fp32 master weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from safetrain.compat.autograd import ordinary_version as _version
from safetrain.compat.autograd import storage_id
from safetrain.runtime.tensors import HALF

_NO_BUFFER = (None, 0, ())


class WeightCopy:
    """Keeps a 16-bit buffer for each master that a matmul or convolution reads.

    A buffer is refreshed when a pass first reads it. That one ``copy_`` also records the autograd
    edge along which the gradient reaches the master in fp32, so it needs no Python in backward,
    DDP's buckets fill in their usual order, and an unused parameter keeps ``grad is None``.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._masters: Mapping[int, Tensor] = {}
        # With the address and the shape that its master had when the buffer was last checked.
        self._buffers: dict[int, tuple[Tensor, int, torch.Size]] = {}
        self._current: dict[int, tuple[Tensor, int]] = {}

    def track(self, masters: Mapping[int, Tensor]) -> None:
        """Serve these parameters, keyed by id, and free the buffers of all others."""
        if masters is not self._masters:
            self._masters = masters
            for key in self._buffers.keys() - masters.keys():
                del self._buffers[key]

    def invalidate(self, master: Tensor | None = None) -> None:
        """Refresh one buffer, or all, at the next read: a ``.data`` edit leaves no other trace."""
        if master is None:
            self._current.clear()
        else:
            self._current.pop(id(master), None)

    def read(self, master: Tensor) -> Tensor:
        """The master in 16 bits, differentiably. Not for use inside a ``torch.func`` transform."""
        key = id(master)
        if key in self._current:
            copy, copied_version = self._current[key]
            linked = master.requires_grad and torch.is_grad_enabled()
            usable = copy.requires_grad == linked and not copy.is_inference()
            if usable and copied_version == _version(master):
                return copy
        buffer, address, shape = self._buffers.get(key, _NO_BUFFER)
        if buffer is None or master.data_ptr() != address or master.shape != shape:
            ordinary = master.layout is torch.strided and not master.is_inference()
            if not (ordinary and key in self._masters):
                return master.to(self.dtype)
            buffer = self._fitting(buffer, master)
            self._buffers[key] = buffer, master.data_ptr(), master.shape
        # `.data` has its own version counter, so graphs that saved the buffer stay valid.
        copy = buffer.data.copy_(master)
        self._current[key] = copy, _version(master)
        return copy

    def lay_out_alike(self, masters: Sequence[Tensor]) -> None:
        """If these masters share one storage, give their buffers the same places in another."""
        if not all(id(each) in self._masters and type(each) is Parameter for each in masters):
            return
        first = masters[0]
        if first.dtype is not torch.float32 or len(set(map(storage_id, masters))) > 1:
            return
        found = [self._buffers.get(id(each), _NO_BUFFER)[0] for each in masters]
        usable = [each for each in found if each is not None and each.device == first.device]
        if len(usable) == len(masters) and len(set(map(storage_id, usable))) == 1:
            return
        size = first.untyped_storage().size() // first.element_size()
        if size > 2 * sum(each.numel() for each in masters):  # It holds other layers too.
            return
        with torch.inference_mode(False):
            # Zeros, which cuDNN reads in the place of biases that a layer lacks.
            flat = torch.zeros(size, dtype=self.dtype, device=first.device)
            for each in masters:
                buffer = flat.as_strided(each.shape, each.stride(), each.storage_offset())
                self._buffers[id(each)] = buffer, each.data_ptr(), each.shape
                self.invalidate(each)

    def snapshot(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Independent 16-bit tensors with the masters' present values."""
        return {
            name: master.detach().to(self.dtype if master.is_floating_point() else None, copy=True)
            for name, master in masters.items()
        }

    def _fitting(self, buffer: Tensor | None, master: Tensor) -> Tensor:
        if buffer is not None and _geometry(buffer) == _geometry(master):
            return buffer
        with torch.inference_mode(False):
            return torch.empty_like(master, dtype=self.dtype)


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.device


def make_masters(tensors: Iterable[Tensor], optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Store 16-bit parameters in fp32 from now on, with their gradients and optimizer state."""
    for tensor in tensors:
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.float()
        tensor.grad = None if gradient is None else gradient.float()
        for optimizer in optimizers:
            widen_state([tensor], optimizer)


def widen_state(parameters: Iterable[Tensor], optimizer: torch.optim.Optimizer) -> None:
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dtype in HALF:
                state[name] = value.float()
