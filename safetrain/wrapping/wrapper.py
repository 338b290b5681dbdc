"""What happens to an outermost call of a wrapped model, or of a part of it."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import autograd, compiler, dispatch, modes
from safetrain.errors import SafetrainError
from safetrain.guard import messages
from safetrain.guard.controls import Controls
from safetrain.guard.evaluation import Evaluation
from safetrain.guard.guard import Guard
from safetrain.guard.state.buffers import Buffers
from safetrain.guard.state.walks import ModelState, refresh
from safetrain.guard.symptoms import is_alive
from safetrain.guard.tally import Tally
from safetrain.precision.engine import Engine
from safetrain.precision.mode import Observer, PrecisionMode, active_mode
from safetrain.precision.plan import LOSS, ROOT, Plan
from safetrain.precision.policy import DTYPES, Policy
from safetrain.precision.recovery import Recovery
from safetrain.runtime.tensors import Args, Function, Kwargs, map_call, widen
from safetrain.runtime.wording import Wording
from safetrain.wrapping import autocasts, outside, reducer, trainers
from safetrain.wrapping.boundary import Masks, Outputs
from safetrain.wrapping.call import Call
from safetrain.wrapping.forward import Overlap
from safetrain.wrapping.gate import guarded_call
from safetrain.wrapping.steps import Steps
from safetrain.wrapping.units import Collectives, HasNoCuts, MetCollective, Units, WideWeights

_SPLIT = Plan(frozenset({LOSS}), frozenset(), frozenset())  # In fp32, with no place of its own.
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Wrapper:
    """``follows_autocast`` says that no dtype was asked for, so a block around a call may choose.

    ``cover`` is called to put stand-ins on the modules, whenever they have changed.
    """

    def __init__(
        self,
        root: nn.Module,
        policy: Policy,
        cover: Callable[[Wrapper], None],
        wording: Wording,
        *,
        follows_autocast: bool,
    ) -> None:
        self.follows_autocast, self._cover = follows_autocast, cover
        # Its weights may yet be frozen.
        self.engine = Engine(
            root, policy, trains=False, has_dtype=not follows_autocast, wording=wording
        )
        if not isinstance(root, DistributedDataParallel):  # That has no stand-in to own this.
            self.engine.tree.hold_roots_weakly()
        self.engine.scopes.are_routed = True
        self._trained_in: str | None = None  # As an autocast block has chosen.
        self.is_plain = False  # Whether the model has been left to plain PyTorch, in fp32.
        self.guard = Guard(self.engine, optimizers=1)
        self.controls, self._steps = Controls(self.guard), Steps(self.guard)
        self._met_collectives: set[int] = set()
        self._without_cuts: set[int] = set()
        self._survey()
        outside.watch_for(self.guard)

    @property
    def root(self) -> Any:
        return self.engine.tree.roots.get(ROOT)

    def leave_the_model(self) -> None:
        self._steps.remove_hooks()
        self.engine.tree.narrow_buffers()

    def close(self) -> None:
        """The root is gone. A graph that is left on a part of it may still lead here."""
        self._steps.remove_hooks()
        self.engine.tree.clear()
        self.engine.scopes.clear()

    def call(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """From code that is in no pass."""
        return compiler.outside_compiler(self._outermost, module, forward, args, kwargs)

    def _outermost(
        self, resume: Function, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        engine, state = self.engine, None
        with Recovery(engine):
            if (optimizer := outside.stepping()) is not None:  # This call is inside its closure.
                self.guard.review_optimizer(optimizer)
            self.is_plain |= engine.dtype == "fp32" != engine.policy.dtype
            if not self.is_plain:
                if not self._units.has_weights(module) and module is not self.root:
                    return resume(forward)(*args, **kwargs)
                state = self._prepare(module, forward)
            if self.is_plain or engine.device.type == "meta":  # That has no numbers to check.
                result = _plainly(resume(forward), args, kwargs)
            else:
                result = self._enter(resume, module, forward, args, kwargs, state)
        if torch.is_grad_enabled() and (running := reducer.running()) is not None:
            running.note_call(module)
        return result

    def _prepare(self, module: nn.Module, forward: Function) -> ModelState | None:
        """See what has changed since the last call."""
        engine = self.engine
        setup, trains = engine.setup, torch.is_grad_enabled()
        try:
            # First, as the device says which autocast block counts.
            state = refresh(engine, module, trains=trains)
            if self.follows_autocast:
                self._choose_dtype(module, forward)
            if engine.setup is not setup:
                engine.refresh(trains=trains, is_unchanged=True)
            if engine.tree.names is not self._names:
                self._survey()
            self._steps.note_call()
            trainers.join(self.controls)
        except SafetrainError:
            raise
        except Exception as error:
            self._leave_to_pytorch(messages.own_error(error))
            return None
        return state

    def _leave_to_pytorch(self, fault: str) -> None:
        self.is_plain = True
        self._steps.remove_hooks()
        with contextlib.suppress(Exception):  # It looks at the model again, after its one line.
            self.guard.use_fp32(fault)

    def _choose_dtype(self, module: nn.Module, forward: Function) -> None:
        """A call outside any block, as those of ``generate()`` often are, follows training."""
        forwards = [forward] if module is self.root else [forward, self.root.forward]
        if asked := autocasts.chosen_dtype(self.engine.setup.device, forwards):
            self.engine.use(_NAMES[asked])
            if torch.is_grad_enabled():
                self._trained_in = self.engine.dtype
        elif autograd.running_backward() is None:  # Else a checkpoint is recomputing.
            self.engine.use(self._trained_in or self.engine.storage.natural_dtype())

    def _enter(
        self,
        resume: Function,
        module: nn.Module,
        forward: Function,
        args: Args,
        kwargs: Kwargs,
        state: ModelState | None = None,
    ) -> Any:
        while not self._units.is_split(module):
            with self.engine.suspended():
                if self.is_plain:
                    return _plainly(resume(forward), args, kwargs)
                try:
                    return self._guarded(module, resume(forward), args, kwargs, state)
                except MetCollective as met:
                    place = self.engine.tree.modules.get(met.place)
                    self._met_collectives |= {id(module), id(place)}
                    self._survey()
                    continue
                except HasNoCuts:
                    self._without_cuts.add(id(module))
                    continue
                except Exception as error:
                    if not self._may_be_ours(error):
                        raise
                    fault = messages.own_error(error)
                    traceback.clear_frames(error.__traceback__)  # They hold the pass's graph.
                return self._plainly_after(fault, resume(forward), args, kwargs)
        return self._split(resume, forward, args, kwargs)

    def _may_be_ours(self, error: Exception) -> bool:
        is_final = isinstance(error, SafetrainError | torch.OutOfMemoryError)
        return not (is_final or dispatch.ends_a_recomputation(error)) and is_alive(
            self.engine.device
        )

    def _plainly_after(self, fault: str, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """After an error, plain PyTorch has the last word. If that runs, the error was ours."""
        buffers, self.is_plain = Buffers(self.engine.tree.buffer_slots), True
        try:
            result = _plainly(forward, args, kwargs)
        except BaseException:
            buffers.restore()
            self.is_plain = False
            raise
        self._leave_to_pytorch(fault)
        return result

    def _guarded(
        self,
        module: nn.Module,
        forward: Function,
        args: Args,
        kwargs: Kwargs,
        state: ModelState | None,
    ) -> Any:
        if torch.is_grad_enabled():
            call = Call(self.engine, module, forward, args, kwargs, state=state)
            if autograd.running_backward() is None:
                self._steps.expire(call.place)
            overlap = None
            if (running := reducer.running()) is not None and running.is_syncing:
                overlap = Overlap(running, can_split=self._units.is_large_stack(module))
            return guarded_call(self._steps, call, call.place, call.can_be_audited, overlap=overlap)
        masks = Masks()
        observers = [Collectives(self.engine.tree), masks]
        batch = Evaluation(self.engine, module, (forward, args, kwargs), observers, state)
        value = self.guard.settle(batch).output
        try:
            outputs = Outputs(value, batch.snapshot)
            # A 16-bit model's cache of keys and values stays as the model has made it.
            kept = outputs.stored() if self.engine.storage.has_half else {}
            return outputs.hand_over(kept, masks.value)
        except Exception:
            batch.snapshot.restore()
            raise

    def _split(self, resume: Function, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """The module's own code runs once and in fp32. Each child's call is guarded by itself."""
        if active_mode() is not None:
            return forward(*args, **kwargs)
        tally, handler = Tally(), functools.partial(self._call_child, resume)
        observers: list[Observer] = [tally] if self._steps.counts and self.engine.mixed else []
        observers += [WideWeights()] if torch.float16 in self.engine.storage.gathered else []
        with self.engine.forward(
            PrecisionMode(self.engine.setup, _SPLIT, observers, module_handler=handler)
        ):
            result = forward(*args, **kwargs)
        self.guard.count(tally)
        self._steps.watch(result)
        return result

    def _call_child(
        self, resume: Function, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if not self._units.has_weights(module):
            return forward(*args, **kwargs)

        def enter(own: Function) -> Any:  # The child may be compiled by itself.
            return self._enter(lambda f: own(resume(f)), module, forward, args, kwargs)

        return compiler.outside_compiler(enter)

    def _survey(self) -> None:
        tree = self.engine.tree
        self._names = tree.names
        self._units = Units(tree, self._met_collectives, self._without_cuts)
        self._cover(self)


def _plainly(forward: Function, args: Args, kwargs: Kwargs) -> Any:
    with modes.without_autocast():
        args, kwargs = map_call(widen, args, kwargs)
        return forward(*args, **kwargs)


for _each in (Wrapper.call, Wrapper._call_child):
    compiler.never_compile_alone(_each, callees=False)
