"""Guards a model with fp16 weights. Each call is an evaluation, replayed if it overflows.

A repair is not remembered, so an output never depends on the inputs that came before.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from safetrain.compat import compiler
from safetrain.guard import guard
from safetrain.guard.evaluation import Evaluation
from safetrain.guard.events import Event, EventLog, logger
from safetrain.guard.passes import Batch
from safetrain.guard.repair.locate import Checker, Site
from safetrain.guard.results import PassResult
from safetrain.guard.state.walks import refresh
from safetrain.inference.stand_ins import StandIn
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, thread
from safetrain.precision.policy import Policy
from safetrain.precision.scope import routed
from safetrain.precision.stand_ins import Scopes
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
        self._method: PrecisionMode | None = None  # The mode of a running method.
        self.scopes: Scopes | None = None  # The engine's, once there is one.

    @functools.cached_property
    def _guard(self) -> _ForgetfulGuard:
        # There are no fp32 weights for an audit to compare with.
        policy = Policy(fp32_modules=self.fp32_modules, audit_every=0)
        engine = Engine(self.model, policy)
        self.scopes, engine.scopes.are_routed = engine.scopes, True
        return _ForgetfulGuard(engine)

    @property
    def engine(self) -> Engine:
        return self._guard.engine

    def call(self, module: nn.Module, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A module's result in fp32, which holds whatever a repair has produced."""
        if is_dynamo_compiling():  # The checks need to see each operator run.
            return torch.compiler.disable(self.call)(module, function, *args, **kwargs)
        with self._lock:
            engine, state = self._guard.engine, None
            if (mode := engine.active_mode()) is None:
                state = refresh(engine, module)
            elif mode is not self._method or not torch.is_autocast_enabled(mode.device):
                return routed(mode, engine.tree.names.get(id(module), ""), function, args, kwargs)
            with engine.suspended():
                args = map_tuples(widen, args)
                kwargs = {name: map_tuples(widen, value) for name, value in kwargs.items()}
                batch = Evaluation(engine, module, (function, args, kwargs), state=state)
                return map_tensors(widen, self._guard.settle(batch).output)

    def call_method(self, method: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A method such as ``generate`` runs once. Only the modules that it calls are replayed."""
        if is_dynamo_compiling():
            return torch.compiler.disable(self.call_method)(method, *args, **kwargs)
        engine = self.engine
        with self._lock:
            if engine.active_mode() is not None:
                return method(*args, **kwargs)
            engine.refresh()
            checker = Checker(engine.tree, self._guard.report_overflow)
            mode = self._method = PrecisionMode(engine.setup, engine.plan, [checker])
            with compiler.eagerly(), engine.passing(mode), engine.forward(mode):
                result = method(*args, **kwargs)
            return map_tensors(widen, result)


class _ForgetfulGuard(guard.Guard):
    """Promotes a module for one call, and logs each kind of repair once."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.history.log = _Unlogged()
        self._reported: set[str] = set()

    def settle(self, batch: Batch) -> PassResult:
        plan = self.engine.plan
        try:
            result = super().settle(batch)
        finally:
            self.engine.plan = plan
        if result.in_fp32 or not result.ok:
            outcome = "so the whole call was redone in fp32" if result.ok else "nor in fp32"
            outcome = outcome if batch.replays else f"and is returned so. {batch.why_no_replay}"
            self._log_once(outcome, f"an output was not finite in fp16, {outcome}")
        return result

    def promote(
        self, sites: Sequence[Site], what: str | None = None, *, trains: bool = True
    ) -> bool:
        self.engine.plan = self.engine.plan_with(site.place for site in sites)
        return all(map(self.report_overflow, sites))

    def report_overflow(self, site: Site) -> bool:
        """True, as every overflow is repaired."""
        self._log_once(
            site.place,
            f"{site.place} ({site.operator}) left fp16's range, at {site.magnitude:,.0f}, and "
            "was redone in fp32. To spare that, add such an input to to_half's examples",
        )
        return True

    def without_the_table(self, batch: Batch, error: Exception | None) -> None:
        """fp16 weights cannot run without it."""

    def _log_once(self, key: str, message: str) -> None:
        if key not in self._reported:
            self._reported.add(key)
            logger.warning("%s", message)


class _Unlogged(EventLog):
    def add(self, event: Event, line: str) -> None:
        """Events speak of training steps."""


class _GuardedForward(StandIn):
    def __init__(self, guard: Guard, module: nn.Module) -> None:
        super().__init__(module)
        self.guard = guard

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, mode = self.module, None if is_dynamo_compiling() else thread.resting
        is_own = mode is not None and mode.setup.scopes is self.guard.scopes and not self.replaced
        if mode and is_own and mode.setup.scopes.tree.names.get(id(module)) in mode.trusted:
            return type(module).forward(module, *args, **kwargs)
        return self.guard.call(module, self.__wrapped__, *args, **kwargs)
