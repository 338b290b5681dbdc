"""What has been learnt of one module's calls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from safetrain.runtime.tensors import reals_in, to_host

Range = tuple[Tensor, Tensor]  # The lowest and the highest element.
_BEYOND_ANY_LOSS = 2.0**32  # Half way, in its exponent, to a gradient whose square overflows.


def ranges_of(tensors: Sequence[Tensor], positions: Iterable[int]) -> dict[int, Range]:
    return {
        position: each.aminmax() if each.ndim else (each, each)
        for position in positions
        for each in reals_in(tensors[position])
    }


@dataclass
class CallRecord:
    """Outputs are known by their positions."""

    is_new: bool = True
    returns_no_floats: bool = False  # As for actions or tokens, in which no overflow would show.
    # The trained outputs that have held +inf or NaN in fp32 too, and which of the two.
    non_finite: dict[int, float] = field(default_factory=dict)
    # The ends of outputs' ranges that a mask or a metric leaves non-finite: 0 low, 1 high.
    masked: set[tuple[int, int]] = field(default_factory=set)
    calls_since_backward: int = 0
    gradient_sizes: dict[int, Tensor] = field(default_factory=dict)  # L1, in the latest backward.
    proven_scale: float | None = None  # The loss scale with which that succeeded.
    replays: bool = True  # Until a replay has given other outputs.
    faint_stage_at: float = -math.inf  # The step in which a stage's gradient was last too faint.

    def has_scaled_gradients(self) -> bool:
        """Whether the loop keeps doubling a loss scale of its own, and so waits to see a NaN."""
        return sum(to_host(list(self.gradient_sizes.values()))) > _BEYOND_ANY_LOSS

    def checks(self, ranges: dict[int, Range]) -> list[Tensor]:
        """Scalars that must be neither NaN nor +inf."""
        return [
            highest.clamp(max=0) if position in self.non_finite else highest
            for position, (_, highest) in ranges.items()
            if not math.isnan(self.non_finite.get(position, 0))
        ]

    def allow_non_finite(self, ranges: dict[int, Range], inputs: Sequence[Tensor]) -> bool:
        """Of an fp32 pass, unless it has bad inputs or nothing but NaN. True if any is new."""
        highest = dict(zip(ranges, to_host([each[1] for each in ranges.values()]), strict=True))
        odd = {position: value for position, value in highest.items() if not value < math.inf}
        if not odd or all(map(math.isnan, highest.values())):
            return False
        if not all(each < math.inf for each in to_host([x.amax() for x in reals_in(inputs)])):
            return False
        self.non_finite = self.non_finite | odd
        return True
