"""What a wrapped model has to do with DDP's reducer.

A stage of backward hands over zeros in place of gradients that are not finite, with no wait. The
rank repairs the call by itself, and then owes the true gradients. So after each reduction the ranks
share one flag on the host, and if it is raised they average what is owed and add it to ``.grad``.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import autograd, compiler, dispatch, distributed, replicas
from safetrain.guard import gradients
from safetrain.runtime.ranks import Ranks, has_host_group

# Each stage costs host time. With this many, an eighth of the reduction waits for backward's end.
_MOST_STAGES = 8
_reducers: weakref.WeakKeyDictionary[DistributedDataParallel, Reducer] = weakref.WeakKeyDictionary()


def running() -> Reducer | None:
    """That of the DDP module whose forward is running."""
    if (ddp := distributed.running_ddp()) is None or "reducer" not in vars(ddp):
        return None
    return _reducer_of(ddp)


@functools.cache
def listen_to_every_ddp() -> None:
    """For a program whose ranks may each wrap a model in another step, or never."""
    replicas.after_building_reducers(lambda ddp: _reducer_of(ddp).listen())


def _reducer_of(ddp: DistributedDataParallel) -> Reducer:
    if (found := _reducers.get(ddp)) is None or found.native() is not ddp.reducer:
        found = _reducers[ddp] = Reducer(ddp)
    return found


class Reducer:
    """It lasts as long as the DDP module, so a rank that leaves 16 bits still shares its flag."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self._ddp: Any = weakref.proxy(ddp)
        self.native, self._parameters = weakref.ref(ddp.reducer), replicas.reduced_parameters(ddp)
        self.sizes = {id(each): each.nbytes for each in self._parameters}
        self.total = sum(self.sizes.values())
        self.stage_size = max(ddp.bucket_bytes_cap, self.total / _MOST_STAGES)
        self._owed: list[tuple[Tensor, Tensor]] = []
        self._has_reduced = False  # While it listened. A static graph's first is not seen.
        self._times: list[int] | None = None  # Of the latest reduction, once it listens.
        self._backward: int | None = None

    @property
    def is_syncing(self) -> bool:
        """False under ``no_sync``."""
        return bool(self._ddp.require_backward_grad_sync)

    def note_call(self, module: nn.Module) -> None:
        """The ranks begin to listen in one step, since all of them call DDP's own module."""
        if autograd.running_backward() is None:
            self._owed.clear()  # A backward pass has raised.
        if replicas.is_called_by(self._ddp, module):
            self.listen()

    def listen(self) -> None:
        if self._times is None and has_host_group(self._ddp.process_group):
            self._times = replicas.ready_times(self.native())
            # On every parameter, as a rank's loss may use any few of them, and none of our outputs.
            hook = functools.partial(_on_gradient, weakref.ref(self))
            for parameter in self._parameters:
                get_gradient_edge(parameter).node.register_hook(hook)

    def accepts_late(self, leaves: Collection[Tensor], gates: Collection[type]) -> bool:
        """Whether gradients that are added after this backward pass serve as well as timely ones.

        Not if a hook reads them. Nor if nodes other than ``gates`` add to them, as then a bad
        label's NaN would reach the other ranks before this one knew of it.
        """
        hooks = (autograd.tensor_hooks, autograd.accumulation_hooks)
        if not (self._has_reduced and self.native()) or any(any(map(x, leaves)) for x in hooks):
            return False
        if not (replicas.only_averages(self._ddp) and (roots := autograd.running_roots())):
            return False
        others = [node for node in gradients.survey(roots).nodes if type(node) not in gates]
        earlier = (each for node in others for each, _ in node.next_functions)
        used = {id(each.variable) for each in earlier if type(each) is autograd.LeafNode}
        return used.isdisjoint(map(id, leaves))

    def owe(self, parameter: Tensor, gradient: Tensor) -> None:
        self._owed.append((parameter, gradient))

    def note_gradient(self) -> None:
        if (backward := autograd.running_backward()) != self._backward:
            self._backward = backward
            # DDP queues the end of its reduction later than this, and has to come first.
            dispatch.after_backward(functools.partial(dispatch.after_backward, self._finish))

    @compiler.never_compile_alone
    def _finish(self) -> None:
        """Each rank shares its flag once for each reduction, whatever backward passes it makes."""
        native = self.native()
        if not native or (times := replicas.ready_times(native)) == self._times:  # No reduction.
            while self._owed:
                _add(*self._owed.pop())
        elif replicas.has_finished(native) and replicas.only_averages(self._ddp):
            self._times, self._has_reduced, ranks = times, True, Ranks(self._ddp.process_group)
            if ranks.any(bool(self._owed)):
                self._average_owed(ranks)

    def _average_owed(self, ranks: Ranks) -> None:
        owed: dict[int, list[Tensor]] = {}
        while self._owed:
            parameter, gradient = self._owed.pop()
            owed.setdefault(id(parameter), []).append(gradient)
        anywhere = ranks.largest(*(id(each) in owed for each in self._parameters))
        for parameter, is_owed in zip(self._parameters, anywhere, strict=True):
            if is_owed:
                total = torch.zeros_like(parameter, memory_format=torch.contiguous_format)
                for gradient in owed.pop(id(parameter), ()):
                    total.add_(gradient, alpha=1 / ranks.size)
                dist.all_reduce(total, group=self._ddp.process_group)
                _add(parameter, total)


@compiler.never_compile_alone
def _on_gradient(reference: weakref.ref[Reducer], *gradients: Any) -> None:
    if (reducer := reference()) is not None:
        reducer.note_gradient()


def _add(parameter: Tensor, gradient: Tensor) -> None:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    parameter.grad.detach().add_(gradient)
