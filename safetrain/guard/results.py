"""What a pass is asked for, the scalars by which it is judged, and what it gives."""

from __future__ import annotations

import dataclasses
import enum
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.guard import gradients
from safetrain.guard.gradients import Gradients, Graph
from safetrain.guard.state.buffers import BufferCheck, Buffers, joined_norms
from safetrain.precision.mode import Observer, Signals
from safetrain.precision.plan import Plan
from safetrain.runtime.ranks import Ranks

FP16_MAX = torch.finfo(torch.float16).max
MARGIN = 4  # A value is safe in fp16 if it could be this many times larger.
_SAFE_MAX = FP16_MAX / MARGIN


class PassSpec(NamedTuple):
    """How to run a pass."""

    plan: Plan
    scale: float | None = None  # By default, the scale of the loss that it turns out to compute.
    backward: bool = True
    trial: bool = False  # It is only to learn from: eager, and apart from earlier gradients.
    probe: bool = False  # It measures the largest 16-bit gradient.
    test: float | None = None  # The size of the gradients on which it tests custom functions.
    shielded: bool = True  # A NaN is kept from kernels that would assert.
    observers: Sequence[Observer] = ()
    measured: frozenset[str] = frozenset()  # fp32 places whose headroom it measures.


class Failure(enum.Enum):
    ERROR = "it raised"
    FORWARD = "an output or a buffer is not finite"
    BACKWARD = "only a gradient is not finite"


@dataclass(frozen=True)
class PassResult:
    """What a pass gave. All ranks have the same failure, norm, flags and places."""

    failure: Failure | None
    scale: float = 1.0
    output: Any = None  # What the function returned.
    error: Exception | None = None  # This rank's.
    gradients: Gradients = field(default_factory=dict)  # Still scaled.
    norm: float = 0.0  # Of those.
    may_hide_overflow: bool = False  # Whether an overflow may have turned finite.
    peak: float = 0.0
    in_fp32: bool = False  # Whether it is the last resort, which says nothing of 16 bits.
    untested: bool = False  # Whether it has met a custom function that may not be linear.
    near_overflow: Sequence[str] = ()  # The measured places that lack headroom for fp16.

    @property
    def ok(self) -> bool:
        return self.failure is None

    @property
    def forward_ok(self) -> bool:
        return self.failure in (None, Failure.BACKWARD)


class Objective(NamedTuple):
    """What a pass has to check and to differentiate."""

    output: Any
    checks: list[Tensor]  # Scalars, none of which may be NaN or +inf.
    overflow_flags: Sequence[Tensor] = ()  # Likewise, or an overflow is suspected.
    roots: Sequence[Any] = ()  # Tensors or gradient edges.
    seeds: Callable[[float], list[Tensor]] = lambda scale: []  # Their gradients at a loss scale.
    graph: Graph | None = None  # What lies behind them, if that is known.


class Checks:
    """The device scalars by which a pass is judged, and what their values mean."""

    def __init__(
        self,
        unchecked: PassResult,
        objective: Objective,
        signals: Signals,
        buffers: Buffers,
        peaks: list[Tensor],
    ) -> None:
        self.unchecked, self._buffers = unchecked, BufferCheck(buffers)
        self._measured = sorted(signals.measured)
        self._sized = [place for place, _ in signals.sizes]
        self.norms = joined_norms(gradients.all_stored(unchecked.gradients.values()))
        groups = (
            [*objective.checks, *signals.alarms],
            [*objective.overflow_flags, *signals.overflow_flags],
            self._buffers.norms,
            self.norms,
            peaks,
            [size for _, size in signals.sizes],
        )
        self.scalars, self._counts = list(itertools.chain(*groups)), list(map(len, groups))

    def result(self, values: list[float], ranks: Ranks) -> PassResult:
        """``values`` are those of ``scalars``."""
        rest = iter(values)
        checks, overflow_flags, buffer_norms, norms, peaks, sizes = (
            list(itertools.islice(rest, count)) for count in self._counts
        )
        near_overflow = {
            each for each, size in zip(self._sized, sizes, strict=True) if size > _SAFE_MAX
        }
        # The squares too must be finite, or an optimizer's state would not be.
        bad_forward, bad_gradients, may_hide_overflow, untested, squares, *lacking = ranks.sum(
            [
                not (self._buffers.passes(buffer_norms) and all(c < math.inf for c in checks)),
                not all(map(math.isfinite, norms)),
                not all(each < math.inf for each in overflow_flags),
                self.unchecked.untested,
                sum(map(operator.mul, norms, norms)),
                *(place in near_overflow for place in self._measured),
            ]
        )
        return dataclasses.replace(
            self.unchecked,
            failure=Failure.FORWARD if bad_forward else Failure.BACKWARD if bad_gradients else None,
            norm=math.sqrt(squares),
            may_hide_overflow=bool(may_hide_overflow),
            untested=bool(untested),
            peak=max(peaks, default=0.0),
            near_overflow=list(itertools.compress(self._measured, lacking)),
        )
