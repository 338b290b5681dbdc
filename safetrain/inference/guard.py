"""The door of a model with fp16 weights. Each call is an evaluation, replayed if it overflows.

A repair is not remembered, so an output never depends on the inputs that came before.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn

from safetrain.compat import compiler
from safetrain.guard.evaluation import Owner, evaluate
from safetrain.guard.events import logger
from safetrain.guard.repair.locate import Checker, Site
from safetrain.inference.stand_ins import StandIn
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.plan import Plan
from safetrain.precision.policy import Policy
from safetrain.runtime.tensors import Function, map_tensors, map_tuples, widen


class Guard:
    """Guards every call into one model: of its methods, and of any of its modules."""

    def __init__(self, model: nn.Module, fp32_modules: Sequence[str]) -> None:
        self.__setstate__((model, tuple(fp32_modules)))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                _GuardedForward(self, module)

    def __getstate__(self) -> tuple[nn.Module, tuple[str, ...]]:
        """The engine knows modules by their ids, so a copy builds its own."""
        return self.model, self.fp32_modules

    def __setstate__(self, state: tuple[nn.Module, tuple[str, ...]]) -> None:
        self.model, self.fp32_modules = state
        self._lock = threading.RLock()  # A replay puts back state that the modules share.
        self._reported: set[str] = set()
        self._method: PrecisionMode | None = None  # The mode of a running method.

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self.model, Policy(fp32_modules=self.fp32_modules))

    def call(self, module: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A module's result in fp32, which holds whatever a repair has produced."""
        if torch.compiler.is_dynamo_compiling():  # The checks need to see each operator run.
            return torch.compiler.disable(self.call)(module, function, *args, **kwargs)
        with self._lock:
            mode = self.engine.active_mode()
            if mode is None:
                self.engine.refresh()
            elif mode is not self._method or not torch.is_autocast_enabled(mode.device):
                return function(*args, **kwargs)
            with self.engine.suspended():
                args = map_tuples(widen, args)
                kwargs = {name: map_tuples(widen, value) for name, value in kwargs.items()}
                result = evaluate(cast(Owner, self), module, function, args, kwargs)
                return map_tensors(widen, result)

    def call_method(self, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A method such as ``generate`` runs once. Only the modules that it calls are replayed."""
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.call_method)(method, *args, **kwargs)
        engine = self.engine
        with self._lock:
            if engine.active_mode() is not None:
                return method(*args, **kwargs)
            engine.refresh()
            checker = Checker(engine.tree, lambda site: bool(self.plan_after([site])))
            mode = self._method = PrecisionMode(engine.setup, engine.plan, [checker])
            with compiler.eagerly(), engine.passing(mode), engine.forward(mode):
                result = method(*args, **kwargs)
            return map_tensors(widen, result)

    def plan_after(self, sites: Sequence[Site]) -> Plan:
        for site in sites:
            self._report(
                site.place,
                f"{site.place} ({site.operator}) left fp16's range, at {site.magnitude:,.0f}, and "
                "was redone in fp32. To spare that, add such an input to to_half's examples",
            )
        return self.engine.plan_with(site.place for site in sites)

    def redone_in_fp32(self, *, cured: bool) -> None:
        outcome = "so the whole call was redone in fp32" if cured else "nor in fp32"
        self._report(outcome, f"an output was not finite in fp16, {outcome}")

    def _report(self, place: str, message: str) -> None:
        if place not in self._reported:
            self._reported.add(place)
            logger.warning("%s", message)


class _GuardedForward(StandIn):
    def __init__(self, guard: Guard, module: nn.Module) -> None:
        super().__init__(module)
        self.guard = guard

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.guard.call(self.module, self.__wrapped__, *args, **kwargs)
