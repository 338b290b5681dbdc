"""From backward passes to applied updates: accumulation, clipping and schedules."""

import collections
import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from safetrain.compact import bits
from safetrain.errors import ConfigError
from safetrain.training.average import WeightAverage
from safetrain.training.checkpoints import shards
from safetrain.training.config.schema import TrainerConfig
from safetrain.training.optimizers import parameters_of
from safetrain.training.strategies import SharedPrecision, Strategy

# Settings that follow the present precision and device, which may not be a checkpoint's.
_OF_THIS_RUN = {"eps", "fused", "foreach", "capturable"}


@dataclass
class _Pending:
    """Gradients summed so far for the next update of some optimizers."""

    max_norm: float | None
    batches: int = 0


class Updates:
    """Runs the batches of one step, and knows whether they amounted to an update."""

    def __init__(
        self,
        precision: SharedPrecision,
        strategy: Strategy,
        optimizers: Mapping[str, Optimizer],
        schedulers: Mapping[str, LRScheduler],
        settings: TrainerConfig,
        after_update: Callable[[Optimizer], None],
        *,
        captures: bool,
    ) -> None:
        self._captures = captures
        self.optimizers, self.schedulers = optimizers, schedulers
        self._precision, self._strategy, self._settings = precision, strategy, settings
        # The loss and not the model is compiled, since a loss may never call model.forward.
        self._call = torch.compile(_call) if settings.compile else _call
        self._need_closures = set(filter(_needs_closure, optimizers.values()))
        self._batches = 0
        self._pending: dict[tuple[Optimizer, ...], _Pending] = {}
        self._stepped: set[Optimizer] = set()
        self.average, self._after_update = WeightAverage(strategy.model, settings.ema), after_update
        # A subclass's ``step`` that calls its parent's runs the hooks at both levels.
        self._depth: collections.Counter[Optimizer] = collections.Counter()
        self._hooks = [
            *(each.register_step_pre_hook(self._before_step) for each in optimizers.values()),
            *(each.register_step_post_hook(self._after_step) for each in optimizers.values()),
        ]

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth[optimizer] += 1
        self.average.before_update(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth[optimizer] -= 1
        if self._depth[optimizer] > 0:
            return
        self._stepped.add(optimizer)
        if any(parameter.grad is not None for parameter in parameters_of([optimizer])):
            with torch.no_grad():
                self._after_update(optimizer)
            self.average.after_update(optimizer)

    def close(self) -> None:
        """Leave the optimizers as they were built, and free the graphs' memory."""
        self._precision.forget_graphs()
        for hook in self._hooks:
            hook.remove()

    def run_batch(self, training_step: Callable[[Any], Any], batch: Any) -> tuple[bool, Any]:
        """Whether the batch counts towards the step, and what ``training_step`` returned."""
        precision = self._precision
        calls, drops = precision.backward_calls, precision.dropped_calls
        self._depth.clear()  # A step that a dropped batch broke off never reached its last hook.
        metrics = training_step(batch)
        calls, drops = precision.backward_calls - calls, precision.dropped_calls - drops
        if calls == 0 and self._stepped and self._strategy.ranks.size > 1:
            raise ConfigError(
                "training_step stepped an optimizer on this rank's gradient alone; on several "
                "ranks, call self.optimize or self.precision.backward instead of loss.backward"
            )
        counts = drops < calls or calls == 0
        self._batches += counts
        return counts, metrics

    @property
    def is_complete(self) -> bool:
        """Whether the step has all its batches. A dropped one is replaced by the next."""
        return self._batches >= self._settings.accumulate

    @property
    def has_begun(self) -> bool:
        """Whether the step has a gradient or an update to show."""
        return bool(self._batches or self._pending or self._stepped)

    def optimize(
        self, loss_fn: Callable[[], Any], optimizers: Sequence[Optimizer], max_norm: float | None
    ) -> Any:
        """Add a loss's gradient, and update after the step's last batch. None if it was dropped."""
        chosen = tuple(optimizers or self.optimizers.values())
        if not all(optimizer in self.optimizers.values() for optimizer in chosen):
            raise ConfigError("optimize() takes optimizers from self.optimizers, after the loss")
        if needy := self._need_closures.intersection(chosen):
            raise ConfigError(
                f"{type(needy.pop()).__name__} evaluates the loss itself; write a training_step "
                "that calls self.precision.step(closure=...)"
            )
        last = self._batches + 1 >= self._settings.accumulate
        function = lambda: self._call(loss_fn)  # noqa: E731
        if self._captures:
            code = getattr(getattr(loss_fn, "func", loss_fn), "__code__", None)
            function = self._precision.capturable(function, code)
        with self._gradients_only_for(chosen):
            result = self._precision.accumulate(function, last=last)
        if self._precision.dropped:
            return None
        max_norm = max_norm or self._settings.clip_grad_norm
        self._pending.setdefault(chosen, _Pending(max_norm)).batches += 1
        if last:
            self._update(chosen, reduced=True)
        return result

    @contextlib.contextmanager
    def _gradients_only_for(self, chosen: Sequence[Optimizer]) -> Iterator[None]:
        """An actor's loss reaches the critic's parameters too, and must not train them."""
        rest = [optimizer for optimizer in self.optimizers.values() if optimizer not in chosen]
        own = set(parameters_of(chosen)) if rest else set()
        held = {other: other.grad for other in parameters_of(rest) if other not in own}
        for parameter in held:
            parameter.grad = None
        try:
            yield
        finally:
            for parameter, gradient in held.items():
                parameter.grad = gradient

    def _update(self, chosen: tuple[Optimizer, ...], *, reduced: bool) -> None:
        pending, parameters = self._pending.pop(chosen), parameters_of(chosen)
        self._strategy.average(parameters, reduced=reduced)
        if pending.batches > 1:
            for gradient in (p.grad for p in parameters if p.grad is not None):
                shards.local(gradient).div_(pending.batches)
        if pending.max_norm is not None:
            for optimizer in chosen:
                self._strategy.clip(parameters_of([optimizer]), pending.max_norm)
        if self._precision.dropped:  # ``step`` would refuse, but these are the batches before it.
            for optimizer in chosen:
                optimizer.step()
        else:
            self._precision.step(*chosen)
        for optimizer in chosen:
            optimizer.zero_grad()

    def finish_step(self) -> dict[str, Any]:
        """Apply what is still pending and advance the schedules. Returns the rates that it used."""
        for chosen in list(self._pending):
            self._update(chosen, reduced=False)
        rates = {f"lr_{name}": _rate(optimizer) for name, optimizer in self.optimizers.items()}
        for scheduler in self.schedulers.values():
            if scheduler.optimizer in self._stepped and not _follows_metric(scheduler):
                scheduler.step()
        self._strategy.share_buffers()
        self._batches = 0
        self._stepped.clear()
        return {"lr": next(iter(rates.values())), **(rates if len(rates) > 1 else {})}

    def report_metric(self, value: float) -> None:
        """Hand an evaluation's monitored metric to the schedules that follow one."""
        for scheduler in self.schedulers.values():
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(value)

    def state_dict(self) -> dict[str, Any]:
        """The optimizers and schedules, between two steps."""
        optimizers = {name: item.state_dict() for name, item in self.optimizers.items()}
        for each in optimizers.values():
            each.pop(bits.LOW, None)  # A checkpoint's weights are whole masters.
        return {
            "optimizers": optimizers,
            "schedulers": {name: item.state_dict() for name, item in self.schedulers.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any], *, same_length: bool) -> None:
        """Restore them. In a run of another length, a schedule is that of the new length."""
        stretched = set()
        for name, scheduler in self.schedulers.items():
            if same_length or _follows_metric(scheduler):
                scheduler.load_state_dict(state["schedulers"][name])
            else:
                _advance(scheduler, state["schedulers"][name]["last_epoch"])
                stretched.add(scheduler.optimizer)
        for name, optimizer in self.optimizers.items():
            _load_optimizer(optimizer, state["optimizers"][name], optimizer in stretched)


def _call(function: Callable[[], Any]) -> Any:
    return function()


def _needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _rate(optimizer: Optimizer) -> float:
    return float(optimizer.param_groups[0].get("lr") or 0.0)


def _follows_metric(scheduler: LRScheduler) -> bool:
    return isinstance(scheduler, ReduceLROnPlateau)


def _advance(scheduler: LRScheduler, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(steps):
            scheduler.step()


def _load_optimizer(optimizer: Optimizer, state: dict[str, Any], keep_settings: bool) -> None:
    for built, saved in zip(optimizer.param_groups, state["param_groups"], strict=False):
        kept = set(built) - {"params"} if keep_settings else _OF_THIS_RUN & set(built)
        saved.update({key: built[key] for key in kept})
        for parameter, index in zip(built["params"], saved["params"], strict=False):
            moments: dict[str, torch.Tensor] = state["state"].get(index, {})
            moments.update({key: shards.like(value, parameter) for key, value in moments.items()})
    optimizer.load_state_dict(state)
