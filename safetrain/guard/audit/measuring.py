"""Runs an audit's passes, and keeps of each only what it takes to compare them."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from safetrain.compat import modes, operators
from safetrain.guard.audit import recomputation
from safetrain.guard.audit.sketches import Projection, Sketch, Sketcher
from safetrain.guard.passes import Batch
from safetrain.guard.results import Failure, PassResult
from safetrain.precision.mode import Observer
from safetrain.precision.plan import Plan
from safetrain.runtime.tensors import floats_in, sample, to_host

OUTPUT_SAMPLE = 4096  # Elements, which give an error to about a hundredth of itself.


class Measured(NamedTuple):
    """What is kept of a pass. Its tensors are on the device."""

    result: PassResult  # Without its gradients and its output.
    gradients: dict[int, Sketch]  # Still scaled, by the id of each leaf.
    values: list[Tensor]  # Samples of what it has returned, and of each module's buffers.


class Passes:
    """Runs and measures the passes of one audit, in the memory that training has needed."""

    def __init__(self, batch: Batch, peak: int) -> None:
        self.batch, self._project, parallel = batch, Projection(), batch.parallel
        self._peak, self.recomputes = peak, batch.differentiates and recomputation.applies_to(batch)
        # DDP and FSDP have to find the gradients in `.grad`. A wrapped call's never get there.
        is_alone = not (parallel.reduces_in_place or parallel.sharded)
        frees = is_alone and batch.differentiates and batch.is_whole
        self._freed = dict(batch.engine.tree.parameters) if frees else {}  # Their gradients are.

    def measure(self, result: PassResult) -> Measured:
        """``result`` is that of the latest pass, whose state must not have been undone yet."""
        # Together, since a mean near zero only has an error beside its variance.
        by_module: dict[int, list[Tensor]] = defaultdict(list)
        for slot, buffer in self.batch.snapshot.buffers.changeable():
            by_module[id(slot[0])] += map(sample, floats_in(buffer))
        values = [sample(each, OUTPUT_SAMPLE) for each in floats_in(result.output)]
        values += [joined(each) for each in by_module.values() if each]
        sketches = {key: self._project(each) for key, (_, each) in result.gradients.items()}
        return Measured(dataclasses.replace(result, gradients={}, output=None), sketches, values)

    def run(self, plan: Plan, scale: float, *observers: Observer, probe: bool = False) -> Measured:
        batch, trial = self.batch, self.batch.trial
        if self.recomputes:
            trial = functools.partial(recomputation.trial, batch, self._peak)
        options = {"scale": scale, "probe": probe, "backward": batch.differentiates}
        with Sketcher(self._project, self._freed.values()).attached() as sketcher:
            measured = self.measure(trial(plan, *observers, sketcher, **options))
        if sketcher.in_parts:
            self._freed = {key: x for key, x in self._freed.items() if key not in sketcher.in_parts}
            return self.run(plan, scale, *observers, probe=probe)
        if not (sketcher.sketches and measured.result.ok):
            return measured
        norms = norms_of([each.same_norm for each in sketcher.sketches.values()])
        norm = math.hypot(measured.result.norm, *norms)
        failure = None if math.isfinite(norm) else Failure.BACKWARD
        result = dataclasses.replace(measured.result, norm=norm, failure=failure)
        return Measured(result, sketcher.sketches | measured.gradients, measured.values)


def norms_of(tensors: list[Tensor]) -> list[float]:
    """In a few launches, and one read."""
    with modes.without_torch_function():
        return to_host(operators.norms(tensors))


def joined(vectors: Sequence[Tensor]) -> Tensor:
    device = next((each.device for each in vectors if not each.is_cpu), vectors[0].device)
    with modes.without_autocast():
        return torch.cat([each.to(device, non_blocking=True) for each in vectors])
