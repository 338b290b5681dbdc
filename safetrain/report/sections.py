"""What each part of the report shows. ``templates/report.html`` lays them out."""

import base64
import json
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from markupsafe import Markup

from safetrain import html
from safetrain.html import number
from safetrain.report import charts
from safetrain.report.charts import Curve
from safetrain.report.records import (
    AUDITED,
    KEPT_EVENTS,
    PLACEMENTS,
    Run,
    as_number,
    mapping,
    own_pictures,
)
from safetrain.report.series import Series

FP16_LARGEST = 65504.0
_MOST_CHARTS, _MOST_CURVES, _LAYERS_SHOWN, _MOST_LAYERS = 60, 5, 10, 2000
_EVENTS_SHOWN = 10
_PICTURE_BYTES = 20 * 2**20
_TITLES = {"train": "Training", "eval": "Evaluation"}
_BASELINES = ("bicubic", "baseline")  # ``bicubic_psnr`` is drawn on the chart of ``psnr``.
_TIMELINE_LABELS = {AUDITED: "audit", "audit": "audit finding"}
EVENT_COLOURS = {  # In the order of the time axis's rows.
    AUDITED: "faint",
    "audit": "warn",
    "inaccurate": "bad",
    "promoted": "c3",
    "fp32_model": "c3",
    "demoted": "good",
    "rescaled": "c0",
    "dropped": "bad",
}


class Card(NamedTuple):
    """A chart with its words. An entry of the legend is a label, a colour and a shape."""

    title: str
    svg: Markup | None
    remark: str = ""
    legend: Sequence[tuple[str, str, str]] = ()


def document(run: Run) -> str:
    kinds = [kind for kind in _TITLES if kind in run.curves] + sorted(run.curves.keys() - _TITLES)
    pictures, large_pictures = _pictures(run)
    return html.render(
        "report.html",
        title=run.folder.resolve().name,
        subtitle=_status(run),
        figures=_headlines(run),
        sections=[section for kind in kinds if (section := _curves(run, kind))],
        pictures=pictures,
        large_pictures=large_pictures,
        precision=_precision(run),
        headroom=_headroom(run),
        config=run.config,
    )


def _status(run: Run) -> str:
    facts = [mapping(run.summary.get("precision")).get("dtype")]
    facts.append(f"{number(run.summary.get('steps', run.last_step))} steps")
    if not run.summary:
        facts.append("unfinished: there is no summary")
    elif (status := run.summary.get("status")) != "finished":
        facts.append(status)
    if cause := run.summary.get("stopped_by"):
        facts.append(f"stopped early by {cause}")
    if best := _best(run):
        facts.append(f"best checkpoint: {mapping(run.summary['best']).get('checkpoint', best[1])}")
    if run.unreadable_rows:
        facts.append(f"unreadable rows in metrics.jsonl: {run.unreadable_rows:,}")
    return " · ".join(str(fact) for fact in facts if fact)


def _best(run: Run) -> tuple[str, float, float] | None:
    """The best checkpoint's metric, step and value."""
    best = mapping(run.summary.get("best"))
    step, value = as_number(best.get("step")), as_number(best.get("value"))
    if step is None or value is None or not math.isfinite(step + value):
        return None
    return str(best.get("metric")), step, value


def _headlines(run: Run) -> list[tuple[str, str]]:
    latest = {name: series.latest for name, series in run.curves.get("eval", {}).items()}
    metrics = mapping(run.summary.get("metrics")) or latest
    numbers = {name: as_number(metrics[name]) for name in _with_baselines(metrics)}
    figures = [(name, _shown(value)) for name, value in numbers.items() if value is not None]
    precision = mapping(run.summary.get("precision"))
    if isinstance(share := precision.get("half_fraction"), float):
        figures += [
            ("16-bit arithmetic", f"{share:.1%}"),
            ("modules in fp32", number(len(_promoted(run)))),
            ("replayed steps", number(precision.get("replayed_steps", 0))),
            ("dropped steps", number(precision.get("dropped_steps", 0))),
        ]
    if error := _uncured_error(run):
        figures.append(("uncured error", error))
    return figures


