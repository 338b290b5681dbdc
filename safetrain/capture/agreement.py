"""Whether a replay gives what eager code gives, judged on a sample of each tensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain.runtime.tensors import sample

_SAMPLED = 1024  # Elements.
_FP32_SUMS = 1e-4  # The order of a sum of a million fp32 terms changes it by about this share.
_CHANCE = 4  # One rounding error is seldom this many times another.


class Samples(NamedTuple):
    values: list[Tensor]  # What forward has returned or written.
    gradients: list[Tensor]

    @classmethod
    def of(cls, values: Iterable[Tensor], gradients: Iterable[Tensor]) -> Samples:
        return cls(list(map(_sampled, values)), list(map(_sampled, gradients)))


def agree(eager: Samples, replay: Samples, again: Samples, dtype: torch.dtype) -> bool:
    """Kernels that add in any order make two replays differ too, and so much is let pass."""
    expected, found, repeated = ([*each.values, *each.gradients] for each in (eager, replay, again))
    if [each.shape for each in expected] != [each.shape for each in found]:
        return False
    # A gradient that should be zero, as of a bias before a norm, is all the others' rounding.
    eps, typical = max(torch.finfo(dtype).eps, _FP32_SUMS), _size(torch.cat(eager.gradients))
    roundings = [_FP32_SUMS * _size(each) for each in eager.values]
    roundings += [eps * (_CHANCE * _size(each) + typical) for each in eager.gradients]
    close = [
        _size(one - true) <= _CHANCE * _size(one - other) + rounding
        for true, one, other, rounding in zip(expected, found, repeated, roundings, strict=True)
    ]
    return bool(torch.stack(close).all())


def _sampled(tensor: Tensor) -> Tensor:
    reals = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return sample(reals, _SAMPLED).double().nan_to_num(0, 0, 0)


def _size(values: Tensor) -> Tensor:
    """The root of the mean square."""
    return values.norm() / max(1, len(values)) ** 0.5
