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
    def __init__(self, seen: Sequence[Tensor], dtype: torch.dtype) -> None:
        """``seen`` are the outputs from which the caller's loss was computed."""
        self._seen, self._dtype = seen, dtype
        self._slopes = [0.0] * len(seen)

    def at(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], *, is_reference: bool
    ) -> list[Tensor]:
        """The gradients that the loss would have given for these outputs."""
        if is_reference:
            self._slopes = list(map(self._slope, outputs, self._seen, cotangents))
        found = zip(outputs, self._seen, cotangents, self._slopes, strict=True)
        return [
            each + slope * (output.float() - seen).nan_to_num(0, 0, 0) if slope else each
            for output, seen, each, slope in found
        ]

    def _slope(self, exact: Tensor, seen: Tensor, cotangent: Tensor) -> float:
        if seen.dtype is not self._dtype or not (
            is_dense_float(exact) and is_dense_float(cotangent)
        ):
            return 0.0
        exact, seen, cotangent = (each.flatten()[:_MOST] for each in (exact, seen, cotangent))
        shown = seen.isfinite() & exact.to(self._dtype).isfinite() & (cotangent != 0)
        exact, seen, cotangent = (each[shown].double() for each in (exact, seen, cotangent))
        sawtooth = exact.to(self._dtype).double() - exact
        sawtooth, cotangent = sawtooth - sawtooth.mean(), cotangent - cotangent.mean()
        products = sawtooth * cotangent
        signal, chance = float(products.sum()), float((products - products.mean()).norm())
        error = float(sawtooth @ (seen - exact))
        significant = len(exact) > 16 and signal > _SIGMAS * chance and error > 0
        return signal / error if significant and math.isfinite(signal) else 0.0