def _with_baselines(names: Mapping[str, object]) -> dict[str, dict[str, str]]:
    """Each metric that is no other's baseline, with its own baselines' names by their labels."""
    found = {}
    for name in names:
        group, slash, metric = name.rpartition("/")
        candidates = {label: f"{group}{slash}{label}_{metric}" for label in _BASELINES}
        found[name] = {label: other for label, other in candidates.items() if other in names}
    taken = {other for baselines in found.values() for other in baselines.values()}
    return {name: baselines for name, baselines in found.items() if name not in taken}


def _curves(run: Run, kind: str) -> dict[str, Any] | None:
    curves = run.curves[kind]
    metrics = _with_baselines(curves)
    names = sorted((name for name in metrics if name != "loss_scale"), key=lambda n: n != "loss")
    if not names:
        return None
    rates = [name for name in names if kind == "train" and name.partition("_")[0] == "lr"]
    steady = {name: number(curves[name].latest) for name in rates if curves[name].is_steady}
    names = [name for name in names if name not in steady]
    return {
        "title": _TITLES.get(kind, kind.replace("_", " ").capitalize()),
        "steady": steady,
        "cards": [_metric(run, kind, name, metrics[name]) for name in names[:_MOST_CHARTS]],
        "left_out": len(names[_MOST_CHARTS:]),
    }


def _metric(run: Run, kind: str, name: str, baselines: Mapping[str, str]) -> Card:
    series, legend, star, moments = run.curves[kind][name], [], None, []
    curves = [Curve(series, "c0")]
    for label, other in baselines.items():
        curves.append(Curve(run.curves[kind][other], "faint", dashed=True))
        legend.append((f"{label} {_shown(curves[-1].series.latest)}", "faint", "dashed"))
    if kind == "eval" and (best := _best(run)) and best[0] == name:
        star = best[1:]
        legend.append((f"best: {number(best[2])} at step {number(int(best[1]))}", "warn", "star"))
    if (kind, name) == ("train", "loss"):
        changes = [event for event in run.events if event["kind"] in PLACEMENTS]
        moments = [(event["step"], _colour(event["kind"])) for event in changes]
        legend += dict.fromkeys((e["kind"], _colour(e["kind"]), "dotted") for e in changes)
    svg = charts.lines(curves, run.last_step, star=star, moments=moments)
    return Card(name, svg, _remark(series), legend)


def _remark(series: Series) -> str:
    gaps = f"{series.non_finite:,} not finite · " if series.non_finite else ""
    return f"{gaps}last {_shown(series.latest)}"


def _shown(value: float) -> str:
    return number(value) if math.isfinite(value) else "not finite"


def _precision(run: Run) -> dict[str, Any]:
    cards, steady_scale = [_timeline(run)] if run.marks else [], None
    if scale := run.curves.get("train", {}).get("loss_scale"):
        if not scale.is_steady:
            drawing = charts.lines([Curve(scale, "c0")], run.last_step, base=2)
            cards.append(Card("loss scale", drawing, _remark(scale)))
        elif scale.latest != 1:  # Only fp16 scales its loss.
            steady_scale = number(scale.latest)
    return {
        "cards": cards,
        "steady_scale": steady_scale,
        "override": _override(_promoted(run)),
        "uncured_error": _uncured_error(run),
        "events": _event_tables(run),
        "counts": ", ".join(f"{count:,} {kind}" for kind, count in run.event_counts.items()),
    }


def _event_tables(run: Run) -> list[list[tuple[int, str, str, str]]]:
    """The events in view, where routine ones give way to the rest, and those behind a fold."""
    events = run.events
    ranked = sorted(range(len(events)), key=lambda n: events[n]["kind"] not in KEPT_EVENTS)
    parts = ranked[:_EVENTS_SHOWN], ranked[_EVENTS_SHOWN:]
    return [[_event_row(events[n]) for n in sorted(part)] for part in parts]


