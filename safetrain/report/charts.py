"""Line charts as inline SVG, coloured by the page's style sheet."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from safetrain.html import Markup, element, number
from safetrain.report.axes import Axis
from safetrain.report.series import Bucket, Series

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 200, 54, 14, 14, 20
_ROW_WIDTH, _CARD_MARGINS = 1170, 44
_MOST_DOTS = 30  # More points than this are drawn as a bare line.
_LOG_RATIO = 10  # A positive curve that peaks this far above its median gets a logarithmic axis.


class Mark(NamedTuple):
    """A dashed line at a step or a value."""

    at: float
    label: str
    colour: str


def chart(
    title: str,
    curves: Mapping[str, Series],
    last_step: int,
    *,
    remark: str = "",
    columns: int = 1,
    base: int | None = None,
    limit: Mark | None = None,
    moments: Sequence[Mark] = (),
) -> Markup:
    """A card with curves against the step. Where they are thinned, a band shows the extremes.

    ``columns`` is how many such cards share a row, so that text has one size in all of them.
    """
    width = _ROW_WIDTH // columns - _CARD_MARGINS
    caption = element("figcaption", element("b", title), element("span", remark))
    buckets = [bucket for series in curves.values() for bucket in series.buckets]
    if not buckets:
        return element("figure", caption, element("p", "No finite value."), class_="card")
    values = [value for bucket in buckets for value in (bucket.low, bucket.high)]
    y = _value_axis([*values, limit.at] if limit else values, base)
    frame = _Frame(Axis(0, max(last_step, 1)), y, width)
    parts = [*frame.grid(), *map(frame.moment, moments), limit and frame.limit(limit)]
    for index, series in enumerate(curves.values()):
        parts.append(element("g", *frame.curve(series.buckets), class_=f"c{index}"))
    size = {"viewBox": f"0 0 {width} {_HEIGHT}", "style": f"min-width:{width * 2 // 3}px"}
    picture = element("svg", *parts, **size, role="img", aria_label=title)
    names = [element("code", name, class_=f"c{index}") for index, name in enumerate(curves) if name]
    legend = element("div", *names, class_="legend") if names else None
    return element("figure", caption, element("div", picture, class_="plot"), legend, class_="card")


def _value_axis(values: list[float], base: int | None) -> Axis:
    positive = [value for value in values if value > 0]
    if base and positive:
        return Axis.around(min(positive), max(positive), base)
    low, high = min(values), max(values)
    skewed = low > 0 and high > _LOG_RATIO * statistics.median(values)
    return Axis.around(low, high, 10 if skewed else None)


@dataclass
class _Frame:
    steps: Axis
    values: Axis
    width: int

    def x(self, step: float) -> float:
        return round(_LEFT + self.steps.share(step) * (self.width - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(_HEIGHT - _BOTTOM - self.values.share(value) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def grid(self) -> Iterator[Markup]:
        for value, label in self.values.ticks():
            y = self.y(value)
            yield element("line", x1=_LEFT, x2=self.width - _RIGHT, y1=y, y2=y)
            yield element("text", label, x=_LEFT - 7, y=y, dy="0.35em", text_anchor="end")
        for step, label in self.steps.ticks(whole=True):
            yield element("text", label, x=self.x(step), y=_HEIGHT - 3, text_anchor="middle")

    def moment(self, mark: Mark) -> Markup:
        x, tip = self.x(mark.at), element("title", mark.label)
        return element("line", tip, x1=x, x2=x, y1=_TOP, y2=_HEIGHT - _BOTTOM, class_=mark.colour)

    def limit(self, mark: Mark) -> Markup:
        y = self.y(mark.at)
        line = element("line", x1=_LEFT, x2=self.width - _RIGHT, y1=y, y2=y, class_=mark.colour)
        return element("g", line, element("text", mark.label, x=_LEFT, y=y - 4, class_=mark.colour))

    def curve(self, buckets: Sequence[Bucket]) -> Iterator[Markup]:
        buckets = sorted(buckets, key=lambda bucket: bucket.step)
        if any(bucket.low < bucket.high for bucket in buckets):
            upper = [(bucket.step, bucket.high) for bucket in buckets]
            lower = [(bucket.step, bucket.low) for bucket in reversed(buckets)]
            yield element("polygon", points=self._points(upper + lower))
        yield element("polyline", points=self._points((b.step, b.mean) for b in buckets))
        for bucket in buckets if len(buckets) <= _MOST_DOTS else ():
            tip = element("title", f"step {number(bucket.step)}: {number(bucket.mean)}")
            yield element("circle", tip, cx=self.x(bucket.step), cy=self.y(bucket.mean), r=2.6)

    def _points(self, points: Iterable[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(step):g},{self.y(value):g}" for step, value in points)
