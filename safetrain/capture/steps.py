"""Decides for each batch whether a graph takes it, and when to capture one or to give up."""

from __future__ import annotations

import copy
import dataclasses
import logging
import math
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import cuda

from safetrain.capture.arguments import Call, difference
from safetrain.capture.frozen import Change, Frozen
from safetrain.capture.graph import Graph
from safetrain.capture.rehearsal import Refusal
from safetrain.capture.replayed import AnotherPass, Replayed
from safetrain.compat import autograd, cuda_graphs
from safetrain.guard.guard import Guard
from safetrain.guard.parallel import Parallel
from safetrain.guard.passes import Batch
from safetrain.guard.repair.locate import quoted
from safetrain.guard.results import PassResult
from safetrain.precision.policy import Policy
from safetrain.precision.tree import ROOT
from safetrain.runtime import sources, spare_memory

logger = logging.getLogger("safetrain")

_WARM_UP = 3  # Eager batches before a capture. The third is the first without an audit.
_VARIANTS = 8  # As for training and evaluation mode, each with a few shapes.
# A new variant costs about this many eager batches, if it is captured. Replays pay that back, one
# each, and capturing pauses when the debt of all the variants that are kept has been run up.
_COST = 8


@dataclasses.dataclass
class Variant:
    """A kind of call that one graph can serve."""

    signature: list[Any]
    settings: tuple[Any, ...]
    frozen: Frozen
    batches: int = 0  # Eager ones.
    seconds: float = math.inf  # The fastest of those.
    loss: str = ""
    graph: Graph | None = None
    unchecked: int = 0  # Replays since it was compared with eager code.


@dataclasses.dataclass(frozen=True)
class Capturable:
    """What ``backward`` is given for a batch that may come from one of ``graphs``."""

    function: Callable[[], Any]
    graphs: Graphs

    def __call__(self) -> Any:
        return self.function()


