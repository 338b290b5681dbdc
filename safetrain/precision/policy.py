"""The precision policy: its fields are the ``precision.`` config keys."""

from __future__ import annotations

import dataclasses
import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from safetrain.errors import ConfigError

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
OVERFLOW_RESPONSES = ("repair", "skip", "raise")
WEIGHTS = ("fp32", "compact")
_SPELLINGS = {
    "float16": "fp16",
    "half": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float": "fp32",
}

Settings = TypeVar("Settings", "Policy", "LossScalePolicy")


def dtype_name(value: object) -> str:
    """The policy's name for a dtype written as ``FP16``, ``float16``, ``torch.half`` and so on."""
    text = str(value).strip().lower().removeprefix("torch.")
    name = _SPELLINGS.get(text, text)
    _require(name in DTYPES, "dtype", value, "one of fp16, bf16, fp32")
    return name


@dataclass(frozen=True)
class LossScalePolicy:
    """How the loss scale moves. Only fp16 scales its loss."""

    dynamic: bool = True
    init: float = 2.0**16
    min: float = 2.0**-24
    max: float = 2.0**40
    growth_interval: int = 2000
    hysteresis: int = 1

    def __post_init__(self) -> None:
        _require(isinstance(self.dynamic, bool), "loss_scale.dynamic", self.dynamic, "a boolean")
        for key in ("init", "min", "max"):
            value = getattr(self, key)
            _require(_is_positive(value), f"loss_scale.{key}", value, "a positive number")
        for key in ("growth_interval", "hysteresis"):
            _require_count(f"loss_scale.{key}", getattr(self, key), least=1)
        bounds = f"between loss_scale.min ({self.min:g}) and loss_scale.max ({self.max:g})"
        _require(self.min <= self.init <= self.max, "loss_scale.init", self.init, bounds)


@dataclass(frozen=True)
class Policy:
    """What runs in 16 bits, and what happens when that is not enough."""

    dtype: str = "fp16"
    fp32_modules: Sequence[str] = ()
    fp32_distributions: bool = True
    adam_eps: float | str | None = "auto"
    loss_scale: LossScalePolicy = field(default_factory=LossScalePolicy)
    on_overflow: str = "repair"
    audit_every: int = 1000
    max_bad_steps: int = 100
    weights: str = "fp32"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        object.__setattr__(self, "fp32_modules", _patterns(self.fp32_modules))
        scale: object = self.loss_scale
        if isinstance(scale, Mapping):
            scale = updated(LossScalePolicy(), scale)
            object.__setattr__(self, "loss_scale", scale)
        keys = "a mapping such as {init: 1024, dynamic: false}"
        _require(isinstance(scale, LossScalePolicy), "loss_scale", scale, keys)
        flag, eps = self.fp32_distributions, self.adam_eps
        _require(isinstance(flag, bool), "fp32_distributions", flag, "a boolean")
        valid_eps = eps is None or eps == "auto" or _is_positive(eps)
        _require(valid_eps, "adam_eps", eps, "a positive number, auto or null")
        known = self.on_overflow in OVERFLOW_RESPONSES
        _require(known, "on_overflow", self.on_overflow, f"one of {', '.join(OVERFLOW_RESPONSES)}")
        _require_count("audit_every", self.audit_every, least=0)
        _require_count("max_bad_steps", self.max_bad_steps, least=1)
        _require(self.weights in WEIGHTS, "weights", self.weights, " or ".join(WEIGHTS))


def chosen_policy(policy: Policy | None, fields: Mapping[str, Any]) -> Policy:
    """What an entry point's ``policy`` argument and its keyword arguments ask for."""
    if not isinstance(policy, Policy | None):
        raise ConfigError(f"policy is {policy!r}; pass a Policy, or fields such as dtype='bf16'")
    return updated(policy or Policy(), fields)


def updated(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """A copy of ``settings`` with ``changes``, refusing a misspelt key by name."""
    known = [entry.name for entry in dataclasses.fields(settings)]
    prefix = "" if isinstance(settings, Policy) else "loss_scale."
    for key in changes:
        if key not in known:
            guesses = difflib.get_close_matches(str(key), known, n=1)
            hint = f"did you mean {guesses[0]}?" if guesses else f"the keys are {', '.join(known)}"
            raise ConfigError(f"{prefix}{key} is not a setting; {hint}")
    return dataclasses.replace(settings, **changes)


def _patterns(value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str | type) else value
    _require(hasattr(items, "__iter__"), "fp32_modules", value, "a list of names")
    return tuple(item.__name__ if isinstance(item, type) else str(item) for item in items)


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _require_count(key: str, value: object, *, least: int) -> None:
    valid = isinstance(value, int) and not isinstance(value, bool) and value >= least
    _require(valid, key, value, f"a whole number, at least {least}")


def _require(condition: bool, key: str, value: object, expected: str) -> None:
    if not condition:
        raise ConfigError(f"{key} is {value!r}; it must be {expected}")
