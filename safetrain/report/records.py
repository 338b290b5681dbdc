"""Reading a run folder. The run may be unfinished or killed, so any file may be absent or torn."""

import itertools
import json
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetrain.report.series import Marks, Series

PLACEMENTS = ("promoted", "demoted", "fp32_model")  # The events that change where fp32 runs.
KEPT_EVENTS = (*PLACEMENTS, "audit", "inaccurate")  # The Trainer writes every one of these.
AUDITED = "audited"  # The kind of row that says that a step was compared with fp32.
PICTURE_LIST = ".pictures.json"  # The names of those in pictures/ that the run has saved.
_LATEST_EVENTS = 200  # Of each kind but the placements.
_CURVE_POINTS, _HEADROOM_POINTS, _MARKS = 240, 60, 120
# Far beyond fp32, yet small enough for the arithmetic of a chart to stay finite.
_LARGEST = 1e100


@dataclass
class Run:
    """What the report shows, in memory that does not grow with the number of steps."""

    folder: Path
    config: str
    summary: dict[str, Any]
    last_step: int = 0
    unreadable_rows: int = 0
    curves: dict[str, dict[str, Series]] = field(default_factory=dict)  # By kind of row, then key.
    activations: dict[str, Series] = field(default_factory=dict)  # The largest, by module.
    marks: dict[str, Marks] = field(default_factory=dict)  # Audits, and events by kind.
    event_counts: Counter[str] = field(default_factory=Counter)
    kept_events: dict[str, deque[tuple[int, dict[str, Any]]]] = field(default_factory=dict)

    @property
    def events(self) -> list[dict[str, Any]]:
        """Every promotion and demotion, and the latest of each other kind, as they happened."""
        numbered = itertools.chain(*self.kept_events.values())
        return [event for _, event in sorted(numbered, key=lambda pair: pair[0])]

    def add(self, row: dict[str, Any]) -> None:
        step, kind = as_number(row.get("step")), row.get("kind", "train")
        if step is None or not math.isfinite(step) or not isinstance(kind, str):
            self.unreadable_rows += 1
            return
        self.last_step = max(self.last_step, int(step))
        if kind == "event":
            self._add_event(int(step), mapping(row.get("event")), row.get("count"))
        elif kind == AUDITED and len(row) == 2:  # With values, it is a Trainer's own.
            self.marks.setdefault(kind, Marks(_MARKS)).add(int(step))
        elif kind == "headroom":
            _extend(self.activations, step, mapping(row.get("modules")), _HEADROOM_POINTS)
        else:
            values = {key: value for key, value in row.items() if key not in ("step", "kind")}
            _extend(self.curves.setdefault(kind, {}), step, values, _CURVE_POINTS)

    def _add_event(self, step: int, event: dict[str, Any], count: object) -> None:
        kind = str(event.get("kind", "event"))
        # Its own step counts an optimizer's updates, of which a Trainer's step may have several.
        event = {**event, "kind": kind, "step": step}
        self.marks.setdefault(kind, Marks(_MARKS)).add(step)
        kept = deque[Any](maxlen=None if kind in PLACEMENTS else _LATEST_EVENTS)
        self.kept_events.setdefault(kind, kept).append((self.event_counts.total(), event))
        # The Trainer thins frequent events, and each row then says how many there have been.
        self.event_counts[kind] = count if type(count) is int else self.event_counts[kind] + 1


def read_run(folder: Path) -> Run:
    config = b"".join(_lines(folder / "config.yaml")).decode(errors="replace")
    run = Run(folder, config, _parsed(b"".join(_lines(folder / "summary.json"))))
    for line in _lines(folder / "metrics.jsonl"):
        if line.strip():
            run.add(_parsed(line))
    return run


def own_pictures(folder: Path) -> list[Path]:
    """The pictures that a run has saved. Any other in ``pictures/`` is the user's private one."""
    # A report gets passed around, so a link must not pull in a file from elsewhere.
    files = (path for path in sorted((folder / "pictures").glob("[!.]*")) if path.is_file())
    files = (path for path in files if not path.is_symlink() and path.suffix in (".png", ".gif"))
    if not (folder / PICTURE_LIST).exists():  # The run of an earlier release.
        return list(files)
    names = _parsed((folder / PICTURE_LIST).read_bytes()).get("pictures")
    return [path for path in files if isinstance(names, list) and path.name in names]


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_number(value: object) -> float | None:
    """None for what is no number. JSON's null, which stands for NaN and inf, gives NaN."""
    if isinstance(value, int | float):
        return float(value) if abs(value) < _LARGEST else math.nan
    return math.nan if value is None else None


def _extend(curves: dict[str, Series], step: float, values: dict[str, Any], capacity: int) -> None:
    for name, value in values.items():
        if (number := as_number(value)) is not None:
            if name not in curves:
                curves[name] = Series(capacity)
            curves[name].add(step, number)


def _lines(path: Path) -> Iterator[bytes]:
    if path.is_file():
        with path.open("rb") as file:
            yield from file


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        return mapping(json.loads(text))
    except (ValueError, RecursionError):
        return {}