class Graphs:
    """The graphs of one loss."""

    def __init__(self, guard: Guard, parallel: Parallel) -> None:
        self._guard, self._parallel = guard, parallel
        self._variants: list[Variant] = []  # The latest first.
        self._debt = 0
        # Eager batches: those that this rank has asked for, and those left of what all agreed on.
        self._asked = self._rest = 0
        self._next_rest = _VARIANTS * _COST
        self._has_refused = self._has_warned = False
        spare_memory.holders.add(self)

    def settle(
        self, function: Callable[[], Any], eager: Callable[[], Batch]
    ) -> tuple[PassResult, bool]:
        """What the guard makes of a batch, and whether it came from a graph."""
        guard, device = self._guard, self._guard.engine.device
        if self._rest or device.type != "cuda" or self._parallel.sharded:
            self._rest = max(0, self._rest - 1)
            return guard.settle(eager()), False
        call = Call(function, device)
        with cuda.device(device):
            variant = self._variant(call)
            had_graph = variant.graph is not None
            if self._is_ready(variant, call) and (result := self._replay(variant, call)):
                return result, True
        started, batch = time.perf_counter(), eager()
        result = guard.settle(batch)
        if result.ok:
            variant.batches, variant.loss = variant.batches + 1, batch.loss or ""
            variant.seconds = min(variant.seconds, time.perf_counter() - started)
        if had_graph and variant.graph is None:
            self._owe(2 * _COST, call, "its graph does not fit beside an eager batch")
        return result, False

    def release(self) -> bool:
        """Free the graphs' memory. They are captured again when they are next needed."""
        held = [variant for variant in self._variants if variant.graph is not None]
        for variant in held:
            variant.graph, variant.batches = None, 0
        return bool(held)

    def _variant(self, call: Call) -> Variant:
        """The one that this call is of, which may be new."""
        engine, variants = self._guard.engine, self._variants
        watched = self._guard.history.measured_places()
        unscaled = {name for name, is_linear in engine.linear_functions.items() if not is_linear}
        settings = (
            engine.plan,
            watched,
            unscaled,
            engine.dtype,
            engine.device,
            torch.is_grad_enabled(),
        )
        changes = []
        for index, variant in enumerate(variants):
            if variant.signature == call.signature and variant.settings == settings:
                if (change := variant.frozen.change()) is None:
                    variants.insert(0, variants.pop(index))
                    return variant
                changes.append((variant, change))
        if changes:
            self._note_change(*changes[0], call)
            reason = f"a graph freezes Python's values, and one keeps changing: {changes[0][1]}"
        elif variants and variants[0].signature != call.signature:
            reason = difference(variants[0].signature, call.signature)
        else:
            reason = "its precision or grad mode keeps changing"
        # Without its tensors, which would keep a batch alive.
        roots = [("the function", call.given([None] * len(call.tensors)))]
        roots += [(name.replace(ROOT, "model"), m) for name, m in engine.tree.roots.items()]
        new = Variant(call.signature, settings, Frozen(roots[::-1]))
        variants[:] = [new, *(each for each in variants if each.settings[0] == engine.plan)]
        del variants[_VARIANTS:]
        self._owe(_COST, call, reason)
        return new

    def _note_change(self, variant: Variant, change: Change, call: Call) -> None:
        if change.is_number and variant.graph is not None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"{sources.line_of(call.function)}: a CUDA graph freezes Python's numbers, and one "
                f"has changed: {change}. The step runs eagerly until they hold still; keep a "
                "value that changes in a tensor on the device"
            )

    def _is_ready(self, variant: Variant, call: Call) -> bool:
        """Capture or check the graph if that is due. True, on all ranks, if it takes this batch."""
        history, ranks = self._guard.history, self._parallel.ranks
        is_new = variant.batches < _WARM_UP or bool(self._asked)
        audited = not is_new and history.audit_is_due(history.loss(variant.loss))
        # Also where there are no audits, as in fp32.
        overdue = variant.unchecked >= (history.policy.audit_every or Policy.audit_every)
        flags = self._asked, is_new, audited, audited or overdue or variant.graph is None
        rest, any_new, any_audited, any_due = ranks.largest(*flags)
        if any_due and not any_new:
            self._prepare(variant, call)
            rest, any_new = ranks.largest(self._asked, variant.graph is None)
        if rest:
            self._rest, self._asked, self._debt, self._variants = rest, 0, 0, []
        return not (rest or any_new or any_audited)

    def _prepare(self, variant: Variant, call: Call) -> None:
        history = self._guard.history
        scale, variant.unchecked = history.scale_of(variant.loss), 0
        try:
            if variant.graph is not None:
                variant.graph.check(call, scale)
                return
            self._require_suitable(variant.frozen)
            beside = next((each.graph for each in self._variants if each.graph), None)
            graph = Graph(history, self._parallel, call, variant.frozen, scale, beside)
            if graph.seconds > 0.95 * variant.seconds:  # Timings repeat to about 5%.
                raise Refusal(
                    "the device is already busy, so it would gain nothing", is_routine=True
                )
            variant.graph = graph
        except Exception as error:
            self._refuse(_as_refusal(error), call)
            spare_memory.free_failed_pass(error, history.engine.device)

    def _require_suitable(self, frozen: Frozen) -> None:
        device = self._guard.engine.device
        if _bytes_needed(device) > cuda.get_device_properties(device).total_memory:
            raise _too_large()
        if any(each.is_cuda and each.device != device for each in frozen.tensors):
            raise Refusal("it runs on several devices")
        if not all(each.is_leaf for each in frozen.tensors):
            raise Refusal("it uses a tensor whose autograd graph was built outside it")
        for each in frozen.replicas:
            if each not in self._parallel.replicated:
                raise Refusal("it calls a DDP module; give MixedPrecision that module")
            if not cuda_graphs.reduces_plainly(each):
                raise Refusal("its DDP module has a communication hook or a static graph")
            if any(map(autograd.accumulation_hooks, each.parameters())):
                raise Refusal("a post-accumulate hook would see gradients before DDP averages them")

    def _replay(self, variant: Variant, call: Call) -> PassResult | None:
        """None, with everything as it was, if the guard wants to know more than a replay tells."""
        guard, graph = self._guard, variant.graph
        assert graph is not None
        history = guard.history
        batch = Replayed(history, self._parallel, graph, call, variant.loss)
        backoffs = {name: copy.copy(each) for name, each in history.backoffs.items()}
        try:
            result = guard.settle(batch)
        except AnotherPass:
            history.backoffs = backoffs
            if batch.was_finite:  # A fault is soon repaired. A flag may stay for ever.
                self._owe(2, call, "the guard has to look into most of its batches")
            return None
        variant.unchecked, self._debt = variant.unchecked + 1, max(0, self._debt - 1)
        return result

    def _owe(self, batches: int, call: Call, reason: str) -> None:
        self._debt += batches
        if self._debt > _VARIANTS * _COST:
            self._refuse(Refusal(reason), call, self._next_rest)  # As for a warm-up, it may pass.
            self._next_rest *= 2

    def _refuse(self, refusal: Refusal, call: Call, batches: int = sys.maxsize) -> None:
        if not self._has_refused or batches == sys.maxsize:
            line = refusal.line or sources.line_of(call.function)
            level = logging.INFO if refusal.is_routine else logging.WARNING
            logger.log(level, f"{line}: the step runs without a CUDA graph: {refusal.reason}")
        self._has_refused, self._asked = True, max(self._asked, batches)
        self.release()


def _bytes_needed(device: torch.device) -> int:
    """A graph keeps at most what the passes so far have needed, and an audit needs that again."""
    try:
        return 2 * cuda.max_memory_allocated(device) - cuda.memory_allocated(device)
    except (AttributeError, RuntimeError):  # A plugged-in allocator keeps no statistics.
        return 0


def _too_large() -> Refusal:
    return Refusal("its graph would not fit in the device's memory", is_routine=True)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        return _too_large()
    line = sources.line_in(traceback.extract_tb(error.__traceback__))
    return Refusal(f"capturing it raised {quoted(error)}", line)
