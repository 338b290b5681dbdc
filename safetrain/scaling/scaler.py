"""A drop-in for ``torch.amp.GradScaler`` that survives the loops that torch's does not."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from safetrain.errors import ConfigError
from safetrain.precision.policy import LossScalePolicy
from safetrain.scaling.adam import Adam
from safetrain.scaling.closures import ClosureOverflow, restored_on_overflow, worth_repeating
from safetrain.scaling.gradient_scales import GradientScales, any_set, multiply_gradients
from safetrain.scaling.loss_scale import LossScale

# A scaler cannot tell a bad batch from a high scale, so a run of bad batches drives it to its
# floor. At this one, ordinary gradients still fit in fp16.
_FLOOR, _CEILING = 2.0**-8, 2.0**40

_NO_GRADIENTS = "{} was stepped with no gradient; if that is unexpected, check its parameters"
_UNSAFE_ADAM = "{} can turn fp16 parameters into NaN; use safetrain.optim.Adam or AdamW"
_AT_FLOOR = (
    "gradients are not finite even at the lowest loss scale, so steps are being skipped; "
    "look for NaN in the data, or let safetrain.MixedPrecision find and repair the overflow"
)


class GradScaler(torch.amp.GradScaler):
    """torch's interface and state dict, with a bounded scale and calls allowed in any order.

    The scale stays between ``min_scale`` and ``max_scale``, and falls after ``hysteresis``
    overflowing iterations in a row. ``step_applied`` tells whether the latest step was taken.
    """

    def __init__(
        self,
        device: str | torch.device = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        min_scale: float | None = None,
        max_scale: float | None = None,
        hysteresis: int = 1,
    ) -> None:
        super().__init__(torch.device(device).type, enabled=enabled)
        floor = min(_FLOOR, init_scale) if min_scale is None else min_scale
        ceiling = max(_CEILING, init_scale) if max_scale is None else max_scale
        _require(0 < init_scale < math.inf, "init_scale", init_scale, "positive and finite")
        _require(0 < floor <= init_scale, "min_scale", floor, "above 0 and at most init_scale")
        _require(init_scale <= ceiling < math.inf, "max_scale", ceiling, "init_scale or more")
        _require(hysteresis >= 1, "hysteresis", hysteresis, "at least 1")
        policy = LossScalePolicy(
            init=float(init_scale), min=float(floor), max=float(ceiling), hysteresis=int(hysteresis)
        )
        self._loss_scale = LossScale(policy)
        self.set_growth_factor(growth_factor)
        self.set_backoff_factor(backoff_factor)
        self.set_growth_interval(growth_interval)
        self.step_applied = False
        self._warned: set[str] = set()
        self._scales = GradientScales(self._loss_scale.value)
        self._factors: dict[torch.device, Tensor] = {}
        self._overflows: set[bool] = set()  # What the steps since the last update found.
        self._unread: dict[int, list[Tensor]] = {}  # Flags of optimizers unscaled but not stepped.
        self._proven_scale = min(1.0, self._loss_scale.value)
        self._stuck = False

    def scale(self, outputs: Any) -> Any:
        """Multiply a tensor, or each in nested iterables, by the scale."""
        if not self.is_enabled():
            return outputs
        if isinstance(outputs, Tensor):
            return self._scaled(outputs)
        iterable = isinstance(outputs, Iterable) and not isinstance(outputs, str)
        _require(iterable, "input", outputs, "a tensor or an iterable of tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Make the optimizer's gradients true. It may be repeated, and waits for no device."""
        if self.is_enabled() and (params := self._with_gradients(optimizer)):
            self._unread[id(optimizer)] = self._scales.unscale(params)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale, then return ``optimizer.step(...)``; or None if a gradient is not finite."""
        self.step_applied = not self.is_enabled()
        if not self.is_enabled():
            return optimizer.step(*args, **kwargs)
        self._unread.pop(id(optimizer), None)
        self._warn_if_unsafe(optimizer)
        if kwargs.get("closure") is not None:
            kwargs["closure"] = self._checked(optimizer, kwargs["closure"])
        elif args and callable(args[0]):
            args = (self._checked(optimizer, args[0]), *args[1:])
        else:
            return self._step_plain(optimizer, lambda: optimizer.step(*args, **kwargs))
        return self._step_closure(optimizer, lambda: optimizer.step(*args, **kwargs))

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """End the iteration: move the scale by what its gradients showed, or set it."""
        if not self.is_enabled():
            return
        overflows = self._overflows | {any_set(flags) for flags in self._unread.values()}
        if new_scale is not None:
            _require(0 < float(new_scale) < math.inf, "new_scale", new_scale, "positive and finite")
            self._loss_scale.value, self._stuck = float(new_scale), False
        elif any(overflows):
            self._back_off()
        elif overflows:
            self._succeed()
        self._overflows, self._unread = set(), {}
        self._publish()

    def get_scale(self) -> float:
        return self._loss_scale.value if self.is_enabled() else 1.0

    def get_growth_factor(self) -> float:
        return self._loss_scale.growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        _require(new_factor > 1, "growth_factor", new_factor, "above 1")
        self._loss_scale.growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._loss_scale.backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        _require(0 < new_factor < 1, "backoff_factor", new_factor, "between 0 and 1")
        self._loss_scale.backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._loss_scale.policy.growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        _require(new_interval >= 1, "growth_interval", new_interval, "at least 1")
        policy = dataclasses.replace(self._loss_scale.policy, growth_interval=int(new_interval))
        self._loss_scale.policy = policy

    def state_dict(self) -> dict[str, Any]:
        """torch's five entries, and the count of overflows if hysteresis needs it."""
        if not self.is_enabled():
            return {}
        state = {
            "scale": self.get_scale(),
            "growth_factor": self.get_growth_factor(),
            "backoff_factor": self.get_backoff_factor(),
            "growth_interval": self.get_growth_interval(),
            "_growth_tracker": self._loss_scale.successes,
        }
        if self._loss_scale.policy.hysteresis > 1:
            state["_overflow_tracker"] = self._loss_scale.overflows
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this scaler's state or torch's. A scale that has collapsed starts at the floor."""
        if not self.is_enabled():
            return
        _require("scale" in state_dict, "state_dict", state_dict, "that of an enabled scaler")
        self.set_growth_factor(state_dict["growth_factor"])
        self.set_backoff_factor(state_dict["backoff_factor"])
        self.set_growth_interval(state_dict["growth_interval"])
        self._loss_scale.load_state_dict(
            {
                "value": state_dict["scale"],
                "successes": state_dict["_growth_tracker"],
                "overflows": state_dict.get("_overflow_tracker", 0),
            }
        )
        self._stuck = False
        self._publish()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_scales": None, "_factors": {}, "_unread": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._scales = GradientScales(self._loss_scale.value)

    def _scaled(self, output: Tensor) -> Tensor:
        if output.device not in self._factors:
            with torch.inference_mode(False):
                factor = output.new_full((), self.get_scale(), dtype=torch.float32)
            self._factors[output.device] = factor
        scaled = output * self._factors[output.device]
        if scaled.requires_grad:
            scaled.register_hook(lambda _: self._scales.begin_backward())
        else:  # It may seed a backward pass: output.backward(scaler.scale(gradient)).
            self._scales.begin_backward()
        return scaled

    def _publish(self) -> None:
        """Use the new scale from now on, in graphs that are already built or captured too."""
        if self.get_scale() != self._scales.scale:
            for factor in self._factors.values():
                factor.data.fill_(self.get_scale())
        self._scales.end_iteration(self.get_scale())

    def _with_gradients(self, optimizer: Optimizer) -> list[Tensor]:
        params = self._scales.watch(optimizer)
        if params and not self._factors:
            raise ConfigError(
                "these gradients were never scaled; call scaler.scale(loss).backward()"
            )
        return params

    def _step_plain(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        params = self._with_gradients(optimizer)
        if not params:
            self._warn_once(_NO_GRADIENTS.format(type(optimizer).__name__))
            return None
        if self._unscales_in_fp32(optimizer, params):
            self._record(params, [])
            vars(optimizer)["grad_scale"] = next(iter(self._factors.values()))
            try:
                return step()
            finally:
                del vars(optimizer)["grad_scale"]
        self._record(params, self._scales.unscale(params))
        return step() if self.step_applied else None

    def _unscales_in_fp32(self, optimizer: Optimizer, params: list[Tensor]) -> bool:
        """safetrain's Adam takes finite fp16 gradients still scaled, so none of them underflows."""
        return (
            isinstance(optimizer, Adam)
            and any(param.dtype is torch.float16 for param in params)
            and all(self._scales.is_untouched(param) for param in params)
            and not any_set(multiply_gradients(params, 1.0))
        )

    def _step_closure(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        self._scales.unscale(self._scales.watch(optimizer))  # It may use these too, as SAM does.
        try:
            with restored_on_overflow(optimizer):
                result, flags = step(), []
        except ClosureOverflow as overflow:
            result, flags = None, overflow.flags
        self._record(self._with_gradients(optimizer), flags)
        return result

    def _checked(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """``closure``, leaving gradients that are true and finite."""

        def run() -> Any:
            loss, scale = closure(), self._loss_scale
            while any_set(flags := self._scales.unscale(self._with_gradients(optimizer))):
                if scale.value <= scale.policy.min or not worth_repeating(optimizer, loss):
                    raise ClosureOverflow(flags)
                scale.overflowed()
                self._publish()
                loss = closure()
            return loss

        return run

    def _record(self, params: list[Tensor], flags: list[Tensor]) -> None:
        self.step_applied = not any_set(flags)
        self._overflows.add(not self.step_applied)
        self._scales.stepped(params, flags)

    def _back_off(self) -> None:
        scale = self._loss_scale
        if scale.value <= scale.policy.min < scale.policy.max:
            self._stuck = True
            self._warn_once(_AT_FLOOR)
        scale.overflowed()

    def _succeed(self) -> None:
        scale = self._loss_scale
        if self._stuck:
            # The floor did not cure that run of overflows, so the scale was not its cause, and
            # growing back would take thousands of steps of underflow for each doubling.
            scale.value, self._stuck = max(scale.value, self._proven_scale), False
        else:
            self._proven_scale = scale.value
        scale.succeeded()

    def _warn_if_unsafe(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, torch.optim.Adam) and not isinstance(optimizer, Adam):
            groups = [group for group in optimizer.param_groups if not group.get("fused")]
            if any(p.dtype is torch.float16 for group in groups for p in group["params"]):
                self._warn_once(_UNSAFE_ADAM.format(f"torch's {type(optimizer).__name__}"))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"GradScaler: {message}", stacklevel=4)


def _require(condition: bool, name: str, value: object, expected: str) -> None:
    if not condition:
        raise ConfigError(f"GradScaler's {name} is {value!r}; it must be {expected}")
