"""Runs a frozen copy with every 16-bit result read, to see which places fail on an example."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch

from safetrain.compat import compiler
from safetrain.guard.repair.locate import Checker, Site
from safetrain.guard.results import FP16_MAX
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.scope import running_place
from safetrain.precision.tree import ROOT
from safetrain.runtime.tensors import Function, floats_in


class _Forgetful(WeakKeyDictionary):
    """Neither ``.half()`` nor an exported graph keeps the sum of a ``+=`` loop in fp32."""

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return default


class CheckedRun(Checker):
    """Lists the places that overflow, in the order that they do."""

    def __init__(self, engine: Engine, *, repairs: bool = True) -> None:
        super().__init__(engine.tree, lambda site: repairs)
        self.engine = engine
        self.sites: dict[str, Site] = {}

    def found(self, name: str, size: float, operands: Any, error: Exception | None = None) -> bool:
        # Adding a score to a mask overflows to -inf, which hides the score just as well.
        halves = (each for each in floats_in(operands) if each.dtype is torch.float16)
        if not any(bool((each == -FP16_MAX).any()) for each in halves):
            self.note(name, size)
        return super().found(name, size, operands, error)

    def note(self, operator: str, magnitude: float) -> None:
        place = running_place(self.engine.tree)
        self.sites.setdefault(place, Site(place, operator, magnitude))

    def run(self, function: Function) -> Any:
        engine = self.engine
        mode = PrecisionMode(engine.setup, engine.plan, [self])
        mode.notes.sums = _Forgetful()
        with compiler.eagerly(), engine.passing(mode), engine.forward(mode):
            return function()

    def call_model(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(lambda: self.engine.tree.modules[ROOT](*args, **kwargs))
