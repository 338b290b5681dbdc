"""Runs a model with fp16 weights, and redoes in fp32 each operator that overflows.

A repair is made on the spot, because a second pass would write to a generation cache twice. It is
not remembered, so an output never depends on the inputs that came before.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.guard import locate, verdict
from safetrain.guard.batch import eagerly
from safetrain.guard.events import logger
from safetrain.guard.locate import Site
from safetrain.guard.snapshot import Snapshot
from safetrain.inference import magnitudes
from safetrain.precision import torch_private
from safetrain.precision.casting import (
    Args,
    Function,
    Kwargs,
    map_tensors,
    map_tuples,
    tensors_in,
    widen,
)
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.places import Placement
from safetrain.precision.policy import Policy
from safetrain.precision.tree import ROOT


class CheckedMode(PrecisionMode):
    """Checks each 16-bit result, and lists the places that overflow in the order that they do."""

    repairs = True

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine.setup)
        self.engine = engine
        self.sites: dict[str, Site] = {}

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        def on_overflow(operator: str, magnitude: float) -> bool:
            if not magnitudes.holds_fp16_mask((args, kwargs)):
                self.note(operator, magnitude)
            return self.repairs

        return locate.checked_call(self, func, args, kwargs or {}, on_overflow)

    def note(self, operator: str, magnitude: float) -> None:
        place = locate.current_place(self.engine.tree)
        self.sites.setdefault(place, Site(place, operator, magnitude))

    @contextlib.contextmanager
    def running(self, placement: Placement | None = None) -> Iterator[None]:
        engine = self.engine
        placement = placement or engine.placement
        with eagerly(), engine.placed(self, placement), engine.forward(self, placement):
            yield

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Call the engine's model."""
        with self.running():
            return self.engine.tree.modules[ROOT](*args, **kwargs)


class Guard:
    """Guards every call into one model: of its methods, and of any of its modules."""

    def __init__(self, model: nn.Module, fp32_modules: Sequence[str]) -> None:
        self.__setstate__((model, tuple(fp32_modules)))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = _GuardedForward(self, module)

    @staticmethod
    def remove_from(model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(forward := vars(module).get("forward"), _GuardedForward):
                forward.remove()

    def __getstate__(self) -> tuple[nn.Module, tuple[str, ...]]:
        """The engine knows modules by their ids, so a copy builds its own."""
        return self.model, self.fp32_modules

    def __setstate__(self, state: tuple[nn.Module, tuple[str, ...]]) -> None:
        self.model, self.fp32_modules = state
        self._lock = threading.RLock()  # A pass puts its placement on the modules themselves.
        self._reported: set[str] = set()

    @functools.cached_property
    def engine(self) -> Engine:
        return Engine(self.model, Policy(fp32_modules=self.fp32_modules))

    def call(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """``function``'s result in fp32, which holds whatever a repair has produced."""
        if torch.compiler.is_dynamo_compiling():  # The checks need to see each operator run.
            return torch.compiler.disable(self.call)(function, *args, **kwargs)
        with self._lock:
            if self.engine.active_mode() is not None:
                return function(*args, **kwargs)
            self.engine.refresh()
            args = map_tuples(widen, args)
            kwargs = {name: map_tuples(widen, value) for name, value in kwargs.items()}
            return map_tensors(widen, self._checked(function, args, kwargs))

    def _checked(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        engine, mode = self.engine, CheckedMode(self.engine)
        before, inputs = Snapshot(engine.tree, engine.device), _fingerprint((args, kwargs))
        with mode.running():
            result = function(*args, **kwargs)
        for site in mode.sites.values():
            self._report(
                site.place,
                f"{site.place} ({site.operator}) left fp16's range, at {site.magnitude:,.0f}, and "
                "was redone in fp32. To spare that, add such an input to to_half's examples",
            )
        if not _is_spoilt([result, mode.alarms]):
            return result
        # No one operator shows an underflow that ends in 0/0, or an overflow written to a view.
        if inputs is None or inputs != _fingerprint((args, kwargs)):
            self._report("", "an output is not finite, and the call may have changed its inputs")
            return result
        self._report("", "an output was not finite in fp16, so the whole call was redone in fp32")
        before.restore()
        with CheckedMode(engine).running(engine.placement_with(engine.half_places())):
            return function(*args, **kwargs)

    def _report(self, place: str, message: str) -> None:
        if place not in self._reported:
            self._reported.add(place)
            logger.warning("%s", message)


class _GuardedForward:
    """Stands in for a module's ``forward``, so that ``half.encoder(x)`` is guarded too."""

    def __init__(self, guard: Guard, module: nn.Module) -> None:
        self.guard, self.module = guard, module
        self.replaced: Function | None = vars(module).get("forward")

    @property
    def __wrapped__(self) -> Function:
        """The module's own method, under the name at which libraries read its signature."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and self.guard.engine.active_mode():
            return self.__wrapped__(*args, **kwargs)
        return self.guard.call(self._placed, *args, **kwargs)

    def _placed(self, *args: Any, **kwargs: Any) -> Any:
        """Look ``forward`` up again: during a pass, that of an fp32 place has a wrapper."""
        return self.module.forward(*args, **kwargs)

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.replaced is not None:
            vars(self.module)["forward"] = self.replaced


def _is_spoilt(values: Any) -> bool:
    """Whether there is a NaN or ``+inf``. ``-inf`` is how logits are masked."""
    tops: list[Tensor] = []

    def look(tensor: Tensor) -> Tensor:
        if locate.is_dense_float(tensor):
            tops.append(tensor.detach().amax().float())
        return tensor

    map_tensors(look, values)
    return not all(top < math.inf for top in verdict.to_host(tops))


def _fingerprint(inputs: Any) -> list[tuple[int, int]] | None:
    """Changes if a call edits its inputs. None if they hold an object, such as a cache."""
    if not _is_plain(inputs):
        return None
    return [(id(tensor), torch_private.version(tensor)) for tensor in tensors_in(inputs)]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | Mapping):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor | int | float | str | None)
