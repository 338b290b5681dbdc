"""Guards ``with precision.autocast():`` blocks, whose code cannot be run again.

Under ``no_grad`` a module's call still can, and is an evaluation. Any other operator is checked
and, if it overflows, redone in fp32 on the spot. With gradients on, that would cost a host read per
operator, so it is done only for a while after a batch has been lost.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compat import compiler
from safetrain.guard import gradients, verdict
from safetrain.guard.backward_code import custom_nodes, has_untested
from safetrain.guard.evaluation import Evaluation
from safetrain.guard.guard import Guard
from safetrain.guard.losses import LossBatch
from safetrain.guard.parallel import Parallel
from safetrain.guard.passes import Objective, PassResult, PassSpec, Tally
from safetrain.guard.plain_backward import PlainBackward
from safetrain.guard.repair.locate import Checker, Site
from safetrain.guard.state.buffers import BufferCheck, Buffers
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.snapshot import Snapshot
from safetrain.precision.mode import Observer, PrecisionMode, Proceed, Signals
from safetrain.precision.recovery import Recovery
from safetrain.precision.scope import call_place, table
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    map_tuples,
    tensors_in,
    to_host,
    widen,
    widen_call,
)

_FIRST_WATCH, _LONGEST_WATCH = 8, 512  # In batches.
_CAREFUL = 256  # Batches for which the graph is kept after one has needed another scale.
_REMEMBERED_BLOCKS = 4


class Autocast(contextlib.ContextDecorator):
    """What ``precision.autocast()`` returns. One object may be entered again, also while open."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._open = threading.local()

    def __enter__(self) -> None:
        engine = self._blocks.engine
        with (recovery := Recovery(engine)):
            if (mode := engine.active_mode()) is None:
                context: contextlib.AbstractContextManager[None] = self._blocks.block()
            else:
                mode.setup.weights.invalidate()
                context = table(mode, on=engine.mixed)
            context.__enter__()
            vars(self._open).setdefault("contexts", []).append((recovery, context))

    def __exit__(self, *exception: Any) -> None:
        with self._open.contexts[-1][0] as recovery:
            self._open.contexts.pop()[1].__exit__(*exception)
        recovery.__exit__(*exception)