def _event_row(event: dict[str, Any]) -> tuple[int, str, str, str]:
    message = re.sub(r"^step \d+: ", "", str(event.get("message") or ""))
    return event["step"], event["kind"], _colour(event["kind"]), message


def _override(places: list[str]) -> str | None:
    # Quoted, as a module such as 1.10 would be read as a number.
    entries = json.dumps(places, ensure_ascii=False, separators=(",", ":"))
    return shlex.quote(f"precision.fp32_modules={entries}") if places else None


def _timeline(run: Run) -> Card:
    kinds = [kind for kind in EVENT_COLOURS | run.marks if kind in run.marks]
    rows = {_TIMELINE_LABELS.get(k, k): (run.marks[k].steps, _colour(k)) for k in kinds}
    thinned = [kind for kind in kinds if run.marks[kind].count < run.event_counts[kind]]
    remark = f"only some recorded: {', '.join(thinned)}" if thinned else "by step"
    return Card("audits and events", charts.timeline(rows, run.last_step), remark)


def _promoted(run: Run) -> list[str]:
    names = mapping(run.summary.get("precision")).get("promoted")
    return [str(name) for name in names] if isinstance(names, list) else []


def _uncured_error(run: Run) -> str | None:
    """By the summary; a run that has none yet has only its events to tell."""
    sizes = [event.get("magnitude") for event in run.events if event["kind"] == "inaccurate"]
    size = mapping(run.summary.get("precision")).get("uncured_error", sizes[-1] if sizes else None)
    return f"{number(float(f'{100 * size:.3g}'))}%" if isinstance(size, int | float) else None


def _colour(kind: str) -> str:
    return EVENT_COLOURS.get(kind, "warn")


def _headroom(run: Run) -> dict[str, Any] | None:
    layers = [(name or "(whole model)", series) for name, series in run.activations.items()]
    if not layers:
        return None
    tightest = sorted(layers, key=lambda layer: -layer[1].peak)
    drawn = [(name, series, f"c{n}") for n, (name, series) in enumerate(tightest[:_MOST_CURVES])]
    curves = [Curve(series, colour) for _, series, colour in drawn]
    legend = [("fp16's limit", "bad", "dashed"), *((name, c, "solid") for name, _, c in drawn)]
    svg = charts.lines(curves, run.last_step, base=10, limit=FP16_LARGEST)
    return {
        "card": Card("largest activations", svg, legend=legend),
        "tightest": [_layer(*layer) for layer in tightest[:_LAYERS_SHOWN]],
        "in_order": [_layer(*layer) for layer in layers[:_MOST_LAYERS]],
        "count": len(layers),
        "limit": FP16_LARGEST,
    }


def _layer(name: str, series: Series) -> tuple[str, float, tuple[str, ...]]:
    peak = series.peak
    room = FP16_LARGEST / peak if peak > 0 else math.inf
    factor = f"{room:,.{int(room < 100)}f}\N{MULTIPLICATION SIGN}"
    times = "none" if room < 1 else factor if room < 1e9 else ""
    return name, peak, (_shown(series.latest), _shown(peak), times)


def _pictures(run: Run) -> tuple[list[tuple[str, str]], list[str]]:
    """Each picture's name and data address, and the files that are beyond the page's budget."""
    pictures, left_out, budget = [], [], _PICTURE_BYTES
    for path in own_pictures(run.folder):
        if path.stat().st_size > budget:
            left_out.append(path.name)
            continue
        content = path.read_bytes()
        budget -= len(content)
        kind, encoded = path.suffix[1:], base64.b64encode(content).decode()
        pictures.append((path.stem, f"data:image/{kind};base64,{encoded}"))
    return pictures, left_out
