"""The parts of the report. Each is None when the run has nothing to put in it."""

import base64
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetrain import html
from safetrain.html import Markup, element, number
from safetrain.report.charts import Mark, chart
from safetrain.report.records import Run, as_number, mapping
from safetrain.report.series import Series

FP16_LARGEST = 65504.0
_MOST_CHARTS, _MOST_CURVES, _LAYERS_SHOWN, _MOST_LAYERS, _EVENTS_SHOWN = 60, 5, 10, 2000, 12
_PICTURE_BYTES = 20 * 2**20
_PICTURE_TYPES = {".png": "png", ".gif": "gif", ".jpg": "jpeg", ".jpeg": "jpeg", ".webp": "webp"}
_TITLES = {"train": "Training", "eval": "Evaluation"}
_EVENT_COLOURS = {"promoted": "c3", "rescaled": "c0", "dropped": "bad"}


def document(run: Run) -> Markup:
    kinds = [kind for kind in _TITLES if kind in run.curves] + sorted(run.curves.keys() - _TITLES)
    curves = [_curves(run, kind) for kind in kinds]
    parts = [
        _headlines(run),
        *curves,
        _pictures(run),
        _precision(run),
        _headroom(run),
        _config(run),
    ]
    return html.page(run.folder.resolve().name, _status(run), *parts)


def _status(run: Run) -> str:
    facts = [mapping(run.summary.get("precision")).get("dtype")]
    facts.append(f"{number(run.summary.get('steps', run.last_step))} steps")
    if not run.summary:
        facts.append("unfinished: there is no summary")
    elif (status := run.summary.get("status")) != "finished":
        facts.append(status)
    if run.unreadable_rows:
        facts.append(f"unreadable rows in metrics.jsonl: {run.unreadable_rows:,}")
    return " · ".join(str(fact) for fact in facts if fact)


def _headlines(run: Run) -> Markup:
    latest = {name: series.latest for name, series in run.curves.get("eval", {}).items()}
    metrics = mapping(run.summary.get("metrics")) or latest
    numbers = {name: as_number(value) for name, value in metrics.items()}
    figures = [(name, _shown(value)) for name, value in numbers.items() if value is not None]
    precision = mapping(run.summary.get("precision"))
    if isinstance(share := precision.get("half_fraction"), float):
        figures += [
            ("16-bit arithmetic", f"{share:.1%}"),
            ("promotions", number(len(_promoted(run)))),
            ("replayed steps", number(precision.get("replayed_steps", 0))),
            ("dropped steps", number(precision.get("dropped_steps", 0))),
        ]
    return html.tiles(figures)


def _curves(run: Run, kind: str) -> Markup | None:
    curves = run.curves[kind]
    names = sorted((name for name in curves if name != "loss_scale"), key=lambda n: n != "loss")
    columns = 2 if len(names) == 4 else min(3, len(names))
    charts = [
        chart(
            name, {"": curves[name]}, run.last_step, remark=_remark(curves[name]), columns=columns
        )
        for name in names[:_MOST_CHARTS]
    ]
    note = f"The first {len(charts)} of {len(names):,} curves." if names[_MOST_CHARTS:] else None
    grid = element("div", *charts, class_="grid" if columns == 3 else "grid roomy")
    return html.section(_TITLES.get(kind, kind.capitalize()), grid, note=note) if charts else None


def _remark(series: Series) -> str:
    gaps = f"{series.non_finite:,} not finite · " if series.non_finite else ""
    return f"{gaps}last {_shown(series.latest)}"


def _shown(value: float) -> str:
    return number(value) if math.isfinite(value) else "not finite"


def _precision(run: Run) -> Markup | None:
    parts = []
    if promoted := _promoted(run):
        setting = element("code", f"precision.fp32_modules=[{','.join(promoted)}]")
        parts.append(element("p", "To start with the promoted modules in fp32: ", setting))
    if scale := run.curves.get("train", {}).get("loss_scale"):
        moments = [Mark(e["step"], str(e.get("message", "")), _colour(e)) for e in run.events]
        drawing = chart(
            "loss scale",
            {"": scale},
            run.last_step,
            remark=("dashed lines are events · " if moments else "") + _remark(scale),
            base=2,
            moments=moments,
        )
        parts.append(element("div", drawing, class_="grid roomy"))
    if not parts and not run.events:
        return None
    counts = ", ".join(f"{count:,} {kind}" for kind, count in run.event_counts.items())
    note = f"Events: {counts}." if counts else "No event was recorded."
    return html.section("Precision", *parts, *_events(run.events), note=note)


