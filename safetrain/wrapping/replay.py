"""Makes a call again in backward, and tells whether that has given the same outputs.

The caller may have changed anything since, and all of that is there again afterwards. A replay
gets only the call's random numbers and small buffers back, so its outputs have to prove it.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.compat import autograd, dispatch
from safetrain.guard import gradients
from safetrain.guard.audit.comparison import TOLERANCE
from safetrain.guard.gradients import Graph
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.plan import Plan
from safetrain.runtime import random_streams
from safetrain.runtime.tensors import reals_in, sample, tensors_in
from safetrain.wrapping.call import Call

_FP16_MAX = torch.finfo(torch.float16).max


class Checksum:
    """Of an output. It stays on the device, and is read only after a replay."""

    def __init__(self, output: Tensor) -> None:
        self.shape = output.shape
        self.sample = sample(output, 4096)  # The elements' order changes it.
        # Any element changes this, unless it is -inf. A small output is its own sample.
        is_whole = self.sample.numel() == output.numel()
        self.total = self.sample if is_whole else output.sum(dtype=torch.float32)

    def equals(self, other: Checksum) -> bool:
        pairs = (self.total, other.total), (self.sample, other.sample)
        return self.shape == other.shape and all(
            torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs
        )

    def is_near(self, other: Checksum) -> bool:
        """Whether rounding in other dtypes explains the difference."""
        if self.shape != other.shape:
            return False
        shown = (self.sample.abs() < _FP16_MAX) | (other.sample.abs() < _FP16_MAX)
        own, others = self.sample[shown], other.sample[shown]
        return bool((own - others).norm() <= max(TOLERANCE.values()) * own.norm())


def checksums_of(roots: Mapping[int, Tensor]) -> dict[int, Checksum]:
    return {
        position: Checksum(each)
        for position, root in roots.items()
        for each in reals_in(root if root.layout is torch.strided else gradients.stored(root))
    }


class Repeat(NamedTuple):
    """What a pass has given. Equal outputs alone would hide a ``detach`` or a reversed gradient."""

    checksums: dict[int, Checksum]
    structure: int  # Of its graph.

    @classmethod
    def of(cls, roots: Mapping[int, Tensor], graph: Graph | None = None) -> Repeat:
        graph = graph or gradients.survey(roots.values())
        # Without casts: a weight's copy is recorded otherwise if an earlier graph shares it.
        kinds = frozenset(each for each in graph.kinds.items() if "Copy" not in each[0].__name__)
        return cls(checksums_of(roots), hash((len(graph.leaves), kinds)))


class Replay:
    """``first`` is what the call has given, in the dtypes of ``plan``, from ``leaves``.

    If the model holds the call's graph, as ``weight_norm`` makes it do, this has to hold it
    ``weakly``. It keeps no earlier call's tensor that the call has not used.
    """

    def __init__(
        self, call: Call, plan: Plan, first: Repeat, leaves: Sequence[Tensor], *, weakly: bool
    ) -> None:
        self._module, forward = (
            None if call.module is None else weakref.ref(call.module),
            call.forward,
        )
        self._forward: Callable[[], Any] = (
            weakref.WeakMethod(forward) if weakly else lambda: forward
        )
        self._arguments = call.args, call.kwargs
        used = set(map(id, leaves)) if call.inputs.leaves else ()
        self._leaves = {key: x for key, x in call.inputs.leaves.items() if id(x) in used}
        self._originals = {key: x for key, x in call.inputs.originals.items() if key in used}
        self._random, self.plan, self._first = call.snapshot.random, plan, first
        self._buffers = call.snapshot.buffers.small_ones()
        inputs = tensors_in((call.args, call.kwargs))
        self._versions = [(each, autograd.version(each)) for each in inputs]

    def has_its_inputs(self) -> bool:
        """False if one has been edited in a way that leaves a trace, or the module is gone."""
        are_unedited = all(autograd.version(each) == version for each, version in self._versions)
        return are_unedited and self._forward() is not None

    @contextlib.contextmanager
    def call(self, engine: Engine, *, is_cut: bool = True) -> Iterator[Call]:
        """The call, whose effects are undone after the block.

        Its graph ends in the first call's leaves if it ``is_cut``, and else joins the caller's.
        """
        leaves = self._leaves if is_cut else {id(x): x for x in self._originals.values()}
        module = None if self._module is None else self._module()
        call = Call(engine, module, self._forward(), *self._arguments, leaves)
        with dispatch.sparing_cuda_graphs(), call:
            try:
                yield call
            finally:
                call.snapshot.restore()

    def run(self, call: Call, engine: Engine, mode: PrecisionMode) -> tuple[Any, list[Tensor]]:
        random_streams.restore(self._random, engine.device)
        call.snapshot.buffers.lend(self._buffers, mode.note_write)
        return call.run(mode)

    def is_repeated_by(self, repeat: Repeat, *, exactly: bool = True) -> bool:
        checksums = repeat.checksums
        if exactly and repeat.structure != self._first.structure:
            return False
        agree = Checksum.equals if exactly else Checksum.is_near
        return all(
            position in checksums and agree(each, checksums[position])
            for position, each in self._first.checksums.items()
        )

    def is_faithful(self, engine: Engine) -> bool:
        """Whether the call, in the dtypes that it had, gives its outputs bit for bit."""
        if not self.has_its_inputs():
            return False
        with self.call(engine) as call:
            mode = PrecisionMode(engine.setup, self.plan, call.observers)
            try:
                with engine.passing(mode), engine.forward(mode):
                    computed = self.run(call, engine, mode)
            except Exception:  # The call itself did not raise, so something has changed.
                return False
            return self.is_repeated_by(Repeat.of(call.outputs(computed).roots))
