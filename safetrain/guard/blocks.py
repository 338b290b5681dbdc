"""Guards ``with precision.autocast():`` blocks, which cannot be replayed.

Under ``no_grad`` each operator is checked and, if it overflows, redone in fp32 on the spot: a
replay would write to a generation cache twice. With gradients on, that would cost a host read per
operator, so it is done only for a while after a batch has been lost.
"""

from __future__ import annotations

import contextlib
import json
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from safetrain.guard import finite_errors, locate, repair, transaction, verdict
from safetrain.guard.batch import Batch, Outcome, eagerly
from safetrain.guard.buffers import Buffers
from safetrain.guard.ledger import Ledger
from safetrain.guard.locate import Site
from safetrain.guard.ranks import Ranks
from safetrain.precision.casting import Args, Function, Kwargs
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.scope import in_fp32, scope

_FIRST_WATCH, _LONGEST_WATCH = 8, 512  # In batches.
_REMEMBERED_BLOCKS = 4
_PLAIN_BACKWARD = (
    "loss.backward() does not scale the loss, so small fp16 gradients are lost and an overflow is "
    "not caught; call precision.backward(loss), or better precision.backward(lambda: ...)"
)


class BlockMode(PrecisionMode):
    """The mode of one outermost ``autocast()`` block."""

    def __init__(self, blocks: Blocks, stack: contextlib.ExitStack) -> None:
        super().__init__(blocks.engine.setup)
        self.blocks, self.stack = blocks, stack
        self.tallies = blocks.ledger.tallies
        self._matmuls = 0
        self._reported: set[str] = set()

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling() or (torch.is_grad_enabled() and not self.blocks.watch_left):
            return super().__torch_function__(func, types, args, kwargs)
        return locate.checked_call(self, func, args, kwargs or {}, self._on_overflow)

    def _on_overflow(self, operator: str, magnitude: float) -> bool:
        engine, ledger = self.blocks.engine, self.blocks.ledger
        place = locate.current_place(engine.tree)
        if place in engine.placement.places:  # It was already running when it was promoted.
            return True
        if place in self._reported:
            return False
        self._reported.add(place)
        if not ledger.overflowed([Site(place, operator, magnitude)]):
            return False
        self.stack.enter_context(engine.placed(self, engine.placement))
        self.blocks.promoted_alone = True
        return True

    def may_skip_inner_calls(self) -> bool:
        return torch.is_grad_enabled() and not (self.tallies or self.blocks.watch_left)

    def reads_alarms(self) -> bool:
        return torch.is_grad_enabled()

    def on_matmul(self, result: Any) -> None:
        # A hook on the 1st, 2nd, 4th, ... result is cheap, and some lie on the way to any loss.
        tensor = result if isinstance(result, Tensor) else result[0]
        if tensor.requires_grad and self.blocks.ledger.scales:
            self._matmuls += 1
            if self._matmuls.bit_count() == 1:
                tensor.register_hook(self.blocks.warn_if_unscaled)

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        with contextlib.nullcontext() if accumulates else self.blocks.expecting_gradients():
            return run()


