"""Stands a thousand numbers in for each gradient, so that two passes can be compared on the device.

A stride would miss the few rows that an embedding's or an expert's gradient has. A random
projection reads every element, and the distance between two projections estimates that between the
gradients: within a few percent for rounding errors, and within about a fifth at worst.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from safetrain.compat import autograd, modes
from safetrain.guard import gradients
from safetrain.precision.mode import Observer
from safetrain.runtime.tensors import widen

# A projection is a square of this side. An estimate's standard deviation is 1 / sqrt(side) for a
# difference of rank one, and 1 / side for noise.
_SIDE = 32


class Sketch(NamedTuple):
    values: Tensor  # Linear in the gradient. A small gradient is its own sketch.
    same_norm: Tensor  # Its norm is exactly the gradient's, and is taken with the others'.
    size: int  # Its number of elements.


class Projection:
    """The same in every pass, audit and process."""

    def __init__(self) -> None:
        self._signs = functools.cache(_signs)

    def __call__(self, gradient: Tensor) -> Sketch:
        with modes.without_torch_function(), modes.without_autocast():
            is_dense = autograd.local_shard(gradient).layout is torch.strided
            dense = widen(
                (gradients.stored(gradient) if is_dense else gradient.to_dense()).detach()
            )
            flat = (
                torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense
            ).ravel()
            if (width := math.isqrt(len(flat))) <= _SIDE:
                return Sketch(flat, flat, dense.numel())
            left, right = self._signs(width, flat.device, flat.dtype)
            square, rest = flat[: width**2].view(width, width), flat[width**2 :]
            values = torch.cat([(left @ square @ right.T).ravel(), rest])
            return Sketch(values, torch.linalg.vector_norm(flat), dense.numel())


def _signs(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Two matrices whose columns have a norm of 1, so a single element keeps its size."""
    generator = torch.Generator(device).manual_seed(width)
    signs = torch.randint(2, (2, _SIDE, width), generator=generator, device=device, dtype=dtype)
    return signs.sub_(0.5).mul_(2 / math.sqrt(_SIDE))


def distance(projected: float, norm: float, other_norm: float) -> float:
    """An estimate within the triangle's bounds, which meet for a gradient that has been lost."""
    return min(max(projected, abs(norm - other_norm)), norm + other_norm)


class Sketcher(Observer):
    """Sketches and frees each gradient as it reaches ``.grad``, so a pass never holds them all."""

    def __init__(self, projection: Projection, parameters: Iterable[Tensor]) -> None:
        self._project, self._parameters = projection, [p for p in parameters if p.requires_grad]
        self.sketches: dict[int, Sketch] = {}
        # Those that reentrant checkpoints have added to more than once, whose sketches are wrong.
        self.in_parts: set[int] = set()

    @contextlib.contextmanager
    def attached(self) -> Iterator[Sketcher]:
        # A pass uses the nodes that are alive. A hook on the parameter would leave a trace there.
        nodes = [get_gradient_edge(each).node for each in self._parameters]
        with contextlib.ExitStack() as hooks:
            for node, each in zip(nodes, self._parameters, strict=True):
                hooks.enter_context(node.register_hook(functools.partial(self._take, each)))
            yield self

    def on_start(self) -> None:
        self.sketches, self._is_paused = {}, False
        self._outer_backward = autograd.running_backward()

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        """What the user's own ``backward()`` leaves in ``.grad`` is not the pass's gradient."""
        before = self._is_paused
        self._is_paused |= autograd.running_backward() == self._outer_backward
        try:
            return run()
        finally:
            self._is_paused = before

    def _take(self, parameter: Tensor, *arguments: Any) -> None:
        if not self._is_paused and parameter.grad is not None:
            self.in_parts |= self.sketches.keys() & {id(parameter)}
            self.sketches[id(parameter)], parameter.grad = self._project(parameter.grad), None
