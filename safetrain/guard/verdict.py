"""Decides with one host read whether a pass was finite."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain.guard.buffers import Buffers
from safetrain.precision import torch_private

_SHORT = 4096  # Elements: as in a bias or a gain, whose copy costs less than its own norm.
_FP32 = torch.float32


class Verdict(NamedTuple):
    forward_finite: bool  # The loss, the alarms and the buffers.
    gradients_finite: bool  # Their squares too, or an optimizer's state would not be.
    divisors_finite: bool
    squared_norm: float  # Of the gradients, as scaled.


def read(
    scalars: Sequence[Tensor],
    buffers: Buffers,
    gradients: Sequence[Tensor],
    divisors: Sequence[Tensor] = (),
) -> Verdict:
    """``scalars`` must be finite, and so must the gradients and every buffer that was before."""
    check = _BufferCheck(buffers)
    groups = (scalars, divisors, check.norms, _norms(_joined(gradients)))
    values = iter(to_host(list(itertools.chain(*groups))))
    scalar_values, divisor_values, buffer_norms, norms = [
        list(itertools.islice(values, len(group))) for group in groups
    ]
    return Verdict(
        forward_finite=check.passes(buffer_norms) and _finite(scalar_values),
        gradients_finite=_finite(norms),
        divisors_finite=_finite(divisor_values),
        squared_norm=sum(map(operator.mul, norms, norms)),
    )


def to_host(scalars: Sequence[Tensor]) -> list[float]:
    """Scalars of any dtypes and devices, in one transfer."""
    if not scalars:
        return []
    devices = {scalar.device for scalar in scalars}
    if len(devices) > 1:
        device = next(each for each in devices if each.type != "cpu")
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    with torch_private.without_autocast():
        return torch.stack(list(scalars)).tolist()


class _BufferCheck:
    """Whether a pass has spoilt a buffer. One that was not finite before, as a mask, is exempt.

    Few models have such a buffer. The tree remembers if it does, and only then are the former
    values part of the first read.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._now, self._former = buffers.floating()
        self._in_detail = buffers.tree.has_masks
        self.norms = self._detailed() if self._in_detail else _norms(_joined(self._now))

    def passes(self, norms: list[float]) -> bool:
        """``norms`` are the values of ``self.norms``."""
        if _finite(norms):
            return True
        norms = norms if self._in_detail else to_host(self._detailed())
        now, before = norms[: len(self._now)], norms[len(self._now) :]
        self._buffers.tree.has_masks = not _finite(before)
        return not any(map(_is_spoilt, self._now, now, self._before(), before))

    def _before(self) -> list[Tensor]:
        return list(map(self._buffers.saved, self._former))

    def _detailed(self) -> list[Tensor]:
        return _norms(self._now) + _norms(self._before())


def _norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(torch_private.norms(tensors)) if tensors else []


def _joined(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The same numbers with the short fp32 vectors end to end, as each tensor costs host time."""
    short: list[Tensor] = []
    rest: list[Tensor] = []
    for tensor in tensors:
        is_short = tensor.ndim == 1 and tensor.dtype is _FP32 and tensor.numel() <= _SHORT
        (short if is_short else rest).append(tensor)
    if len(short) < 2 or len({tensor.device for tensor in short}) > 1:
        return tensors
    return [torch.cat(short), *rest]


def _finite(values: list[float]) -> bool:
    return all(map(math.isfinite, values))


def _is_spoilt(buffer: Tensor, norm: float, before: Tensor, norm_before: float) -> bool:
    if not math.isfinite(norm_before):
        return False
    if not math.isinf(norm):
        return math.isnan(norm)
    # A buffer of a new shape is a cache, perhaps of a mask. And the norm alone may have overflowed.
    return buffer.shape == before.shape and not bool(buffer.isfinite().all())
