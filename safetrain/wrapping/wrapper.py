"""The door of a wrapped model: what happens to an outermost call of it, or of a part of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from safetrain.compat import autograd, compiler
from safetrain.guard import evaluation
from safetrain.guard.controls import Controls
from safetrain.guard.guard import Guard
from safetrain.guard.passes import Tally
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, active_mode
from safetrain.precision.plan import LOSS, Plan
from safetrain.precision.policy import DTYPES, Policy
from safetrain.runtime.tensors import Args, Function, Kwargs
from safetrain.wrapping import autocasts, outside, trainers
from safetrain.wrapping.boundary import Outputs
from safetrain.wrapping.call import Call
from safetrain.wrapping.gate import guarded_call
from safetrain.wrapping.steps import Steps
from safetrain.wrapping.units import Collectives, MetCollective, Units

_SHELL = Plan(frozenset({LOSS}), frozenset(), ())  # In fp32, with no place of its own.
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
        *,
        follows_autocast: bool,
    ) -> None:
        self.root, self.follows_autocast, self._cover = root, follows_autocast, cover
        self.engine = Engine(root, policy, trains=False)  # Its weights may yet be frozen.
        self._trained_in = self.engine.dtype
        self.guard = Guard(self.engine, optimizers=1)
        self.controls, self._steps = Controls(self.guard), Steps(self.guard)
        self._met_collectives: set[nn.Module] = set()
        self._survey()
        outside.watch_for(self.guard)

    def call(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """From code that is in no pass."""
        return compiler.outside_compiler(self._outermost, module, forward, args, kwargs)

    def _outermost(
        self, resume: Function, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        engine = self.engine
        if module not in self._units.with_weights and module is not self.root:
            return resume(forward)(*args, **kwargs)
        if self.follows_autocast:
            self._choose_dtype(module, forward)
        engine.refresh(trains=torch.is_grad_enabled())
        modules = engine.tree.all_modules()
        if modules is not self._modules or list(map(type, modules)) != self._kinds:
            self._survey()
        self._steps.note_call()
        trainers.join(self.controls)
        return self._enter(resume, module, forward, args, kwargs)

    def _choose_dtype(self, module: nn.Module, forward: Function) -> None:
        """A call outside any block, as those of ``generate()`` often are, follows training."""
        forwards = [forward] if module is self.root else [forward, self.root.forward]
        if asked := autocasts.chosen_dtype(self.engine.setup.device, forwards):
            self.engine.use(_NAMES[asked])
            if torch.is_grad_enabled():
                self._trained_in = self.engine.dtype
        elif autograd.running_backward() is None:  # Else a checkpoint is recomputing.
            self.engine.use(self._trained_in)

    def _enter(
        self, resume: Function, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        while not self._units.is_shell(module):
            try:
                with self.engine.suspended():
                    return self._guarded(module, resume(forward), args, kwargs)
            except MetCollective as met:
                self._met_collectives |= {module, self.engine.tree.modules.get(met.place, module)}
                self._survey()
        return self._as_shell(resume, forward, args, kwargs)

    def _guarded(self, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        if torch.is_grad_enabled():
            call = Call(self.engine, module, forward, args, kwargs)
            if autograd.running_backward() is None:
                self._steps.expire(call.place)
            return guarded_call(self._steps, call, call.place, call.can_be_audited)
        batch, tally = evaluation.ModuleCall(self.engine, module, forward, args, kwargs), Tally()
        counting = [] if self.guard.history.batches else [tally]  # Else training is what counts.
        value = evaluation.settle(self.guard, batch, [Collectives(self.engine.tree), *counting])
        self.guard.count(tally)
        return Outputs(value, batch.snapshot).hand_over({})

    def _as_shell(self, resume: Function, forward: Function, args: Args, kwargs: Kwargs) -> Any:
        """The module's own code runs once and in fp32. Each child's call is guarded by itself."""
        if active_mode() is not None:
            return forward(*args, **kwargs)
        tally, door = Tally(), functools.partial(self._within_shell, resume)
        observers = [tally] if self._steps.counts and self.engine.mixed else []
        with self.engine.forward(PrecisionMode(self.engine.setup, _SHELL, observers, door=door)):
            result = forward(*args, **kwargs)
        self.guard.count(tally)
        self._steps.watch(result)
        return result

    def _within_shell(
        self, resume: Function, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if module not in self._units.with_weights:
            return forward(*args, **kwargs)

        def enter(own: Function) -> Any:  # The child may be compiled by itself.
            return self._enter(lambda f: own(resume(f)), module, forward, args, kwargs)

        return compiler.outside_compiler(enter)

    def _survey(self) -> None:
        self._modules = self.engine.tree.all_modules()
        self._kinds = list(map(type, self._modules))  # `fully_shard` changes a module's class.
        self._units = Units(self.engine.tree, self._met_collectives)
        self._cover(self)


for _each in (Wrapper.call, Wrapper._within_shell):
    compiler.never_compile_alone(_each, callees=False)
