"""A curve, or marks on the time axis, of any length in bounded memory."""

import math
from dataclasses import dataclass


@dataclass(slots=True)
class Bucket:
    """Consecutive points. Their extremes are kept, so that thinning hides no spike."""

    step: float
    mean: float
    low: float
    high: float
    count: int = 1

    def absorb(self, other: "Bucket") -> "Bucket":
        self.count += other.count
        weight = other.count / self.count
        self.step += (other.step - self.step) * weight
        self.mean += (other.mean - self.mean) * weight
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self


class Series:
    """At most ``capacity`` buckets, an even number: when they are full, neighbours merge."""

    def __init__(self, capacity: int) -> None:
        self.buckets: list[Bucket] = []
        self.latest = math.nan
        self.non_finite = 0
        self._capacity, self._bucket_size = capacity, 1

    def add(self, step: float, value: float) -> None:
        self.latest = value
        if not math.isfinite(value):
            self.non_finite += 1
            return
        point = Bucket(step, value, value, value)
        if self.buckets and self.buckets[-1].count < self._bucket_size:
            self.buckets[-1].absorb(point)
            return
        if len(self.buckets) == self._capacity:
            pairs = zip(self.buckets[::2], self.buckets[1::2], strict=True)
            self.buckets = [first.absorb(second) for first, second in pairs]
            self._bucket_size *= 2
        self.buckets.append(point)

    @property
    def is_steady(self) -> bool:
        """Whether every value was the same finite one."""
        ends = {end for bucket in self.buckets for end in (bucket.low, bucket.high)}
        return len(ends) == 1 and not self.non_finite

    @property
    def peak(self) -> float:
        """The largest value; infinite if any was not finite."""
        return math.inf if self.non_finite else max(bucket.high for bucket in self.buckets)


class Marks:
    """The steps at which something happened. Beyond ``capacity``, close ones share a mark."""

    def __init__(self, capacity: int) -> None:
        self.count = 0
        self._by_span: dict[int, int] = {}
        self._capacity, self._span = capacity, 1

    def add(self, step: int) -> None:
        self.count += 1
        self._by_span[step // self._span] = step
        while len(self._by_span) > self._capacity:
            self._span *= 2
            self._by_span = {each // self._span: each for each in self._by_span.values()}

    @property
    def steps(self) -> list[int]:
        return sorted(self._by_span.values())
