"""Batches that end in a loss, whose gradient goes to ``.grad``."""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compat import autograd
from safetrain.errors import ConfigError
from safetrain.guard import gradients
from safetrain.guard.gradients import EarlierGradients, Gradients, Graph
from safetrain.guard.history import History
from safetrain.guard.parallel import Parallel
from safetrain.guard.passes import Batch
from safetrain.guard.results import Objective, PassResult, PassSpec
from safetrain.guard.state.snapshot import Snapshot
from safetrain.precision.mode import Observer, PrecisionMode
from safetrain.precision.rules.differentiation import differentiating
from safetrain.runtime.listing import Variable
from safetrain.runtime.tensors import map_tensors, tensors_in, widen


class LossBatch(Batch):
    """A function that returns a loss or ``(loss, extras)``.

    ``retain_graph=None`` retains only a graph from outside the function, which a replay needs.
    """

    learns = True

    def __init__(
        self,
        history: History,
        parallel: Parallel,
        snapshot: Snapshot,
        function: Callable[[], Any],
        *,
        retain_graph: bool | None = None,
        inputs: Any = None,
    ) -> None:
        super().__init__(history.engine, parallel, snapshot)
        self.history, self.function, self.retain_graph = history, function, retain_graph
        self._inputs = list(tensors_in(inputs))
        self._first_node = 0
        self._inner = InnerDifferentiation(snapshot)
        self.observers.append(self._inner)

    def compute(self, mode: PrecisionMode) -> Any:
        self._first_node = autograd.next_node_number()
        return self.function()

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        loss = widen(_loss_of(computed))
        output = map_tensors(lambda tensor: widen(tensor.detach()), computed)
        size = loss.detach().abs()
        # A constant is what `if not loss.isfinite(): return zero` gives.
        flags = [torch.full_like(size, torch.inf).sum()] if loss.is_leaf else []
        roots = [loss] if loss.requires_grad else []
        checks = [size.reshape(()) if size.ndim else size]
        return Objective(output, checks, flags, roots, lambda s: [torch.empty_like(loss).fill_(s)])

    def scale_for(self, graph: Graph) -> float:
        """A loss is known by its code, and by the optimizers, or else models, that it feeds."""
        if self.loss is None:
            engine = self.engine
            groups = [
                (parameter for group in each.param_groups for parameter in group["params"])
                for each in engine.optimizers
            ]
            owners: list[Any] = groups if len(groups) > 1 else engine.tree.parameters_by_root()
            leaves = set(map(id, graph.leaves)) if len(owners) > 1 else ()
            fed = [not leaves.isdisjoint(map(id, each)) for each in owners] if leaves else []
            fed += [False] * (len(owners) - len(fed))
            code, *counts = self.ranks.largest(_signature(self.function), *fed)
            reach = ",".join(str(index) for index, count in enumerate(counts) if count)
            self.loss = f"{reach or 'all'}@{code:08x}"
        return self.history.scale_of(self.loss)

    def gradients(
        self, mode: PrecisionMode, objective: Objective, graph: Graph, spec: PassSpec
    ) -> Gradients:
        if not objective.roots:
            return {}
        scale = self.factor(spec)
        retain = self.retain_graph
        if retain is None:
            retain = self._inner.has_older(graph.nodes, self._first_node)
        earlier = EarlierGradients(
            scale if self._carries and not spec.trial else None,
            may_be_overwritten=self.parallel.reuses_gradients,
        )
        run = functools.partial(
            autograd.accumulate,
            objective.roots,
            objective.seeds(scale),
            self._inputs,
            retain=retain,
        )
        self._inner.running = earlier
        try:
            earlier.hold(graph.leaves)
            if self.parallel.many or self.parallel.sharded:
                # These write to parameters that this rank's graph does not show.
                earlier.hold(p for p in self.engine.tree.parameters.values() if p.requires_grad)
            differentiating(mode, run)
        finally:
            self._inner.running = None
            self._inner.nodes.clear()
            found = earlier.release()
        if spec.trial and self.parallel.reuses_gradients:
            return {key: (leaf, each.clone()) for key, (leaf, each) in found.items()}
        return found

    def accept(self, result: PassResult) -> None:
        gradients.commit(result.gradients, result.scale, include_earlier=self._carries)
        super().accept(result)

    @property
    def _carries(self) -> bool:
        """Whether backward adds to the earlier gradients. In fp32 that keeps PyTorch's bits."""
        return self.parallel.reduces_in_place or not self.engine.mixed


class InnerDifferentiation(Observer):
    """Follows the calls of ``backward`` and ``grad`` that the function makes itself."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.running: EarlierGradients | None = None  # In the batch's backward.
        # Made by `create_graph`. On a GPU another thread numbers them, so they would look old.
        self.nodes: set[Any] = set()

    def has_older(self, nodes: list[Any], first: int) -> bool:
        """Whether some nodes are from before the pass, whose own are numbered from ``first``."""
        nodes = [node for node in nodes if node not in self.nodes] if self.nodes else nodes
        return min(map(autograd.node_number, nodes), default=first) < first

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        graph = gradients.survey(tensors_in(roots))
        if self.running is not None:  # A reentrant checkpoint, which the outer graph does not show.
            self.running.hold(leaf for leaf in graph.leaves if isinstance(leaf, nn.Parameter))
        elif accumulates:
            self._snapshot.save_gradients(graph.leaves)
        result = run()
        if self.running is None:
            self.nodes |= set(gradients.survey(tensors_in(result)).nodes) - set(graph.nodes)
        return result


def _loss_of(result: Any) -> Tensor:
    loss = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(loss, Tensor):
        raise ConfigError(
            f"backward() needs a loss tensor or (loss, extras), but got {type(loss).__name__}"
        )
    if loss.numel() != 1:
        raise ConfigError(
            f"the loss has shape {tuple(loss.shape)}; reduce it to one number, as with .mean()"
        )
    return loss


def _signature(function: Any, depth: int = 3) -> int:
    """A number for a function's code, and for that of the functions it closes over."""
    function = getattr(function, "func", function)
    function = getattr(function, "__func__", function)
    if not (depth and isinstance(function, types.FunctionType)):
        return 0
    cells = (Variable(cell, "cell_contents").get() for cell in function.__closure__ or ())
    inner = (each for each in cells if isinstance(each, types.FunctionType | types.MethodType))
    return (_checksum(function.__code__) + sum(_signature(f, depth - 1) for f in inner)) % 2**32


@functools.lru_cache(maxsize=1024)
def _checksum(code: types.CodeType) -> int:
    numbers = [each for each in code.co_consts if isinstance(each, int | float)]
    return zlib.crc32(code.co_code + repr((code.co_names, numbers)).encode())
