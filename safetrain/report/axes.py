"""Chart axes: a range, its round tick values and their labels."""

import math
from dataclasses import dataclass

from safetrain import html


@dataclass(frozen=True)
class Axis:
    """A linear axis, or a logarithmic one if it has a ``base``. The ends are in its own units."""

    low: float
    high: float
    base: int | None = None

    @staticmethod
    def around(low: float, high: float, base: int | None = None) -> "Axis":
        """An axis with a little room on both sides, even of a constant."""
        if base:
            low, high = math.log(low, base), math.log(high, base)
            room = max(0.04 * (high - low), 1 - (high - low) / 2)
            return Axis(low - room, high + room, base)
        size = max(abs(low), abs(high), 1e-100) if low or high else 1.0
        room = 0.05 * (high - low) if high - low > 1e-4 * size else size / 2
        return Axis(low - room, high + room)

    def share(self, value: float) -> float:
        """Where a value lies, from 0 at the low end to 1 at the high end."""
        if self.base:
            value = math.log(value, self.base) if value > 0 else self.low
        return min(1.0, max(0.0, (value - self.low) / (self.high - self.low)))

    def ticks(self, *, whole: bool = False) -> list[tuple[float, str]]:
        """At most six round values, with their labels."""
        rough = (self.high - self.low) / 5
        unit = 10.0 ** math.floor(math.log10(rough))
        gap = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        gap = max(gap, 1) if whole or self.base else gap
        marks = [n * gap for n in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]
        values = [float(self.base) ** mark for mark in marks] if self.base else marks
        return [(value, self._label(value, gap)) for value in values]

    def _label(self, value: float, gap: float) -> str:
        if self.base == 2:
            return "2" + str(round(math.log2(value))).translate(_SUPERSCRIPTS)
        for size, suffix in ((1e6, "M"), (1e3, "k")):
            if size <= abs(value) < 1000 * size and (self.base or gap >= size):
                return f"{value / size:g}{suffix}"
        return html.number(value)


_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
