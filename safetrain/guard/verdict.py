"""Decides with one host read whether a pass was finite."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.guard.snapshot import Buffers
from safetrain.precision import torch_private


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
    now, before = buffers.floating()
    groups: list[Sequence[Any]] = [now, before, gradients]
    sizes = [
        *scalars,
        *divisors,
        *(norm for group in groups if group for norm in torch_private.norms(group)),
    ]
    values = iter(to_host(sizes))
    scalar_values, divisor_values, now_norms, before_norms, norms = (
        [next(values) for _ in group] for group in (scalars, divisors, *groups)
    )
    spoilt = any(
        math.isfinite(old_norm) and _is_spoilt(new, new_norm, old)
        for new, new_norm, old, old_norm in zip(now, now_norms, before, before_norms, strict=True)
    )
    return Verdict(
        forward_finite=all(map(math.isfinite, scalar_values)) and not spoilt,
        gradients_finite=all(map(math.isfinite, norms)),
        divisors_finite=all(map(math.isfinite, divisor_values)),
        squared_norm=sum(norm * norm for norm in norms),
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


def _is_spoilt(buffer: Tensor, norm: float, before: Tensor) -> bool:
    if not math.isinf(norm):
        return math.isnan(norm)
    # A buffer of a new shape is a cache, perhaps of a mask. And the norm alone may have overflowed.
    return buffer.shape == before.shape and not bool(buffer.isfinite().all())
