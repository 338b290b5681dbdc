"""One model of a script: whether each of its calls is worth 16 bits, and what has come of it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safetrain.compact.copies import was_widened
from safetrain.compact.exporting import has_masters, widened
from safetrain.compat import autograd, compiler, modes
from safetrain.guard.events import EventLog
from safetrain.guard.history import Audit, Counters, History
from safetrain.run import autocast_blocks
from safetrain.run.module_calls import Runner, call_by
from safetrain.run.multiply_adds import MultiplyAdds
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, map_call, tensors_in, widen
from safetrain.runtime.wording import Wording
from safetrain.wrapping import autocasts
from safetrain.wrapping.wrapper import Wrapper

# Multiply-adds in a call. A GPU does this many in some microseconds in any dtype, which is less
# than the casts take to launch.
WORTH_16_BITS = 10**8

OUTSIDE_BLOCKS = "outside the script's autocast blocks"
SWITCHED_OFF = "under autocast(enabled=False)"
EVALUATED = "in eval mode"
EXPORTED = "after it was traced, scripted or exported"
SMALL = "with too little arithmetic to gain from 16 bits"
PROBED = "on uninitialised memory"
MEASURED = "while its size was measured"

# The modules that a tracer, an exporter or TorchScript has read.
exported: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Choice(NamedTuple):
    """Why a call runs as plain PyTorch, and whether its arithmetic is counted."""

    reason: str
    measures: bool = False


class Findings(NamedTuple):
    """What is kept of a guard, which does not keep its model alive."""

    dtype: str
    share: float | None  # Of the guarded calls' multiply-adds, in 16 bits.
    promoted: list[str]
    counters: Counters
    log: EventLog
    audit: Audit | None


class ScriptModel:
    """A model's ``Chooser``. It outlives the model, for the closing lines.

    ``is_forced`` says that the options have chosen 16 bits.
    """

    def __init__(
        self,
        root: nn.Module,
        name: str,
        model_of: Callable[[nn.Module], ScriptModel],
        *,
        is_forced: bool,
    ) -> None:
        self.name, self._root, self._model_of = name, weakref.ref(root), model_of
        self.wording = Wording(name, "option")
        self.is_superseded = False  # Whether another model has spoken for its weights since.
        # Whoever has cast a model to 16 bits has chosen too.
        self._is_forced = is_forced or any(
            x.dtype in HALF or was_widened(x) for x in root.parameters()
        )
        self.findings: Findings | None = None  # Once it is wrapped.
        self._history: Callable[[], History | None] = lambda: None
        self.has_own_blocks = False  # Whether its `forward` opens a 16-bit autocast block.
        self.guarded_calls = self.calls_with_gradients = self.guarded_calls_with_gradients = 0
        self.plain_calls: Counter[str] = Counter()  # By reason.
        self.size = 0  # The most multiply-adds that a call is known to have taken.
        self._trained_sizes: dict[bool, int] = {}  # Of differentiated calls, by `training`.
        self._other_size = 0
        self._unproven: Counter[Any] = Counter()  # Calls that were taken to be small, by kind.
        self._largest_input: Counter[Any] = Counter()
        self._plain_steps, self._has_stepped = 0, False  # Those before it was found to be large.
        self._latest: Choice | None = None

    def for_part(self, module: nn.Module) -> ScriptModel:
        return self._model_of(module)

    def is_paused(self) -> bool:
        return autocast_blocks.thread.is_plain

    def caller(self, wrapper: Wrapper, module: nn.Module, args: Args, kwargs: Kwargs) -> Function:
        if choice := self.choose(module, args, kwargs):
            return functools.partial(_call_by, functools.partial(self.run_plainly, choice))
        return functools.partial(self._call_guarded, wrapper)

    @functools.partial(compiler.never_compile_alone, callees=False)
    def _call_guarded(self, wrapper: Wrapper, *call: Any) -> Any:
        try:
            return wrapper.call(*call)
        finally:
            self._note_guarded_call()

    def choose(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Choice | None:
        """For a call of the model or of a part of it. None means 16 bits."""
        if autograd.running_backward() is not None and (self.guarded_calls or self.plain_calls):
            return self._latest  # A checkpoint's second run must be like its first.
        self.is_superseded = False
        self._plain_steps, self._has_stepped = self._plain_steps + self._has_stepped, False
        choice = self._choose(self._root() or module, module, (args, kwargs))
        if torch.is_grad_enabled() or not self.calls_with_gradients:
            self._latest = choice
        if choice is not None:
            self.plain_calls[choice.reason] += 1
            self.calls_with_gradients += torch.is_grad_enabled()
        return choice

    @compiler.never_compile_alone
    def _note_guarded_call(self) -> None:
        if autograd.running_backward() is None:
            self.guarded_calls += 1
            self.calls_with_gradients += torch.is_grad_enabled()
            self.guarded_calls_with_gradients += torch.is_grad_enabled()
        self.follow_guard()

    def _choose(self, root: nn.Module, module: nn.Module, inputs: Any) -> Choice | None:
        has_gradients = torch.is_grad_enabled()
        may_train = has_gradients and any(each.requires_grad for each in root.parameters())
        if autocasts.is_kept_in_fp32():
            return Choice(SWITCHED_OFF, measures=not self.size and not self.plain_calls)
        is_training = may_train and (root.training or False in self._trained_sizes)
        if exported and not is_training and any(each in exported for each in root.modules()):
            return Choice(EXPORTED, measures=may_train and not self.plain_calls[EXPORTED])
        if self._is_forced or autocast_blocks.in_16_bit_block():
            is_probe = not self.guarded_calls and any(map(_is_uninitialised, tensors_in(inputs)))
            return Choice(PROBED) if is_probe and not is_training else None
        if (dtype := modes.decorating_autocast(module.forward)) in HALF:  # As accelerate's is.
            autocast_blocks.script.dtype = dtype
            return None
        if autocast_blocks.script.dtype is not None:
            return Choice(OUTSIDE_BLOCKS, measures=not self.size and not self.plain_calls)
        # Only a call that is differentiated speaks for training, so a probe decides nothing.
        sizes, kind = self._trained_sizes, (root.training, may_train)
        size = sizes.get(root.training, 0) if may_train or sizes else self._other_size
        if size >= WORTH_16_BITS:
            return None
        measures = (has_gradients or not sizes) and self._may_have_grown(kind, inputs)
        if autograd.is_checkpointing():  # Its calls in one step are all recomputed alike.
            measures = root.training not in sizes
        if sizes and root.training not in sizes and max(sizes.values()) >= WORTH_16_BITS:
            return Choice(MEASURED if root.training else EVALUATED, measures)
        if self.size < WORTH_16_BITS or root.training in sizes:
            return Choice(SMALL, measures)
        return Choice(MEASURED, measures)

    def _may_have_grown(self, kind: Any, inputs: Any) -> bool:
        """For larger inputs, and on calls 1, 2, 4, ..., since an object may hide its tensors."""
        self._unproven[kind] += 1
        elements = sum(each.numel() for each in tensors_in(inputs))
        is_larger = elements > self._largest_input[kind]
        self._largest_input[kind] = max(elements, self._largest_input[kind])
        return is_larger or self._unproven[kind].bit_count() == 1

    def run_plainly(self, choice: Choice, function: Function, args: Args, kwargs: Kwargs) -> Any:
        blocks, root = autocast_blocks.script.blocks, self._root()
        stack = contextlib.ExitStack()
        if self.guarded_calls and root is not None and has_masters(root):
            # Training has made a 16-bit model fp32, except for its frozen weights and its inputs.
            args, kwargs = map_call(widen, args, kwargs)
            stack.enter_context(widened(root, only_frozen=True))
        with stack, autocast_blocks.plainly():
            if not choice.measures or root is None:
                result = function(*args, **kwargs)
            else:
                arithmetic = MultiplyAdds(functools.partial(self._differentiated, root.training))
                result = arithmetic.run(function, args, kwargs)
                self._measured(choice, arithmetic.total)
        self.has_own_blocks |= autocast_blocks.script.blocks > blocks
        return result

    def _measured(self, choice: Choice, size: int) -> None:
        self.size, self._other_size = max(self.size, size), max(self._other_size, size)
        if size >= WORTH_16_BITS and choice.reason == SMALL and self.plain_calls[SMALL]:
            self.plain_calls += Counter({SMALL: -1, MEASURED: 1})

    @compiler.never_compile_alone
    def _differentiated(self, training: bool, size: int) -> None:
        self._has_stepped = True
        self._trained_sizes[training] = max(size, self._trained_sizes.get(training, 0))

    @property
    def has_trained(self) -> bool:
        history = self._history()
        return bool(self._trained_sizes or (history and history.batches))

    @property
    def has_trained_in_fp32_alone(self) -> bool:
        return bool(self._trained_sizes) and not self.guarded_calls_with_gradients

    @property
    def training_size(self) -> int:
        return max(self._trained_sizes.values(), default=self.size)

    def wrapped(self, wrapper: Wrapper) -> None:
        history = wrapper.guard.history
        self._history = weakref.ref(history)
        history.updates[0] += self._plain_steps
        self.follow_guard()

    def follow_guard(self) -> None:
        """Take note of what the guard has found in the calls so far."""
        if (history := self._history()) is None:
            return
        engine, tally = history.engine, history.tally
        self.size = self.size or tally.total
        share = tally.half_fraction if tally.total else self.findings and self.findings.share
        self.findings = Findings(
            engine.dtype,
            share,
            engine.promoted,
            history.counters,
            history.log,
            history.latest_audit,
        )
        if not history.batches:  # The call may have been a probe, so the next audit may undo this.
            for pattern in engine.promoted:
                history.probation(pattern).wait = 0


def _is_uninitialised(tensor: Tensor) -> bool:
    """As a FLOP counter's ``torch.empty`` is. Data has no subnormals beside values above fp16's."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not is_dense or tensor.is_meta or tensor.dtype is not torch.float32:
        return False
    sizes = tensor.detach().abs()
    is_subnormal = (sizes > 0) & (sizes < torch.finfo(torch.float32).tiny)
    return bool(is_subnormal.any() and (sizes > torch.finfo(torch.float16).max).any())


@functools.partial(compiler.never_compile_alone, callees=False)
def _call_by(runner: Runner, module: nn.Module, *call: Any) -> Any:
    return call_by(runner, *call)