class _Block(Observer):
    """Watches one outermost block."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._engine = blocks, blocks.engine
        self._matmuls = 0
        self._reported: set[str] = set()
        self.tally = Tally()
        self._counting = [self.tally] if blocks.guard.history.tallies else []

    def new_mode(self) -> PrecisionMode:
        checks = _Checks(Checker(self._engine.tree, self._repairs), self._blocks)
        signals = Signals(awaited=torch.is_grad_enabled)
        observers = [self, *self._counting, checks]
        mode = PrecisionMode(
            self._engine.setup, self._engine.plan, observers, signals=signals, door=self._door
        )
        self._mode = weakref.proxy(mode)  # It holds this.
        return mode

    def on_result(self, result: Tensor) -> None:
        # A hook on the 1st, 2nd, 4th, ... result is cheap, and some lie on the way to any loss.
        if result.requires_grad and self._blocks.guard.history.scales:
            self._matmuls += 1
            if self._matmuls.bit_count() == 1:
                result.register_hook(self._blocks.plain_backward.notice)

    def before_write(self, target: Tensor) -> None:
        for buffers, _ in self._blocks.recent:
            buffers.before_write(target)

    def on_pointer(self, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            self.before_write(tensor)

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        with contextlib.nullcontext() if accumulates else self._blocks.plain_backward.excused():
            return run()

    def _door(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        engine, mode = self._engine, self._engine.active_mode()
        assert mode is not None
        # A replay on one rank alone would not meet the others in a collective.
        alone = not (self._blocks.parallel.many or self._blocks.parallel.sharded)
        if torch.is_grad_enabled() or not (alone and torch.is_autocast_enabled(mode.device)):
            return call_place(mode, engine.tree.names.get(id(module), ""), forward, args, kwargs)
        with engine.suspended():
            result = compiler.outside_compiler(
                lambda resume: self._evaluate(module, resume(forward), args, kwargs)
            )
        self._mode.plan = engine.plan
        return map_tuples(widen, result) if mode.fp32 else result

    def _evaluate(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        guard = self._blocks.guard
        try:
            batch = Evaluation(self._engine, module, (forward, args, kwargs))
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            guard.step_aside(error)
        if self._engine.mixed:
            return guard.settle(batch).output
        args, kwargs = widen_call(args, kwargs)
        return forward(*args, **kwargs)

    def _repairs(self, site: Site) -> bool:
        if site.place in self._engine.plan.places:  # It was already running when it was promoted.
            return True
        if site.place in self._reported:
            return False
        self._reported.add(site.place)
        promoted = self._blocks.guard.promote([site])
        self._blocks.promoted_alone |= promoted
        self._mode.plan = self._engine.plan
        return promoted


class _Checks(Observer):
    """A ``Checker`` that rests while there are gradients and no batch has been lost."""

    def __init__(self, checker: Checker, blocks: Blocks) -> None:
        self._checker, self._blocks = checker, blocks

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if torch.is_grad_enabled() and not self._blocks.watch_left:
            return proceed(func, args, kwargs)
        return self._checker.call(mode, proceed, func, args, kwargs)


class _Differentiation(LossBatch):
    """A loss that a block has computed. Only its backward pass can be repeated."""

    replays = learns = False
    why_no_replay = (
        "backward(loss) cannot replay it, so the next batches are checked for an overflow; "
        "backward(lambda: ...) finds the cause and loses no batch"
    )

    def __init__(self, blocks: Blocks, loss: Any, *, retain_graph: bool, inputs: Any) -> None:
        engine, parallel = blocks.engine, blocks.parallel
        snapshot = Snapshot(Reach(()), engine.device)
        snapshot.buffers, self._alarms = blocks.recent[-1] if blocks.recent else (Buffers(()), [])
        history = blocks.guard.history
        doubts = history.scales and (
            blocks.careful_left or blocks.proven != history.latest_scale.value
        )
        custom = custom_nodes(gradients.survey(tensors_in(loss)).nodes)
        is_alone = not (parallel.replicated or parallel.sharded)
        # A custom function may use up what it has saved, so it is run again only to be tested.
        self.retries = bool(doubts) and is_alone and not custom
        self._tests = is_alone and has_untested(engine, custom)
        self._frees = (self.retries or self._tests) and not retain_graph
        options = {"retain_graph": retain_graph or self._frees, "inputs": inputs}
        super().__init__(history, parallel, snapshot, lambda: loss, **options)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        objective = super().objective(computed, spec)
        return objective._replace(checks=[*objective.checks, *self._alarms])

    def rewind(self) -> None:
        """What the block did must stay."""
        if self._dirty:
            self.backward_code.undo()

    def can_test_functions(self) -> bool:
        return self._tests

    def discard(self) -> bool:
        self.parallel.reset()
        self.snapshot.buffers.restore()
        return True

    def accept(self, result: PassResult) -> None:
        super().accept(result)
        if self._frees:  # Only a backward pass frees what the graph has saved.
            self.retain_graph = False
            self.trial(self.engine.plan, scale=result.scale)


class Blocks:
    """Runs ``autocast()`` blocks, and the ``backward(loss)`` calls that follow them."""

    def __init__(self, guard: Guard, parallel: Parallel) -> None:
        self.guard, self.engine, self.parallel = guard, guard.engine, parallel
        self.watch_left, self._watch_length = 0, _FIRST_WATCH
        self.proven, self.careful_left = 0.0, 0  # The latest scale that has worked.
        self.promoted_alone = False  # Without the other ranks, which may not be in a block.
        # For each recent block with gradients: the buffers before it, and its alarms.
        self.recent: deque[tuple[Buffers, list[Tensor]]] = deque(maxlen=_REMEMBERED_BLOCKS)
        self.plain_backward = PlainBackward(self.engine.tree)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        engine = self.engine
        engine.refresh()
        if not engine.mixed:
            self._remember([])
            yield
            return
        block = _Block(self)
        mode = block.new_mode()
        self._remember(mode.signals.alarms)
        checked = self.watch_left or not torch.is_grad_enabled()
        eagerly = compiler.eagerly() if checked else contextlib.nullcontext()
        try:
            with eagerly, engine.passing(mode), engine.forward(mode):
                yield
        except (RuntimeError, ValueError):  # Perhaps a check that an overflow has tripped.
            self._watch()
            raise
        engine.tree.widen_buffers()
        self.guard.count(block.tally)
        self.guard.review_share()

    def backward(self, loss: Any, *, retain_graph: bool, inputs: Any) -> PassResult:
        """Differentiate a loss that cannot be computed again."""
        history = self.guard.history
        batch = _Differentiation(self, loss, retain_graph=retain_graph, inputs=inputs)
        result = self.guard.settle(batch)
        unfit = result.failure is not None and result.forward_ok and history.scales
        if unfit and not batch.retries:
            history.latest_scale.overflowed()
        retried = batch.passes > 2 and history.batches > 1
        if unfit or retried or (result.ok and verdict.is_faint(history, result)):
            self.careful_left = _CAREFUL
        self.careful_left = max(0, self.careful_left - 1)
        self.proven = result.scale if result.ok else math.nan
        return result

    def share_promotions(self) -> None:
        """Give every rank the promotions that any has made in a block."""
        ranks = self.parallel.ranks
        if self.parallel.many and ranks.any(self.promoted_alone):
            self.engine.promote(p for each in ranks.all_gather(self.engine.promoted) for p in each)
            for pattern in self.engine.promoted:
                self.guard.history.probation(pattern).since = self.guard.history.step
        self.promoted_alone = False

    def after_batch(self, within: PrecisionMode | None, *, dropped: bool) -> None:
        """A dropped batch may have been spoilt by a graph from a block, buffers and all."""
        if dropped and self.recent:
            self._watch()
            for buffers, _ in reversed(self.recent):
                check = BufferCheck(buffers)
                if not check.passes(to_host(check.norms)):
                    buffers.restore()
        elif self.watch_left:
            self.watch_left -= 1
        self.recent.clear()
        if within is not None:  # The block goes on, into the next batch.
            within.signals.alarms.clear()
            within.signals.doubts.clear()
            within.plan = self.engine.plan
            self._remember(within.signals.alarms)

    def _remember(self, alarms: list[Tensor]) -> None:
        if torch.is_grad_enabled():
            buffers = Buffers(self.engine.tree.buffer_slots)
            self.recent.append((buffers, alarms))

    def _watch(self) -> None:
        if self.engine.mixed and not self.watch_left:
            self.watch_left = self._watch_length
            self._watch_length = min(_LONGEST_WATCH, 2 * self._watch_length)
