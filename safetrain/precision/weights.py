"""The persistent 16-bit copy of the fp32 master weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from safetrain.precision import torch_private
from safetrain.precision.casting import HALF


class WeightCopy:
    """Keeps a 16-bit buffer for each master that a matmul or convolution reads.

    A buffer is refreshed when a pass first reads it. That one ``copy_`` also records the autograd
    edge along which the gradient reaches the master in fp32, so it needs no Python in backward,
    DDP's buckets fill in their usual order, and an unused parameter keeps ``grad is None``.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._masters: Mapping[int, Tensor] = {}
        self._buffers: dict[int, Tensor] = {}
        self._current: dict[int, tuple[Tensor, int]] = {}

    def track(self, masters: Mapping[int, Tensor]) -> None:
        """Serve these parameters, keyed by id, and free the buffers of all others."""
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
        """The master in 16 bits, differentiably."""
        key = id(master)
        if key not in self._masters or torch_private.function_transforms_active():
            return master.to(self.dtype)
        version = torch_private.version(master)
        if key in self._current:
            copy, copied_version = self._current[key]
            linked = master.requires_grad and torch.is_grad_enabled()
            usable = copy.requires_grad == linked and not copy.is_inference()
            if usable and copied_version == version:
                return copy
        # `.data` has its own version counter, so graphs that saved the buffer stay valid.
        copy = self._buffer(master).data.copy_(master)
        self._current[key] = copy, version
        return copy

    def snapshot(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Independent 16-bit tensors with the masters' present values."""
        return {
            name: master.detach().to(self.dtype if master.is_floating_point() else None, copy=True)
            for name, master in masters.items()
        }

    def _buffer(self, master: Tensor) -> Tensor:
        buffer = self._buffers.get(id(master))
        if (
            buffer is None
            or not buffer.is_same_size(master)
            or buffer.stride() != master.stride()
            or buffer.get_device() != master.get_device()
        ):
            with torch.inference_mode(False):
                buffer = self._buffers[id(master)] = torch.empty_like(master, dtype=self.dtype)
        return buffer


def make_masters(tensors: Iterable[Tensor], optimizers: Iterable[torch.optim.Optimizer]) -> None:
    """Store 16-bit parameters in fp32 from now on, with their gradients and optimizer state."""
    for tensor in tensors:
        gradient, tensor.grad = tensor.grad, None
        tensor.data = tensor.data.float()
        tensor.grad = None if gradient is None else gradient.float()
        for optimizer in optimizers:
            state = optimizer.state.get(tensor, {})
            for name, value in state.items():
                if isinstance(value, Tensor) and value.dtype in HALF:
                    state[name] = value.float()