class Autocast(contextlib.ContextDecorator):
    """What ``precision.autocast()`` returns. One object may be entered again, also while open."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._open = threading.local()

    def __enter__(self) -> None:
        engine = self._blocks.engine
        if (mode := engine.active_mode()) is None:
            context: contextlib.AbstractContextManager[None] = self._blocks.block()
        else:
            engine.weights.invalidate()
            context = scope(mode.device, mode.dtype, enabled=engine.mixed, fp32=in_fp32())
        context.__enter__()
        vars(self._open).setdefault("contexts", []).append(context)

    def __exit__(self, *exception: Any) -> None:
        self._open.contexts.pop().__exit__(*exception)


class Blocks:
    """Runs ``autocast()`` blocks, and the ``backward(loss)`` calls that follow them."""

    def __init__(self, ledger: Ledger, ranks: Ranks) -> None:
        self.engine, self.ledger, self.ranks = ledger.engine, ledger, ranks
        self.watch_left, self._watch_length = 0, _FIRST_WATCH
        self.promoted_alone = False  # Without the other ranks, which may not be in a block.
        self._expecting = 0
        self._proven_scale = 0.0
        # For each recent block with gradients: the buffers before it, and its alarms.
        self._recent: deque[tuple[Buffers, list[Tensor]]] = deque(maxlen=_REMEMBERED_BLOCKS)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        engine = self.engine
        engine.refresh()
        with contextlib.ExitStack() as stack:
            mode = BlockMode(self, stack)
            if torch.is_grad_enabled():
                self._recent.append((Buffers(engine.tree), mode.alarms))
            if engine.mixed and (self.watch_left or not torch.is_grad_enabled()):
                stack.enter_context(eagerly())
            stack.enter_context(engine.placed(mode, engine.placement))
            try:
                with engine.forward(mode, engine.placement):
                    yield
            except (RuntimeError, ValueError):  # Perhaps a check that an overflow has tripped.
                self._watch()
                raise
        engine.tree.widen_buffers()
        self.ledger.count(mode.tally)

    def share_promotions(self) -> None:
        """Give every rank the promotions that any has made in a block."""
        if self.ranks.many and self.ranks.any(self.promoted_alone):
            lists = self.ranks.gather(json.dumps(self.engine.promoted))
            merged = (pattern for text in lists for pattern in json.loads(text))
            self.engine.promoted = list(dict.fromkeys(merged))
            self.engine.place()
        self.promoted_alone = False

    @contextlib.contextmanager
    def expecting_gradients(self) -> Iterator[None]:
        self._expecting += 1
        try:
            yield
        finally:
            self._expecting -= 1

    def warn_if_unscaled(self, gradient: Tensor) -> None:
        if not self._expecting:
            warnings.warn(_PLAIN_BACKWARD, stacklevel=1)

    def after_batch(self, within: PrecisionMode | None, *, dropped: bool) -> None:
        """A dropped batch may have been spoilt by a graph from a block, buffers and all."""
        if dropped and self._recent:
            self._watch()
            for buffers, _ in reversed(self._recent):
                if not verdict.read([], buffers, []).forward_finite:
                    buffers.restore()
        elif self.watch_left:
            self.watch_left -= 1
        self._recent.clear()
        if within is not None:  # The block goes on, into the next batch.
            within.alarms.clear()
            self._recent.append((Buffers(self.engine.tree), within.alarms))

    def backward(self, batch: Batch) -> Outcome:
        """Differentiate a loss that cannot be computed again."""
        ledger, ranks = self.ledger, self.ranks
        if self._recent:
            batch.snapshot.buffers, batch.alarms = self._recent[-1]
        tries = ledger.scales and ledger.scale > self._proven_scale
        tries = tries and not (ranks.replicated or ranks.sharded)
        batch.retain_graph, batch.keeps_state = bool(batch.retain_graph), True
        try:
            outcome = self._try_scales(batch) if tries else batch.run(ledger.scale)
            if outcome.ok:
                doubtful = outcome.scale > ledger.scale or finite_errors.is_faint(outcome, ledger)
                self._proven_scale = 0.0 if doubtful else outcome.scale
                transaction.accept(batch, ledger, outcome)
                return outcome
        finally:
            batch.keeps_state = False
            batch.undo()
        if outcome.error is not None and not (self.watch_left and not ledger.tally.total):
            raise outcome.error  # Unless a repair in mid-block has changed what is recomputed.
        self._drop(outcome, tried_lower_scales=tries)
        return outcome

    def _try_scales(self, batch: Batch) -> Outcome:
        """Backward alone can be repeated, so a scale in doubt is tried with the graph kept."""
        ledger = self.ledger
        retain, batch.retain_graph = batch.retain_graph, True
        outcome = batch.run(ledger.scale)
        if outcome.ok:
            scale = finite_errors.raise_faint_scale(batch, ledger, outcome).scale
        elif lower := repair.working_scale(batch, ledger, outcome):
            ledger.rescale(scale := lower, "gradients overflowed")
        else:
            return outcome
        batch.retain_graph = retain
        return batch.run(scale)

    def _drop(self, outcome: Outcome, *, tried_lower_scales: bool) -> None:
        ledger = self.ledger
        self._proven_scale = 0.0
        if outcome.forward_ok and ledger.scales and not tried_lower_scales:
            ledger.loss_scale.overflowed()
        what = "gradient" if outcome.forward_ok else "loss"
        ledger.drop(
            f"its {what} is not finite. backward(loss) cannot replay it, so the next batches are "
            "checked for an overflow; backward(lambda: ...) finds the cause and loses no batch"
        )

    def _watch(self) -> None:
        if self.engine.mixed and not self.watch_left:
            self.watch_left = self._watch_length
            self._watch_length = min(_LONGEST_WATCH, 2 * self._watch_length)
