"""``MixedPrecision``: safe 16-bit training inside your own loop."""

from __future__ import annotations

import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain.capture.steps import Capturable, Graphs
from safetrain.compat import compiler
from safetrain.compat.optimizers import innermost
from safetrain.errors import ConfigError
from safetrain.guard.autocast import Autocast, AutocastGuard
from safetrain.guard.controls import Controls
from safetrain.guard.guard import Guard
from safetrain.guard.losses import LossBatch
from safetrain.guard.parallel import NoCollectives, Parallel
from safetrain.guard.results import PassResult
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.state.walks import ModelState, reach_of, refresh
from safetrain.precision.engine import Engine
from safetrain.precision.policy import Policy, chosen_policy
from safetrain.precision.recovery import Recovery
from safetrain.precision.tree import Modules
from safetrain.runtime.tensors import map_tensors
from safetrain.runtime.wording import Wording
from safetrain.scaling.adam import raise_eps
from safetrain.wrapping.models import inner_model, is_wrapped

Optimizers = Optimizer | Iterable[Optimizer] | Mapping[str, Optimizer]


class MixedPrecision(Controls):
    """Runs a model's matmuls in 16 bits, and repairs and replays whatever that breaks.

    The modules keep fp32 weights and receive true, unscaled fp32 gradients::

        precision = MixedPrecision(model, optimizer)
        for x, y in loader:
            optimizer.zero_grad()
            loss = precision.backward(lambda: criterion(model(x), y))
            precision.step()

    ``modules`` and ``optimizers`` may each be one, a list or a dict. Keyword arguments override
    the fields of ``policy``. ``process_group`` names the ranks that must decide together; a DDP or
    FSDP2 module brings its own.
    """

    def __init__(
        self,
        modules: Modules,
        optimizers: Optimizers = (),
        policy: Policy | None = None,
        *,
        process_group: Any = None,
        **policy_fields: Any,
    ) -> None:
        self._optimizers = _listed(optimizers)
        has_dtype = policy is not None or "dtype" in policy_fields
        policy = chosen_policy(policy, policy_fields)
        wording = self._wording(modules)
        engine = Engine(
            modules,
            policy,
            self._optimizers,
            has_dtype=has_dtype,
            wording=wording,
            wrappers=self._wrappers(),
        )
        if any(map(is_wrapped, engine.tree.all_modules())):
            raise ConfigError(
                "this model is wrapped, and so guarded already; use plain loss.backward(), or "
                "call safetrain.unwrap(model) first"
            )
        super().__init__(Guard(engine, len(self._optimizers)))
        self._parallel = Parallel([*engine.tree.all_modules(), *self._wrappers()], process_group)
        self._blocks = AutocastGuard(self._guard, self._parallel)
        self._dropped = False
        self.captured_batches = 0  # Those that have come from a CUDA graph.
        self._last_result: tuple[Any, Any] = (None, None)  # A function's code, and what it gave.
        for index, optimizer in enumerate(self._optimizers):
            if isinstance(self.policy.adam_eps, int | float):
                raise_eps(optimizer, self.policy.adam_eps, wording=wording)
            self._guard.review_optimizer(innermost(optimizer))
            # A hook, so that calling optimizer.step() directly counts too.
            innermost(optimizer).register_step_post_hook(
                functools.partial(_after_step, weakref.ref(self._guard), index)
            )

    @compiler.never_compile_alone
    def backward(
        self,
        fn_or_loss: Callable[[], Any] | Tensor,
        *,
        retain_graph: bool | None = None,
        inputs: Tensor | Iterable[Tensor] | None = None,
    ) -> Any:
        """Add a batch's true gradient to ``.grad``, and return its loss detached and in fp32.

        A function returns a loss or ``(loss, extras)``, and may be called several times. A loss
        from ``autocast()`` cannot be replayed. A dropped batch gives a non-finite loss.
        """
        if torch.compiler.is_dynamo_compiling():
            compiler.break_graph("compile the model or the loss, and not the call to backward()")
        if inputs is not None and not isinstance(inputs, Tensor):
            inputs = list(inputs)
        engine, blocks = self._engine, self._blocks
        within = engine.active_mode()
        self._dropped = True  # Until it is accepted: an error must not be followed by a step.
        self._parallel.require_reductions()
        with Recovery(engine), engine.suspended():
            blocks.before_backward()
            try:
                if callable(fn_or_loss):
                    result = self._settle(fn_or_loss, retain_graph or None, inputs)
                else:
                    result = blocks.backward(
                        fn_or_loss, retain_graph=bool(retain_graph), inputs=inputs
                    )
                self._dropped = not result.ok
            finally:
                blocks.after_backward(within, dropped=self._dropped)
            return self._result(fn_or_loss, result.output)

    def capture(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """``step``, such that ``step(x, y)`` is ``backward(lambda: function(x, y))``.

        On a GPU it soon replays the pass from a CUDA graph, wherever that gives the same result.
        """
        if not callable(function):
            found = type(function).__name__
            raise ConfigError(f"capture() needs a function that returns the loss, but got {found}")
        graphs = Graphs(self._guard, self._parallel)

        def step(*args: Any, **kwargs: Any) -> Any:
            return self.backward(Capturable(functools.partial(function, *args, **kwargs), graphs))

        return step

    def step(self, *optimizers: Optimizer, closure: Callable[[], Any] | None = None) -> bool:
        """Step the optimizers named, or all. False, with none stepped, if nothing can apply."""
        chosen = _listed(optimizers) or self._optimizers
        if not chosen:
            raise ConfigError("step() has no optimizer; pass one to it or to MixedPrecision")
        with Recovery(self._engine), self._engine.suspended():
            if closure is not None:
                for optimizer in chosen:
                    self._guard.review_optimizer(optimizer)
                return self._step_with_closure(chosen, closure)
            if self._dropped:
                return False
            ready = [optimizer for optimizer in chosen if _has_gradient(optimizer)]
            if not ready:
                self._history.record(
                    "no_gradient",
                    "step() found no gradient on any parameter of the optimizer. Is the loss "
                    "detached from them, or did zero_grad() run after backward()?",
                )
            for optimizer in chosen if ready else ():
                optimizer.step()
            return bool(ready)

    def autocast(self) -> Autocast:
        """Run a block or a decorated function in 16 bits, once; guarded under ``no_grad``."""
        return Autocast(self._blocks)

    def half_weights(self) -> dict[str, Tensor]:
        """A current snapshot of the 16-bit copy, by parameter name."""
        with self._engine.suspended():
            self._engine.refresh()
            return self._engine.setup.weights.snapshot(self._engine.tree.named_parameters())

    @property
    def dropped(self) -> bool:
        """Whether the latest batch was dropped."""
        return self._dropped

    def _wording(self, modules: Modules) -> Wording:
        """Of several models, a message names each in the path of a module."""
        return Wording(
            type(inner_model(modules)).__name__ if isinstance(modules, nn.Module) else ""
        )

    def _wrappers(self) -> list[nn.Module]:
        """DDP or FSDP2 modules that a subclass calls the model through."""
        return []

    def _settle(self, function: Callable[[], Any], retain: bool | None, inputs: Any) -> PassResult:
        self._parallel.reset()
        if not isinstance(function, Capturable):
            state = refresh(self._engine, None)
            return self._guard.settle(self._batch(function, retain, inputs, state))
        self._engine.refresh()
        eager = functools.partial(self._batch, function.function, retain, inputs)
        result, from_graph = function.graphs.settle(function.function, eager)
        self.captured_batches += from_graph
        return result

    def _batch(
        self,
        function: Callable[[], Any],
        retain: bool | None,
        inputs: Any,
        state: ModelState | None = None,
    ) -> LossBatch:
        engine = self._engine
        try:
            reach = reach_of(engine.tree, list(engine.tree.roots.values()), [function], state)
            snapshot, replays = Snapshot(reach, engine.device), True
        except Exception as error:
            if self._parallel.many or isinstance(error, torch.OutOfMemoryError):
                raise
            self._guard.use_fp32_after(error)
            snapshot, replays = Snapshot(Reach(()), engine.device), False
        batch = LossBatch(
            self._history, self._parallel, snapshot, function, retain_graph=retain, inputs=inputs
        )
        batch.replays = batch.retries = replays
        if engine.mixed and self._parallel.leaves_ranks_out:
            batch.observers.append(NoCollectives())
        return batch

    def _result(self, function: Any, result: Any) -> Any:
        """What ``backward`` returns. A dropped batch's has the usual structure and a NaN loss."""
        function = function.function if isinstance(function, Capturable) else function
        function = getattr(function, "func", function)
        code = getattr(function, "__code__", type(function))
        if not self._dropped:
            self._last_result = code, result
            return result
        nan = torch.full((), math.nan, device=self._engine.device)
        if result is None and self._last_result[0] is code:  # The function raised before returning.
            result = map_tensors(_blank, self._last_result[1])
        return (nan, *result[1:]) if isinstance(result, tuple | list) else nan

    def _step_with_closure(self, optimizers: list[Optimizer], closure: Callable[[], Any]) -> bool:
        """An optimizer may move the weights before a later evaluation fails, so they are saved."""
        parameters = [
            p for each in optimizers for group in each.param_groups for p in group["params"]
        ]
        weights = [parameter.detach().clone() for parameter in parameters]
        states = [{p: copy.deepcopy(s) for p, s in each.state.items()} for each in optimizers]

        def evaluate() -> Any:
            loss = closure()
            if self._dropped:
                raise _DroppedInClosure
            return loss

        self._dropped = False
        try:
            for optimizer in optimizers:
                optimizer.step(evaluate)
        except BaseException as error:
            for parameter, weight in zip(parameters, weights, strict=True):
                parameter.data.copy_(weight)
            for optimizer, state in zip(optimizers, states, strict=True):
                optimizer.state.clear()
                optimizer.state.update(state)
            if not isinstance(error, _DroppedInClosure):
                raise
            return False
        return any(map(_has_gradient, optimizers))


class _DroppedInClosure(Exception):
    """Leaves ``optimizer.step`` when its closure's batch has been dropped."""


def _listed(optimizers: Any) -> list[Optimizer]:
    if isinstance(optimizers, Mapping):
        optimizers = optimizers.values()
    listed = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
    for each in listed:
        if not isinstance(each, Optimizer):
            raise ConfigError(f"expected an optimizer, but got {type(each).__name__}")
    return listed


def _has_gradient(optimizer: Optimizer) -> bool:
    return any(p.grad is not None for group in optimizer.param_groups for p in group["params"])


def _after_step(reference: weakref.ref[Guard], index: int, *hook_arguments: Any) -> None:
    if (guard := reference()) is not None:
        guard.history.updates[index] += 1
        guard.engine.setup.weights.invalidate()  # A fused optimizer may not bump a version.


def _blank(tensor: Tensor) -> Tensor:
    return torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0)
