"""The page that ``python -m safetrain.run --report`` writes, about one run or a comparison."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from safetrain import html
from safetrain.report import charts
from safetrain.report.sections import EVENT_COLOURS, Card
from safetrain.report.series import Series

Run = Mapping[str, Any]
_POINTS = 200
_MOST_EVENTS = 100
# A colour, and whether the line is dashed. safetrain is last, and so is drawn on top.
_STYLES = {
    "fp32": ("faint", False),
    "fp32, nudged": ("faint", True),
    "torch.amp": ("c2", False),
    "torch.amp, settled": ("c2", True),
    "safetrain": ("c0", False),
}


def document(
    command: str,
    runs: Sequence[Run],
    table: Sequence[Sequence[str]],
    models: Sequence[tuple[Mapping[str, Any], str]],
    verdict: str | None,
) -> str:
    """``table`` begins with its heading, and each of ``models`` comes with its closing line."""
    styled = [(run, _STYLES[run["name"]]) for run in runs]
    cards = [_card("Loss", "by update", [(run, run["losses"], style) for run, style in styled])]
    if len(runs) > 1:
        gaps = [(run, _gaps(run, runs[0]), style) for run, style in styled[1:]]
        cards.append(_card("Distance from fp32", "of each update's loss", gaps))
    events = [
        (x["step"], x["kind"], EVENT_COLOURS.get(x["kind"], "faint"), f"{model['name']}: {text}")
        for model, _ in models
        for x in model["events"]
        for text in [x["message"].partition(": ")[2]]
    ]
    return html.render(
        "script.html",
        title=command,
        subtitle="One run under safetrain" if verdict is None else "Runs from one seed",
        figures=[],
        verdict=verdict,
        table=table,
        errors=[(run["name"], run["error"]) for run in runs if run["error"]],
        cards=cards,
        models=[(model["name"], text) for model, text in models],
        events=sorted(events)[-_MOST_EVENTS:],
    )


def _gaps(run: Run, reference: Run) -> list[float | None]:
    """A gap of 0 has no place on a logarithmic axis."""
    pairs = zip(run["losses"], reference["losses"], strict=False)
    return [None if None in (x, y) else abs(x - y) or None for x, y in pairs]


def _card(
    title: str, remark: str, lines: Sequence[tuple[Run, Iterable[float | None], tuple[str, bool]]]
) -> Card:
    curves, legend = [], []
    for run, values, (colour, dashed) in lines:
        series = Series(_POINTS)
        for step, value in enumerate(values, 1):
            series.add(step, math.nan if value is None else value)
        if series.buckets:
            curves.append(charts.Curve(series, colour, dashed))
        label = run["name"] if series.buckets else f"{run['name']} (no curve)"
        legend.append((label, colour, "dashed" if dashed else "solid"))
    last = max(run["updates"] for run, _, _ in lines)
    return Card(title, charts.lines(curves, last), remark, legend)
