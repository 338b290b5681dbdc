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

_SHORT = 4096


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
    now, former = buffers.floating()
    # Only a model with a buffer that is never finite, such as a mask, needs a look at the past.
    compares = buffers.tree.has_masks
    before = list(map(buffers.saved, former)) if compares else []
    kept = _norms(now) + _norms(before) if compares else _norms(_fewer(now))
    groups = (scalars, divisors, kept, _norms(_fewer(gradients)))
    values = iter(to_host(list(itertools.chain(*groups))))
    scalar_values, divisor_values, buffer_norms, norms = [
        list(itertools.islice(values, len(group))) for group in groups
    ]
    spoilt = not _finite(buffer_norms)
    if spoilt:
        if not compares:
            before = list(map(buffers.saved, former))
            buffer_norms = to_host(_norms(now) + _norms(before))
        now_norms, before_norms = buffer_norms[: len(now)], buffer_norms[len(now) :]
        buffers.tree.has_masks = not _finite(before_norms)
        spoilt = any(map(_is_spoilt, now, now_norms, before, before_norms))
    return Verdict(
        forward_finite=_finite(scalar_values) and not spoilt,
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
    return torch.stack(list(scalars)).tolist()


def _norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list(torch_private.norms(tensors)) if tensors else []


def _fewer(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The same numbers with the short vectors joined, since each tensor costs host time."""
    short: list[Tensor] = []
    rest: list[Tensor] = []
    for tensor in tensors:
        (short if tensor.ndim == 1 and tensor.numel() <= _SHORT else rest).append(tensor)
    if len(short) < 4 or len({tensor.device for tensor in short}) > 1:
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
