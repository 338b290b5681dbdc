"""Charts against the step, drawn by matplotlib as inline SVG in the page's own colours.

Titles and legends are left to the page, where they can wrap.
"""

import contextlib
import io
import math
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import matplotlib.style
from markupsafe import Markup
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from safetrain import html
from safetrain.report.series import Series

# In points, which are the SVG's units. A card is about as many pixels wide on a phone.
_WIDTH, _HEIGHT, _FONT = 330, 200, 12
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 18, 8, 22
_MOST_DOTS = 30  # More points than this are drawn as a bare line.
_LOG_RATIO = 10  # A positive curve that peaks this far above its median gets a logarithmic axis.
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
# matplotlib draws in stand-ins for the style sheet's colours, which differ by day and night.
_COLOURS = ("c0", "c1", "c2", "c3", "c4", "good", "warn", "bad", "ink", "faint", "line")
_STAND_INS = {name: f"#abcd{index:02x}" for index, name in enumerate(_COLOURS)}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "safetrain",
    "font.size": _FONT,
    "text.parse_math": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.edgecolor": _STAND_INS["line"],
    "grid.color": _STAND_INS["line"],
    "xtick.color": _STAND_INS["faint"],
    "ytick.color": _STAND_INS["faint"],
    "ytick.left": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
}


class Curve(NamedTuple):
    """A series and how to draw it."""

    series: Series
    colour: str
    dashed: bool = False


def lines(
    curves: Sequence[Curve],
    last_step: int,
    *,
    base: int | None = None,
    limit: float | None = None,
    star: tuple[float, float] | None = None,
    moments: Sequence[tuple[int, str]] = (),
) -> Markup | None:
    """Curves, with a band for the extremes where they are thinned. None if nothing is finite.

    ``base`` asks for a logarithmic axis, and ``moments`` are steps to mark, each in its colour.
    """
    values = [v for curve in curves for b in curve.series.buckets for v in (b.low, b.high)]
    if not values:
        return None
    with _axes(last_step, _HEIGHT, _LEFT) as axes:
        _value_axis(axes, values if limit is None else [*values, limit], base)
        for curve in curves:
            _draw(axes, curve)
        if limit is not None:
            axes.axhline(limit, color=_STAND_INS["bad"], linestyle="--", linewidth=1)
        for step, colour in dict.fromkeys(moments):
            axes.axvline(step, color=_STAND_INS[colour], linestyle=":", linewidth=1.2)
        if star is not None:
            axes.plot(
                *star, "*", color=_STAND_INS["warn"], markersize=13, clip_on=False, gid="best"
            )
        return _svg(axes)


def timeline(rows: Mapping[str, tuple[Sequence[int], str]], last_step: int) -> Markup:
    """A row for each name, with a mark in its colour at each of its steps."""
    height = _TOP + _BOTTOM + 2 * _FONT * len(rows)
    with _axes(last_step, height, left=9 * _FONT) as axes:
        for row, (steps, colour) in enumerate(rows.values()):
            places, name = sorted(set(steps)), f"events-{row}"
            style: dict[str, Any] = {"color": _STAND_INS[colour], "clip_on": False, "gid": name}
            axes.plot(places, [row] * len(places), "D", markersize=5, **style)
        axes.set_yticks(range(len(rows)), list(rows))
        axes.tick_params("y", pad=6)  # Clear of a mark at step 0.
        axes.set_ylim(len(rows) - 0.5, -0.5)
        return _svg(axes)


@contextlib.contextmanager
def _axes(last_step: int, height: int, left: int) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]):  # Whatever the user's own style is.
        figure = Figure((_WIDTH / 72, height / 72))
        size = (_WIDTH - left - _RIGHT) / _WIDTH, (height - _TOP - _BOTTOM) / height
        axes = figure.add_axes((left / _WIDTH, _BOTTOM / height, *size))
        axes.set_xlim(0, max(last_step, 1))
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(lambda step, _: _label(step))
        yield axes


def _value_axis(axes: Axes, values: list[float], base: int | None) -> None:
    low, high = min(values), max(values)
    positive = [value for value in values if value > 0]
    if base is None and low > 0 and high > _LOG_RATIO * statistics.median(values):
        base = 10
    if base and positive:
        ends = [math.log(end, base) for end in (min(positive), max(positive))]
        # At least two powers of the base are in view, so that the axis can be read.
        room = max(0.04 * (ends[1] - ends[0]), 1 - (ends[1] - ends[0]) / 2)
        bottom, top = max(ends[0] - room, -300), max(ends[1] + room, -298)
        powers = range(math.ceil(bottom), math.floor(top) + 1)
        powers = powers[:: math.ceil(len(powers) / 6)]
        ticks = [float(base) ** power for power in powers]
        if base == 10 and top - bottom < 3:
            halfway = (3 * 10.0**power for power in range(powers[0] - 1, powers[-1] + 1))
            ticks = sorted(ticks + [each for each in halfway if base**bottom <= each <= base**top])
        labels = ["2" + str(power).translate(_SUPERSCRIPTS) for power in powers]
        axes.set_yscale("log")
        axes.minorticks_off()
        axes.set_ylim(base**bottom, base**top)
        axes.set_yticks(ticks, labels if base == 2 else list(map(_label, ticks)))
    else:
        size = max(abs(low), abs(high), 1e-100) if low or high else 1.0
        # Five digits could not tell apart the ticks of a narrower range.
        room = 0.06 * (high - low) if high - low > 5e-4 * size else size / 2
        axes.set_ylim(low - room, high + room)
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(lambda value, _: _label(value * (abs(value) > room / 1e6)))


def _label(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1000 * size:
            return f"{value / size:.5g}{suffix}"
    return html.number(float(value))


def _draw(axes: Axes, curve: Curve) -> None:
    buckets = sorted(curve.series.buckets, key=lambda bucket: bucket.step)
    steps, colour = [bucket.step for bucket in buckets], _STAND_INS[curve.colour]
    if any(bucket.low < bucket.high for bucket in buckets):
        lows, highs = [b.low for b in buckets], [b.high for b in buckets]
        axes.fill([*steps, *steps[::-1]], [*highs, *lows[::-1]], colour, alpha=0.16, gid="band")
    means = [bucket.mean for bucket in buckets]
    if curve.dashed and len(set(means)) == 1:
        axes.axhline(means[0], color=colour, linestyle="--", linewidth=1.4, gid="baseline")
        return
    axes.plot(
        steps,
        means,
        ("--" if curve.dashed else "-") + "o" * (len(buckets) <= _MOST_DOTS),
        color=colour,
        markersize=4,
        clip_on=min(means, default=1) <= 0 and axes.get_yscale() == "log",
        gid="baseline" if curve.dashed else "curve",
    )


def _svg(axes: Axes) -> Markup:
    file = io.StringIO()
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    cast(Figure, axes.figure).savefig(file, format="svg", transparent=True, metadata=metadata)
    text = "<svg" + file.getvalue().partition("<svg")[2]
    for name, stand_in in _STAND_INS.items():
        text = text.replace(stand_in, f"var(--{name})")
    # Inside HTML it needs no namespace or font of its own, and a group's name is not unique.
    text = re.sub(r' xmlns(:\w+)?="[^"]*"|font(-family|-size)?: [^;"]*;? ?', "", text)
    return Markup(re.sub(r"\s+", " ", text.replace("<g id=", "<g class=")))
