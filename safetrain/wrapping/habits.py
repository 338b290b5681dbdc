"""What a module's outputs may be like without anything being wrong."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from safetrain.runtime.tensors import reals_in, to_host

Range = tuple[Tensor, Tensor]  # The lowest and the highest element.


def ranges_of(tensors: Sequence[Tensor], positions: Iterable[int]) -> dict[int, Range]:
    return {
        position: each.aminmax() if each.ndim else (each, each)
        for position in positions
        for each in reals_in(tensors[position])
    }


@dataclass
class Habits:
    """Of the calls of one module."""

    returns_no_floats: bool = False  # As for actions or tokens, in which no overflow would show.
    # The outputs that have held +inf or NaN in fp32 too, by position, and which of the two.
    excused: dict[int, float] = field(default_factory=dict)

    def checks(self, ranges: dict[int, Range]) -> list[Tensor]:
        """Scalars that must be neither NaN nor +inf."""
        return [
            highest.clamp(max=0) if position in self.excused else highest
            for position, (_, highest) in ranges.items()
            if not math.isnan(self.excused.get(position, 0))
        ]

    def excuse(self, ranges: dict[int, Range], inputs: Sequence[Tensor]) -> bool:
        """Of an fp32 pass, unless it has bad inputs or nothing but NaN. True if any is new."""
        highest = dict(zip(ranges, to_host([each[1] for each in ranges.values()]), strict=True))
        odd = {position: value for position, value in highest.items() if not value < math.inf}
        if not odd or all(map(math.isnan, highest.values())):
            return False
        if not all(each < math.inf for each in to_host([x.amax() for x in reals_in(inputs)])):
            return False
        self.excused = self.excused | odd
        return True
