"""Learn, then trust: runs a module's call under plain torch.autocast once that is known to be safe.

A function mode costs host time for every operator. So the first calls of a kind are watched, and
afterwards only the modules in which the operator table has made a difference keep the mode.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from safetrain.compat import modes
from safetrain.compat.autograd import next_node_number, saved_tensors_are_hooked
from safetrain.precision import small_weights
from safetrain.precision.mode import PrecisionMode, switched
from safetrain.precision.native import Learner
from safetrain.precision.rules.pure import is_ordinary
from safetrain.precision.sizes import SeenSizes
from safetrain.runtime.tensors import Args, Function, Kwargs

QUIET_CALLS = 2  # Watched calls in a row that have to show nothing new.
# One call in this many is watched all the same, which costs about 1%. A prime fits no cycle.
PERIOD = 101
_MOST_KINDS = 4096  # A model whose state never repeats makes a new kind with each call.
_LONGEST_PAUSE = 1024  # Then a surprise's replay adds a thousandth.


@dataclass
class Record:
    """What has been learnt of one kind of call."""

    trusted: frozenset[str] = frozenset()  # The modules that run with no mode.
    watched: set[str] = field(default_factory=set)
    small_layers: list[str] | None = None  # Trusted ones that each call has run.
    # For each path through the code: how many autograd nodes and hooks it makes.
    paths: set[tuple[int, int]] = field(default_factory=set)
    sizes: SeenSizes = field(default_factory=SeenSizes)
    calls: int = 0
    renewals: int = 0  # The model's, when it was last learnt from.
    lessons: int = QUIET_CALLS + 1  # Calls that are still to be learnt from.
    pause: int = 0  # Calls that are to be watched after those, and not learnt from.
    penalty: int = 0  # The pause after a surprise. It keeps their replays to a few percent.


@dataclass
class Trust:
    """The records of one model."""

    records: dict[Hashable, Record] = field(default_factory=dict)
    shared: set[int] = field(default_factory=set)  # The ids of weights that several calls read.
    renewals: int = 0

    def renew(self) -> None:
        """Have the next call of each kind watched."""
        self.renewals += 1


class Router:
    """Decides, for each outermost module call of one pass, whether it is watched.

    ``state`` stands for all else that the calls depend on. Unless it ``trusts``, it only learns.
    """

    def __init__(
        self,
        trust: Trust,
        state: Hashable,
        is_saved: Callable[[Tensor], bool],
        *,
        trusts: bool,
        checks_outputs: bool,
    ) -> None:
        self._trust, self._state, self._is_saved = trust, state, is_saved
        self._trusts, self._checks_outputs = trusts, checks_outputs
        self._called: set[str] = set()
        self.trusted: dict[int, Record] = {}  # Those that this pass has relied on, by id.
        self.is_surprised = False  # Whether one of those calls has taken an unknown path.

    def distrust(self) -> None:
        """Have the kinds of call that this pass has relied on watched again."""
        for record in self.trusted.values():
            record.lessons, record.pause = 1, record.penalty
            record.penalty = min(4 * record.penalty + 4, _LONGEST_PAUSE)

    def route(
        self, mode: PrecisionMode, place: str, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        outer, mode.route = mode.route, None
        try:
            if (record := self._record_of(mode, place, args, kwargs)) is None:
                return forward(*args, **kwargs)
            record.calls += 1
            is_due = record.calls % PERIOD == 0 or record.renewals != self._trust.renewals
            if record.sizes.are_new(args, kwargs) or record.lessons or is_due or not self._trusts:
                return self._learn(mode, record, place, functools.partial(forward, *args, **kwargs))
            if record.pause:
                record.pause -= 1
                return forward(*args, **kwargs)
            mode.trusted, self.trusted[id(record)] = record.trusted, record
            record.penalty -= record.penalty > 0
            with modes.without_torch_function():
                mode.copies = copies = _cast_small_weights(mode, record)
            nodes, hooks = _counters()
            result = switched(mode, place not in record.trusted, forward, args, kwargs)
            # A watched call makes a node for each weight's cast.
            casts = len(copies.masters) if copies and copies.are_in_graph else 0
            self.is_surprised |= _path((nodes - casts, hooks)) not in record.paths
            return result
        finally:
            mode.route = outer
            mode.trusted = mode.copies = None

    def _record_of(
        self, mode: PrecisionMode, place: str, args: Args, kwargs: Kwargs
    ) -> Record | None:
        """None for the first call of a kind, which may never come again."""
        if modes.function_transforms_active():
            return None
        with modes.without_torch_function():
            key = (
                (place, place in self._called, self._state, mode.plan.places, self._checks_outputs),
                (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), mode.fp32),
                (torch.is_autocast_enabled(mode.device), torch.get_autocast_dtype(mode.device)),
                (mode.device, mode.dtype, saved_tensors_are_hooked()),
                *kwargs,
                *map(_kind, (*args, *kwargs.values())),
            )
        self._called.add(place)
        if (record := (records := self._trust.records).get(key)) is None:
            if len(records) >= _MOST_KINDS:
                records.clear()
            records[key] = Record()
        return record

    def _learn(
        self, mode: PrecisionMode, record: Record, place: str, call: Callable[[], Any]
    ) -> Any:
        trust, before = self._trust, _counters()
        shared, record.renewals = len(trust.shared), trust.renewals
        learner = Learner(trust.shared, self._is_saved, checks_outputs=self._checks_outputs)
        mode.route = learner.route
        with mode.observed_by(learner):
            result = learner.route(mode, place, call, (), {})
        layers = learner.small_layers()
        layers &= layers if record.small_layers is None else set(record.small_layers)
        # Autocast would copy their weights anew for each use.
        watched = learner.watched | (learner.repeated_layers() - layers)
        is_new = not watched <= record.watched or not record.paths
        record.watched |= watched
        record.trusted = frozenset((record.trusted | learner.seen) - record.watched)
        record.small_layers = sorted(layers & record.trusted)
        record.paths.add(_path(before))
        record.lessons = QUIET_CALLS if is_new else max(0, record.lessons - 1)
        if len(trust.shared) > shared:
            trust.renew()
        return result


def _cast_small_weights(mode: PrecisionMode, record: Record) -> small_weights.Copies | None:
    if not (record.small_layers and small_weights.can_be_used()):
        return None
    layers = map(mode.setup.scopes.tree.modules.__getitem__, record.small_layers)
    return small_weights.Copies(list(layers), mode.dtype)


def _counters() -> tuple[int, int]:
    return next_node_number(), RemovableHandle.next_id


def _path(before: tuple[int, int]) -> tuple[int, int]:
    return next_node_number() - before[0], RemovableHandle.next_id - before[1]


def _kind(value: Any) -> object:
    """What of an argument may well choose a branch, or an operator's dtype."""
    if isinstance(value, Tensor):
        return value.dtype, value.requires_grad, value.is_nested or 1 in value.shape
    if isinstance(value, float | int):
        return type(value), not value, is_ordinary(value)
    if isinstance(value, dict):
        return tuple(value)
    return value if isinstance(value, str) else type(value)
