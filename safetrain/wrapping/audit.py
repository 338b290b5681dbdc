"""Audits a call when it is made, before its outputs leave and while its state is current.

The caller's loss is not known yet, so the call is differentiated with seeded random cotangents.
Nothing of that is kept but what it has shown: promotions, and perhaps a higher loss scale.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import dispatch
from safetrain.errors import SafetrainError
from safetrain.guard.audit.measuring import OUTPUT_SAMPLE, joined
from safetrain.guard.audit.observers import SameMasks
from safetrain.guard.gradients import Gradients, Graph
from safetrain.guard.passes import Batch
from safetrain.guard.results import Objective, PassResult, PassSpec
from safetrain.guard.symptoms import is_alive
from safetrain.precision.mode import PrecisionMode
from safetrain.runtime.tensors import is_dense_float, is_mask, reals_in, sample, to_host
from safetrain.wrapping.backward import Differentiated
from safetrain.wrapping.boundary import Outputs
from safetrain.wrapping.call import Call
from safetrain.wrapping.heads import keep_small_heads_in_fp32
from safetrain.wrapping.records import ranges_of
from safetrain.wrapping.steps import Steps
from safetrain.wrapping.units import Collectives

_SEED = 0x5AFE7A19  # Any that no script uses, or the cotangents might be its data.


def audit(steps: Steps, call: Call, name: str) -> bool:
    """False if it has run out of memory."""
    batch, run = _SeededCall(steps, call, name, differentiates=True), steps.guard.audit_ahead
    # The seeds also reach outputs that the loss may never differentiate, and that cannot be.
    if (is_audited := _attempt(run, batch)) is False and batch.has_roots:
        is_audited = _attempt(run, _SeededCall(steps, call, name, differentiates=False))
    return is_audited is not None


def find_small_heads(steps: Steps, call: Call, name: str) -> None:
    _attempt(keep_small_heads_in_fp32, _SeededCall(steps, call, name, differentiates=False))


def _attempt(run: Callable[[Batch], bool | None], batch: Batch) -> bool | None:
    """None if it runs out of memory. A call that fails otherwise is left to fail for real."""
    try:
        # A FLOP counter or a selective checkpoint around the call expects its operators once.
        with dispatch.without_dispatch_modes(), dispatch.sparing_cuda_graphs():
            return run(batch)
    except Exception as error:
        if isinstance(error, SafetrainError) or not is_alive(batch.engine.device):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold the pass's graph.
        return None if isinstance(error, torch.OutOfMemoryError) else False


class _SeededCall(Differentiated):
    runs_hooks = False

    def __init__(self, steps: Steps, call: Call, name: str, *, differentiates: bool) -> None:
        super().__init__(steps, name, call.snapshot)
        self._call, self.differentiates = call, differentiates
        self._keeps_outputs = not differentiates  # Else they would take memory from the fp32 pass.
        self._shares: dict[int, float] | None = None  # Of the cotangents' L1 norm, by position.
        self.observers = [*call.observers, Collectives(self.engine.tree)]
        sizes = self.record.gradient_sizes
        self._sizes = dict(zip(sizes, to_host(list(sizes.values())), strict=True))

    @property
    def has_roots(self) -> bool:
        return bool(self._shares)

    def run(self, spec: PassSpec) -> PassResult:
        if spec.backward and not self._call.has_run:
            # A first pass may put a graph in a cache that no snapshot reaches. It must stay whole.
            super().run(spec._replace(backward=False, observers=()))
        # With fp32's dropout masks from the start, a healthy call needs no further trial.
        observers = spec.observers if spec.trial else [*spec.observers, SameMasks()]
        backward = spec.backward and self.differentiates
        return super().run(spec._replace(backward=backward, observers=observers))

    def compute(self, mode: PrecisionMode) -> Any:
        return self._call.run(mode)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        outputs = self._call.outputs(computed)
        if self._shares is None:
            self._shares = self._shares_of(outputs)
            self.differentiates &= self.has_roots
        found = {key: each for key, each in enumerate(outputs.tensors) if not each.is_leaf}
        seeded = {key: (found[key], share) for key, share in self._shares.items() if key in found}
        trained = [key for key in outputs.own if outputs.tensors[key].requires_grad]
        values = reals_in(outputs.tensors)
        if self._call.derivative is not None and values:
            # As one gradient. A part of it may be truly zero, as for a bias before a batch norm.
            values = [joined([sample(each, OUTPUT_SAMPLE) for each in values])]
        return Objective(
            values if self._keeps_outputs else [sample(each, OUTPUT_SAMPLE) for each in values],
            self.record.checks(ranges_of(outputs.tensors, trained)),
            roots=[root for root, _ in seeded.values()],
            seeds=functools.partial(_cotangents, seeded),
        )

    def gradients(
        self, mode: PrecisionMode, objective: Objective, graph: Graph, spec: PassSpec
    ) -> Gradients:
        call = self._call
        retain = call.shares_its_graph(graph.nodes)
        call.inner.nodes.clear()
        return self.capture(mode, objective, spec, graph.leaves, call.inner, retain=retain)

    def unit(self) -> float:
        return sum(self._sizes.values()) or 1.0

    def discard(self) -> bool:
        return False

    def _shares_of(self, outputs: Outputs) -> dict[int, float]:
        """As the loss last made them, so that a gradient that underflows does so here too."""
        latest = {id(each): self._sizes.get(key, 0.0) for key, each in outputs.roots.items()}
        tensors = outputs.tensors
        seeded = [key for key in outputs.own if _can_be_seeded(tensors[key])]
        sizes = {key: size for key in seeded if (size := latest[id(outputs.root_at(key))])}
        sizes = sizes or dict.fromkeys(seeded, 1.0)
        return {key: size / sum(sizes.values()) for key, size in sizes.items()}


def _can_be_seeded(root: Tensor) -> bool:
    return not root.is_leaf and (root.is_complex() or is_dense_float(root))


def _cotangents(seeded: dict[int, tuple[Tensor, float]], scale: float) -> list[Tensor]:
    """For each root, one of the given L1 norm, which is the same in every pass.

    As in a loss's gradient, a part is common to all examples, and masked elements have none.
    """
    found = []
    for position, (root, size) in seeded.items():
        generator = torch.Generator(root.device).manual_seed(_SEED + position)
        draw = functools.partial(
            torch.randn, generator=generator, dtype=torch.float32, device=root.device
        )
        noise = draw(root.shape).add_(draw(root.shape[1:]))
        noise.mul_(scale * size / torch.linalg.vector_norm(noise, 1))
        if not root.is_complex():
            noise.masked_fill_(is_mask(root.detach()), 0)
        found.append(noise.to(root.dtype))
    return found
