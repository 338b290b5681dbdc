"""Guards ``with precision.autocast():`` blocks, whose code cannot be run again.

Under ``no_grad`` a module's call still can, and is an evaluation. Any other operator is checked
and, if it overflows, redone in fp32 on the spot. With gradients on, that would cost a host read per
operator, so it is done only for a while after a batch has been lost.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compat import compiler
from safetrain.guard.backoff import Backoff
from safetrain.guard.computed_loss import ComputedLoss
from safetrain.guard.evaluation import Evaluation
from safetrain.guard.guard import Guard
from safetrain.guard.history import PROBATION
from safetrain.guard.parallel import Parallel
from safetrain.guard.plain_backward import PlainBackward
from safetrain.guard.repair.locate import Checker, Site
from safetrain.guard.results import PassResult
from safetrain.guard.state.buffers import BufferCheck, Buffers
from safetrain.guard.tally import Tally
from safetrain.guard.verdict import is_faint
from safetrain.precision.mode import PrecisionMode, Proceed, Signals
from safetrain.precision.recovery import Recovery
from safetrain.precision.scope import call_place, table
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    map_tuples,
    to_host,
    widen,
    widen_call,
)

# A block may never get its backward(), so the copies of buffers are bounded. A GAN's step has two.
_REMEMBERED_BLOCKS = 4


class Autocast(contextlib.ContextDecorator):
    """What ``precision.autocast()`` returns. One object may be entered again, also while open."""

    def __init__(self, owner: AutocastGuard) -> None:
        self._owner, self._open = owner, threading.local()

    def __enter__(self) -> None:
        engine = self._owner.engine
        with (recovery := Recovery(engine)):
            if (mode := engine.active_mode()) is None:
                context: contextlib.AbstractContextManager[None] = self._owner.block()
            else:
                mode.setup.weights.invalidate()
                context = table(mode, on=engine.mixed)
            context.__enter__()
            vars(self._open).setdefault("contexts", []).append((recovery, context))

    def __exit__(self, *exception: Any) -> None:
        with self._open.contexts[-1][0] as recovery:
            self._open.contexts.pop()[1].__exit__(*exception)
        recovery.__exit__(*exception)


class _Block(Checker):
    """Observes one outermost block."""

    def __init__(self, owner: AutocastGuard) -> None:
        super().__init__(owner.engine.tree, functools.partial(owner.promote, set()))
        self._owner, self._engine, self._results = owner, owner.engine, 0

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if torch.is_grad_enabled() and not self._owner.checking.pause:
            return proceed(func, args, kwargs)
        plan = self._engine.plan
        result = super().call(mode, proceed, func, args, kwargs)
        if self._engine.plan is not plan:
            mode.plan = self._engine.plan
        return result

    def on_result(self, result: Tensor) -> None:
        # A hook on the 1st, 2nd, 4th, ... result is cheap, and some lie on the way to any loss.
        if result.requires_grad and self._engine.dtype == "fp16":
            self._results += 1
            if self._results.bit_count() == 1:
                result.register_hook(self._owner.plain_backward.notice)

    def before_write(self, target: Tensor) -> None:
        for buffers, _ in self._owner.recent:
            buffers.before_write(target)

    def on_pointer(self, tensor: Tensor) -> None:
        if tensor.is_floating_point():
            self.before_write(tensor)

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        self._owner.plain_backward.allowed += not accumulates
        try:
            return run()
        finally:
            self._owner.plain_backward.allowed -= not accumulates


class AutocastGuard:
    """Runs ``autocast()`` blocks, and keeps what the ``backward`` that follows needs of them."""

    def __init__(self, guard: Guard, parallel: Parallel) -> None:
        self.guard, self.engine, self._parallel = guard, guard.engine, parallel
        # Its pause is the number of batches in which each operator is still to be checked.
        self.checking = Backoff(period=8)
        self._has_unshared_promotions = False  # The other ranks may not have been in a block.
        # For each recent block with gradients: the buffers before it, and its alarms.
        self.recent: deque[tuple[Buffers, list[Tensor]]] = deque(maxlen=_REMEMBERED_BLOCKS)
        self.plain_backward = PlainBackward(self.engine.tree)
        # The graph is retained while the scale is new, and for a while after it has been wrong.
        self._proven_scale: float | None = None
        self._retain_until = 0  # In batches.

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        engine, tally, signals = self.engine, Tally(), Signals(awaited=torch.is_grad_enabled)
        engine.refresh()
        self._remember(signals.alarms)
        if not engine.mixed:
            yield
            return
        observers = [_Block(self), *([tally] if self.guard.history.tallies else ())]
        mode = PrecisionMode(
            engine.setup, engine.plan, observers, signals=signals, module_handler=self._call
        )
        is_checked = self.checking.pause or not torch.is_grad_enabled()
        eagerly = compiler.eagerly() if is_checked else contextlib.nullcontext()
        try:
            with eagerly, engine.passing(mode), engine.forward(mode):
                yield
        except (RuntimeError, ValueError):  # Perhaps a check that an overflow has tripped.
            self._check_next_batches()
            raise
        engine.tree.widen_buffers()
        self.guard.count(tally)
        self.guard.review_share()

    def _call(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """A module's call within a block."""
        engine, mode = self.engine, self.engine.active_mode()
        assert mode is not None
        # A replay on one rank alone would not meet the others in a collective.
        alone = not (self._parallel.many or self._parallel.sharded)
        if torch.is_grad_enabled() or not (alone and torch.is_autocast_enabled(mode.device)):
            return call_place(mode, engine.tree.names.get(id(module), ""), forward, args, kwargs)
        with engine.suspended():
            result = compiler.outside_compiler(
                lambda resume: self._evaluate(module, resume(forward), args, kwargs)
            )
        mode.plan = engine.plan
        return map_tuples(widen, result) if mode.fp32 else result

    def _evaluate(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        try:
            batch = Evaluation(self.engine, module, (forward, args, kwargs))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.guard.use_fp32_after(error)
        if self.engine.mixed:
            return self.guard.settle(batch).output
        args, kwargs = widen_call(args, kwargs)
        return forward(*args, **kwargs)

    def promote(self, reported: set[str], site: Site) -> bool:
        """Whether to redo an operator in fp32. Its module may have been promoted as it ran."""
        if site.place not in reported and site.place not in self.engine.plan.places:
            reported.add(site.place)
            self._has_unshared_promotions |= self.guard.promote([site])
        return site.place in self.engine.plan.places

    def backward(self, loss: Any, **options: Any) -> PassResult:
        """Differentiate a loss that a block has computed."""
        history, block = self.guard.history, self.recent[-1] if self.recent else (Buffers(()), [])
        is_new = self._proven_scale != history.latest_scale.value
        retries = history.scales and (is_new or history.batches < self._retain_until)
        batch = ComputedLoss(history, self._parallel, loss, block, retries=retries, **options)
        result = self.guard.settle(batch)
        has_overflowed = not result.ok and result.forward_ok and history.scales
        if has_overflowed and not batch.retries:
            history.latest_scale.overflowed()
        was_retried = batch.passes > 2 and history.batches > 1  # The first scale is only a guess.
        if has_overflowed or was_retried or (result.ok and is_faint(history, result)):
            self._retain_until = history.batches + PROBATION
        self._proven_scale = result.scale if result.ok else None
        return result

    def before_backward(self) -> None:
        if self.plain_backward.lift_ban is not None:
            self.plain_backward.forget_if_cleared()
        if self._parallel.many:
            self.share_promotions()
        self.plain_backward.allowed += 1

    def after_backward(self, within: PrecisionMode | None, *, dropped: bool) -> None:
        """A dropped batch may have been spoilt by a graph from a block, buffers and all."""
        self.plain_backward.allowed -= 1
        if dropped and self.recent:
            self._check_next_batches()
            for buffers, _ in reversed(self.recent):
                check = BufferCheck(buffers)
                if not check.passes(to_host(check.norms)):
                    buffers.restore()
        elif self.checking.pause:
            self.checking.pause -= 1
        self.recent.clear()
        if within is not None:  # The block goes on, into the next batch.
            within.signals.alarms.clear()
            within.signals.overflow_flags.clear()
            within.plan = self.engine.plan
            self._remember(within.signals.alarms)

    def share_promotions(self) -> None:
        """Give every rank the promotions that any has made in a block."""
        ranks, engine, history = self._parallel.ranks, self.engine, self.guard.history
        if self._parallel.many and ranks.any(self._has_unshared_promotions):
            engine.promote(p for each in ranks.all_gather(engine.promoted) for p in each)
            for pattern in engine.promoted:
                history.probation(pattern).since = history.step
        self._has_unshared_promotions = False

    def _remember(self, alarms: list[Tensor]) -> None:
        if torch.is_grad_enabled():
            self.recent.append((Buffers(self.engine.tree.buffer_slots), alarms))

    def _check_next_batches(self) -> None:
        if self.engine.mixed and not self.checking.pause:
            self.checking.searched(found=False)
