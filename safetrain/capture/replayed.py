"""A graph's replay as a batch that the ordinary guard settles."""

from __future__ import annotations

from typing import NoReturn

import torch

from safetrain.capture.arguments import Call
from safetrain.capture.graph import Graph
from safetrain.compat import cuda_graphs
from safetrain.guard import gradients
from safetrain.guard.history import History
from safetrain.guard.parallel import Parallel
from safetrain.guard.passes import Batch
from safetrain.guard.results import PassResult, PassSpec


class AnotherPass(BaseException):
    """The guard wants more than a replay can tell. No handler of errors may take this for one."""


class Replayed(Batch):
    """Its only pass is a replay. Asked for a second, it is undone and raises ``AnotherPass``."""

    loss: str

    def __init__(
        self, history: History, parallel: Parallel, graph: Graph, call: Call, loss: str
    ) -> None:
        super().__init__(history.engine, parallel, graph.snapshot)
        self._history, self._graph, self._call, self.loss = history, graph, call, loss
        self.was_finite = False

    def run(self, spec: PassSpec) -> PassResult:
        if self.passes:
            raise AnotherPass
        self.passes, graph = 1, self._graph
        if spec.observers:  # This batch's arithmetic is counted.
            self.tally = graph.tally
        for replica in graph.replicas:
            cuda_graphs.share_buffers(replica)
        self._dirty = True
        try:
            result = graph.replay(self._call, self._history.scale_of(self.loss))
        except torch.OutOfMemoryError:
            if self.parallel.many:
                raise
            raise AnotherPass from None
        self.was_finite = result.ok
        return result

    def keeping(self, latest: PassResult) -> NoReturn:
        raise AnotherPass

    def rewind(self) -> None:
        if self._dirty:
            self._dirty = False
            self._graph.undo()

    def accept(self, result: PassResult) -> None:
        self._dirty = False
        self._graph.keep(self._call)
        gradients.commit(result.gradients, 1.0, include_earlier=False)
        for replica in self._graph.replicas:
            replica.require_forward_param_sync = replica.require_backward_grad_sync
        reducing = [each for each in self._graph.replicas if each.require_backward_grad_sync]
        self.parallel.average_gradients(reducing)