def _promoted(run: Run) -> list[str]:
    names = mapping(run.summary.get("precision")).get("promoted")
    return [str(name) for name in names] if isinstance(names, list) else []


def _events(events: list[dict[str, Any]]) -> Iterator[Markup]:
    def table(shown: list[dict[str, Any]]) -> Markup:
        rows = (
            (
                event["step"],
                element("span", event["kind"], class_=f"badge {_colour(event)}"),
                element("code", event.get("module")),
                event.get("operator"),
                event.get("magnitude"),
                event.get("message"),
            )
            for event in shown
        )
        header = ("step", "kind", "module", "operator", "magnitude", "message")
        return html.table(header, rows, numeric=(0, 4))

    if events:
        yield table(events[:_EVENTS_SHOWN])
    if others := events[_EVENTS_SHOWN:]:
        yield _folded(f"{len(others):,} more", table(others))


def _colour(event: dict[str, Any]) -> str:
    return _EVENT_COLOURS.get(event["kind"], "warn")


def _headroom(run: Run) -> Markup | None:
    layers = [(name or "(whole model)", series) for name, series in run.activations.items()]
    if not layers:
        return None
    tightest = sorted(layers, key=lambda layer: -layer[1].peak)
    limit = Mark(FP16_LARGEST, "fp16's limit", "bad")
    curves = dict(tightest[:_MOST_CURVES])
    drawing = chart("largest activations", curves, run.last_step, base=10, limit=limit)
    parts = [element("div", drawing, class_="grid roomy"), _layers(tightest[:_LAYERS_SHOWN])]
    if len(layers) > _LAYERS_SHOWN:
        shown = layers[:_MOST_LAYERS]
        parts.append(_folded(f"{len(shown):,} of {len(layers):,} modules in order", _layers(shown)))
    note = "How many times each module's output could grow before it passes fp16's 65,504."
    return html.section("Headroom", *parts, note=note)


def _layers(layers: list[tuple[str, Series]]) -> Markup:
    def row(name: str, series: Series) -> tuple[object, ...]:
        peak = series.peak
        room = FP16_LARGEST / peak if peak > 0 else math.inf
        times = "none" if room < 1 else f"{room:,.1f}\N{MULTIPLICATION SIGN}" if room < 1e9 else ""
        bar = html.range_bar(peak, FP16_LARGEST)
        return element("code", name), bar, _shown(series.latest), _shown(peak), times

    header = ("module", "range used (log scale)", "latest", "largest", "headroom")
    return html.table(header, (row(*layer) for layer in layers), numeric=(2, 3, 4))


def _pictures(run: Run) -> Markup | None:
    figures, left_out, budget = [], [], _PICTURE_BYTES
    for path in sorted(filter(_is_picture, (run.folder / "pictures").glob("*"))):
        if path.stat().st_size > budget:
            left_out.append(path.name)
            continue
        content = path.read_bytes()
        budget -= len(content)
        kind, encoded = _PICTURE_TYPES[path.suffix.lower()], base64.b64encode(content).decode()
        image = element("img", src=f"data:image/{kind};base64,{encoded}", alt=path.stem)
        caption = element("figcaption", element("b", path.stem))
        figures.append(element("figure", caption, image, class_="card"))
    note = f"Too large for this page, and in pictures/: {', '.join(left_out)}" if left_out else None
    grid = element("div", *figures, class_="grid roomy")
    return html.section("Pictures", grid, note=note) if figures or left_out else None


def _is_picture(path: Path) -> bool:
    # A report gets passed around, so a link must not pull in a file from elsewhere.
    own_file = path.is_file() and not path.is_symlink() and not path.name.startswith(".")
    return own_file and path.suffix.lower() in _PICTURE_TYPES


def _config(run: Run) -> Markup | None:
    text = _folded("config.yaml", element("pre", run.config, class_="card scroll"))
    return html.section("Settings", text) if run.config else None


def _folded(label: str, content: Markup) -> Markup:
    return element("details", element("summary", label), content)
