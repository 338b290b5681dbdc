"""Lets an audit see an error that the loss amplifies, although the loss code is out of its sight.

A gradient that reaches an output holds the output's own rounding error times the loss's curvature.
That error is a sawtooth of the exact value, which nothing else in the gradient can resemble. So
where the two correlate, the curvature can be read off, and the gradient moved with the output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from safetrain.runtime.tensors import is_dense_float

_SIGMAS = 3.5  # Chance gives such a correlation in one audit in 4,000.
_MOST = 2**20  # Elements that are looked at.


class Curvature:
    """It is taken as a share of each element's gradient, since a softmax's differs so widely."""

    def __init__(self, seen: Sequence[Tensor], dtype: torch.dtype) -> None:
        """``seen`` are the outputs from which the caller's loss was computed."""
        self._seen, self._dtype = seen, dtype
        self._slopes = [0.0] * len(seen)

    def fit(self, exact: Sequence[Tensor], cotangents: Sequence[Tensor]) -> None:
        self._slopes = list(map(self._slope, exact, self._seen, cotangents))

    def at(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> tuple[list[Tensor], Tensor]:
        """The gradients that these outputs would have got, and about what share of the loss."""
        moved, share = list(cotangents), torch.ones(())
        for index, slope in enumerate(self._slopes):
            if slope:
                given = cotangents[index]
                shift = (slope * (outputs[index].float() - self._seen[index])).nan_to_num(0, 0, 0)
                moved[index] = given + given.abs() * shift
                share = share - shift[given != 0].square().mean().clamp(max=1).cpu()
        return moved, share

    def _slope(self, exact: Tensor, seen: Tensor, cotangent: Tensor) -> float:
        if seen.dtype is not self._dtype or not all(map(is_dense_float, (exact, cotangent))):
            return 0.0
        rows = max(1, _MOST * len(exact) // exact.numel()) if exact.ndim else None
        exact, seen, cotangent = (
            each[:rows] if rows else each for each in (exact, seen, cotangent)
        )
        exact = exact + _offsets((seen - exact).nan_to_num(0, 0, 0))
        shown = seen.isfinite() & exact.to(self._dtype).isfinite() & (cotangent != 0)
        exact, seen, signs = (each[shown].double() for each in (exact, seen, cotangent.sign()))
        sawtooth = exact.to(self._dtype).double() - exact
        sawtooth, signs = sawtooth - sawtooth.mean(), signs - signs.mean()
        signal, chance = float(sawtooth @ signs), float((sawtooth * signs).norm())
        error = float(sawtooth @ (seen - exact))
        return signal / error if math.inf > signal > _SIGMAS * chance and error > 0 else 0.0


def _offsets(error: Tensor) -> Tensor:
    """A rounded bias shifts the sawtooth of its channel, which is the second or the last axis."""
    if error.ndim < 2:
        return error.mean()
    axes = range(error.ndim)
    found = [error.mean([a for a in axes if a != axis], keepdim=True) for axis in (1, axes[-1])]
    return max(found, key=lambda each: float(each.square().mean()))
