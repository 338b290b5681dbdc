"""One pass as a CUDA graph: forward, backward and the checks, with the means to undo it."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, cuda

from safetrain.capture.agreement import Samples, agree
from safetrain.capture.arguments import Call
from safetrain.capture.frozen import Frozen
from safetrain.capture.rehearsal import Obstacles, Refusal
from safetrain.compat import autograd, cuda_graphs, foreach, modes
from safetrain.guard.history import History
from safetrain.guard.losses import LossBatch
from safetrain.guard.parallel import ALONE, Parallel
from safetrain.guard.results import Checks, PassResult, PassSpec
from safetrain.guard.state.buffers import Buffers
from safetrain.guard.state.reach import ATOMS, Reach
from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.state.walks import reach_of
from safetrain.guard.tally import Tally
from safetrain.precision.engine import Engine
from safetrain.precision.weights import WeightCopy
from safetrain.runtime import random_streams, spare_memory
from safetrain.runtime.tensors import leaves, map_tensors, tensors_in


class _Unread(LossBatch):
    """A pass of this rank alone that never waits: its scale and its checks stay on the device."""

    checks: Checks
    _carries = learns = False

    def __init__(
        self, history: History, snapshot: Snapshot, function: Callable[[], Any], scale: Tensor
    ) -> None:
        super().__init__(history, ALONE, snapshot, function)
        self._scale = scale

    def factor(self, spec: PassSpec) -> Tensor:
        return self._scale

    def run(self, spec: PassSpec) -> PassResult:
        # On a device's thread, the order of a second derivative's sums changes from pass to pass.
        with torch.autograd.set_multithreading_enabled(False):
            return self._attempt(spec)

    def conclude(self, checks: Checks) -> PassResult:
        self.checks = checks
        return checks.unchecked

    def _symptom(self, error: Exception) -> Exception:
        raise error


class Graph:
    """Captures ``call``, and leaves everything as it was. It raises ``Refusal`` if it cannot."""

    def __init__(
        self,
        history: History,
        parallel: Parallel,
        call: Call,
        frozen: Frozen,
        scale: float,
        beside: Graph | None,
    ) -> None:
        self._history, self._parallel, self._frozen = history, parallel, frozen
        engine = history.engine
        self._device, self._scale = engine.device, scale
        self._factor = torch.full((), scale, dtype=torch.float32, device=self._device)
        self._stream: cuda.Stream = beside._stream if beside else cuda.Stream()
        self._spec = PassSpec(engine.plan, 1.0, measured=history.measured_places())
        expected, self.tally = self._rehearse(call)
        self._inputs = list(map(torch.clone, call.tensors))
        versions = list(map(autograd.version, self._inputs))
        # What leaves a replay is copied at once, so graphs that take turns can share memory.
        self._capture(call.given(self._inputs), beside._graph.pool() if beside else None)
        edited = map(operator.ne, versions, map(autograd.version, self._inputs))
        self._edited = [index for index, differs in enumerate(edited) if differs]
        fed = self._checks.unchecked.gradients.keys()
        self.replicas = [r for r in frozen.replicas if not fed.isdisjoint(map(id, r.parameters()))]
        found, self.seconds = self._replay_twice(call)
        self._require_agreement(expected, found)

    def replay(self, call: Call, scale: float) -> PassResult:
        """The pass's result, with its gradients unscaled. None of it is the graph's own memory."""
        self._launch(call, scale)
        # All of this is queued while the device works.
        own = self._checks.unchecked
        output = map_tensors(torch.clone, own.output)
        copies = foreach.mul(self._gradients, 1 / scale)
        gradients = dict(zip(own.gradients, zip(self._leaves, copies, strict=True), strict=True))
        read = iter(self._scalars.tolist())
        values = [next(read) if each is None else each for each in self._constants]
        result = self._checks.result(values, self._parallel.ranks)
        return dataclasses.replace(result, scale=scale, output=output, gradients=gradients)

    def keep(self, call: Call) -> None:
        """Let the caller see what the latest replay has written to its arguments."""
        for index in self._edited:
            call.tensors[index].copy_(self._inputs[index])

    def undo(self) -> None:
        """Put back what the latest replay has written and drawn."""
        with random_streams.set_aside():
            self.snapshot.restore()
        cuda.set_rng_state(self._random, self._device)

    def check(self, call: Call, scale: float) -> None:
        """Raise ``Refusal`` unless the graph still gives what eager code gives."""
        self._set_scale(scale)
        found, _ = self._replay_twice(call)
        try:
            expected, _ = self._rehearse(call)
        except torch.OutOfMemoryError as error:
            spare_memory.free_failed_pass(error, self._device)
            spare_memory.release()  # This graph's owner lets go of it too.
            del self._graph, self._checks, self._gradients, self.snapshot
            expected, _ = self._rehearse(call)
        self._require_agreement(expected, found)

    def _set_scale(self, scale: float) -> None:
        if scale != self._scale:
            self._factor.fill_(scale)
            self._scale = scale

    def _launch(self, call: Call, scale: float) -> None:
        self._random = cuda.get_rng_state(self._device)
        if self._inputs:
            foreach.copy_(self._inputs, call.tensors)
        self._set_scale(scale)
        self._graph.replay()

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        with cuda_graphs.without_collectives(self._frozen.replicas), self._parallel.in_lockstep():
            yield

    def _rehearse(self, call: Call) -> tuple[Samples, Tally]:
        """Run the pass eagerly, and undo it. Libraries set the stream up meanwhile."""
        tree, obstacles, tally = self._history.engine.tree, Obstacles(), Tally()
        copy = Call(call.given(list(map(torch.clone, call.tensors))), self._device)
        reach = reach_of(tree, list(tree.roots.values()), [copy.function])
        batch = _Unread(self._history, Snapshot(reach, self._device), copy.function, self._factor)
        self._stream.wait_stream(cuda.current_stream())
        try:
            with self._alone(), cuda.stream(self._stream), obstacles.refusing():
                result = batch.run(self._spec._replace(observers=[obstacles, tally]))
            self._require_no_trace(copy, result)
            cuda.current_stream().wait_stream(self._stream)
            return self._samples(result, copy.tensors), tally
        finally:
            cuda.synchronize()  # Memory is about to pass from one stream to the other.
            batch.rewind()
            cuda.synchronize()

    def _require_no_trace(self, call: Call, result: PassResult) -> None:
        after = Call(call.function, self._device)
        same = after.signature == call.signature and all(
            map(operator.is_, after.tensors, call.tensors)
        )
        if change := self._frozen.change() or (not same and "one of its arguments"):
            raise Refusal(f"it changes {change}, and a graph runs no Python")
        for each in leaves(result.output):
            if not (type(each) in ATOMS or getattr(each, "device", None) == self._device):
                raise Refusal(f"it returns a {type(each).__name__} that is not on the device")
        found = result.gradients.values()
        if not found or not all(map(_is_plain, (gradient for _, gradient in found))):
            raise Refusal("it has no gradient, or one that is sparse, quantised or on the CPU")
        self._leaves = [leaf for leaf, _ in found]

    def _capture(self, function: Callable[[], Any], pool: Any) -> None:
        gc.collect()  # Then none is due in the capture, where freeing a graph is an error.
        if not cuda_graphs.MOVES_HELD_NODES and any(map(cuda_graphs.has_held_node, self._leaves)):
            raise Refusal("DDP or an earlier loss holds the weights; that needs torch 2.13")
        engine, self._graph = self._history.engine, cuda.CUDAGraph()
        self.snapshot = Snapshot(Reach(()), self._device)
        slots = reach_of(engine.tree, list(engine.tree.roots.values()), [function]).buffers
        batch = _Unread(self._history, self.snapshot, function, self._factor)
        # A loader's thread pins memory meanwhile, which the default error mode forbids.
        capturing = cuda.graph(self._graph, pool, self._stream, capture_error_mode="thread_local")
        held_nodes = cuda_graphs.held_nodes_on_the_capturing_stream()
        with self._alone(), _own_weight_copies(engine), held_nodes, capturing:
            self.snapshot.buffers = Buffers(slots)  # So each replay makes the snapshot's copies.
            result = batch.run(self._spec._replace(observers=[Obstacles(), Tally()]))
            with modes.without_autocast():
                self._scalars = torch.stack([each for each in batch.checks.scalars if each.is_cuda])
        self._checks = batch.checks
        self._constants = [None if each.is_cuda else float(each) for each in batch.checks.scalars]
        self._leaves, self._gradients = map(list, zip(*result.gradients.values(), strict=True))

    def _replay_twice(self, call: Call) -> tuple[list[Samples], float]:
        """The samples of each, and the seconds for which the host waits for one."""
        found, waits = [], []
        for _ in range(2):  # Kernels that add in any order make the two differ as well.
            self._launch(call, self._scale)
            try:
                started = time.perf_counter()
                cuda.synchronize()
                waits.append(time.perf_counter() - started)
                found.append(self._samples(self._checks.unchecked, self._inputs))
            finally:
                self.undo()
        return found, min(waits)

    def _require_agreement(self, expected: Samples, found: list[Samples]) -> None:
        if not agree(expected, found[0], found[1], self._history.engine.setup.dtype):
            raise Refusal(
                "its graph does not give what eager code gives. A graph freezes Python's numbers "
                "and branches, so any batch since the last audit may have used an old one; keep "
                "a value that changes in a tensor on the device"
            )

    def _samples(self, result: PassResult, inputs: list[Tensor]) -> Samples:
        """Of all that a pass returns, and of all that it may write to."""
        gradients = result.gradients.values()
        state = (each for each in self._frozen.tensors if each.is_cuda and not each.requires_grad)
        return Samples.of([*tensors_in(result.output), *inputs, *state], (g for _, g in gradients))


@contextlib.contextmanager
def _own_weight_copies(engine: Engine) -> Iterator[None]:
    """A pass refills the 16-bit weights that an earlier loss holds, and those will be freed."""
    setup, shared = engine.setup, engine.setup.weights
    try:
        setup.weights = WeightCopy(setup.dtype)
        setup.weights.track(engine.tree.parameters)
        yield
    finally:
        setup.weights = shared


def _is_plain(gradient: Tensor) -> bool:
    return type(gradient) is Tensor and gradient.layout is torch.strided and gradient.is_cuda
