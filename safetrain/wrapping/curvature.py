"""Lets an audit see an error that the loss amplifies, although the loss code is out of its sight.

A gradient that reaches an output holds the output's own rounding error times the loss's curvature.
Part of that error is noise, which nothing else in the gradient can resemble: a sawtooth of the
exact value, and what the rounding of activations adds to each example. So where the two correlate,
the curvature can be read off, and the gradient moved with the output.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import emulation
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.runtime.tensors import Args, Function, Kwargs, is_dense_float, map_call

_SIGMAS = 3.5  # Chance gives such a correlation in one audit in 4,000.
_MOST = 2**20  # Elements that are looked at.


def has_examples(output: Tensor) -> bool:
    """Whether it has enough for a correlation among them to stand out."""
    return output.ndim > 0 and len(output) > _SIGMAS**2


class RoundedWeights(Observer):
    """Gives an fp32 pass the 16-bit weights, whose error is no noise: all examples share it."""

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        def rounded(each: Tensor) -> Tensor:
            is_master = type(each) is nn.Parameter and each.dtype is torch.float32
            return each.to(mode.dtype).float() if is_master else each

        if func in emulation.MATMULS:
            args, kwargs = map_call(rounded, args, kwargs)
        return proceed(func, args, kwargs)


class Curvature:
    """It is taken as a share of each element's gradient, since a softmax's differs so widely."""

    def __init__(
        self, seen: Sequence[Tensor], smooth: Sequence[Tensor] | None, dtype: torch.dtype
    ) -> None:
        """``seen`` are the outputs that the caller got, and ``smooth`` are ``RoundedWeights``'."""
        self._seen, self._dtype = seen, dtype
        self._smooth = [each.cpu() for each in smooth or ()]  # The device may be full.
        self._slopes = [0.0] * len(seen)

    def fit(self, exact: Sequence[Tensor], cotangents: Sequence[Tensor]) -> None:
        self._slopes = list(map(self._slope, exact, self._seen, cotangents))
        for index, given in enumerate(
            zip(exact, self._seen, self._smooth, cotangents, strict=False)
        ):
            self._slopes[index] = self._slopes[index] or _slope_among_examples(*given)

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
            (each[:rows] if rows else each).cpu() for each in (exact, seen, cotangent)
        )
        exact = exact + _offsets((seen - exact).nan_to_num(0, 0, 0))
        shown = seen.isfinite() & exact.to(self._dtype).isfinite() & (cotangent != 0)
        exact, seen, signs = (each[shown].double() for each in (exact, seen, cotangent.sign()))
        sawtooth = exact.to(self._dtype).double() - exact
        sawtooth, signs = sawtooth - sawtooth.mean(), signs - signs.mean()
        return _if_significant(sawtooth * signs, float(sawtooth @ (seen - exact)))


def _slope_among_examples(exact: Tensor, seen: Tensor, smooth: Tensor, cotangent: Tensor) -> float:
    """The noise of one example's elements has common causes, so each example counts once."""
    if not (has_examples(seen) and all(map(is_dense_float, (exact, smooth, cotangent)))):
        return 0.0
    columns = max(1, _MOST // len(seen))
    exact, seen, smooth, cotangent = (
        each.reshape(len(seen), -1)[:, :columns].cpu().double()
        for each in (exact, seen, smooth, cotangent)
    )
    noise, error = (
        (seen - each).nan_to_num(0, 0, 0) * (cotangent != 0) for each in (smooth, exact)
    )
    noise, signs = noise - noise.mean(0), cotangent.sign() - cotangent.sign().mean(0)
    return _if_significant((noise * signs).sum(1), float((noise * error).sum()))


def _if_significant(products: Tensor, error: float) -> float:
    signal, chance = float(products.sum()), float(products.norm())
    return signal / error if math.inf > signal > _SIGMAS * chance and error > 0 else 0.0


def _offsets(error: Tensor) -> Tensor:
    """A rounded bias shifts the sawtooth of its channel, which is the second or the last axis."""
    if error.ndim < 2:
        return error.mean()
    axes = range(error.ndim)
    found = [error.mean([a for a in axes if a != axis], keepdim=True) for axis in (1, axes[-1])]
    return max(found, key=lambda each: float(each.square().mean()))
