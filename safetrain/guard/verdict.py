"""What a pass's result can mean. ``RESPONSES`` in ``guard.py`` says what is done about each."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from safetrain.guard.history import History
from safetrain.guard.repair.locate import Site
from safetrain.guard.results import PassResult

# At this norm, a scaled gradient of 2**24 elements has a typical one at 2**-14, which is fp16's
# smallest normal number.
FAINT = 2.0**-2


class Verdict(enum.Enum):
    GOOD = enum.auto()
    SCALE_TOO_HIGH = enum.auto()  # Forward is finite, and a lower scale cures backward.
    SCALE_TOO_LOW = enum.auto()  # The gradient is faint, or a higher scale cures its error.
    NOT_LINEAR = enum.auto()  # A custom function has been given scaled gradients, and minds.
    OVERFLOW = enum.auto()  # Some places fail in 16 bits and not in fp32.
    UNEXPLAINED = enum.auto()  # fp32 works, and no place is to blame.
    BAD_BATCH = enum.auto()  # It is not finite in fp32 either.
    ERROR = enum.auto()  # It raises in fp32 too, and no non-finite value explains that.
    INACCURATE = enum.auto()  # It is finite and differs from fp32, and some places cure that.
    NEEDS_FP32 = enum.auto()  # Likewise, and only a model that is all fp32 and unscaled does.
    INCURABLE = enum.auto()  # Likewise, and the policy or a 16-bit kernel rules that out.
    BOUNDED = enum.auto()  # The search for those places had to stop early.
    HEADROOM = enum.auto()  # Promoted places no longer need fp32.
    UNAUDITED = enum.auto()  # The comparison with fp32 could not be made.


@dataclass(frozen=True)
class Finding:
    """A verdict, with what its response needs to know."""

    verdict: Verdict
    scale: float | None = None
    sites: Sequence[Site] = ()
    cause: str = ""
    size: float = 0.0  # Of a relative error.
    functions: Sequence[str] = ()
    result: PassResult | None = None  # Of the fp32 pass that it rests on.


def is_faint(history: History, result: PassResult) -> bool:
    """Whether the gradient is very small, and the scale may rise."""
    limits = history.policy.loss_scale
    return history.scales and limits.dynamic and result.norm < FAINT and result.scale < limits.max
