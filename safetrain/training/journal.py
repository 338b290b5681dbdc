"""``metrics.jsonl``: rows wait on the device, are written in bulk, and are cut back at a resume."""

import collections
import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetrain import atomic
from safetrain.report.records import AUDITED, KEPT_EVENTS
from safetrain.runtime.ranks import Ranks
from safetrain.training import metrics, run_folder
from safetrain.training.loggers import Logger
from safetrain.training.pictures import Pictures, write_pictures
from safetrain.training.strategies import SharedPrecision

# Of each kind, this many events are written, and later only those whose count is a power of two.
_EVENTS_IN_FULL = 32


@dataclasses.dataclass
class _Row:
    step: int
    kind: str
    parts: list[dict[str, Any]]  # One for each batch of an accumulated step.


class Journal:
    """Everything that a run records as it goes. The main rank writes."""

    def __init__(self, ranks: Ranks, pictures: Pictures) -> None:
        self.latest: dict[str, Any] = {}
        self.event_counts: collections.Counter[str] = collections.Counter()
        self._ranks, self._pictures = ranks, pictures
        self._loggers: list[Logger] = []
        self._waiting: list[_Row] = []
        self._lines = 0
        self._events_seen = self._audits_seen = self._audited_at = 0

    def open(
        self, run: Path, step: int, precision: SharedPrecision, loggers: Sequence[Logger]
    ) -> None:
        """Start after ``step``, removing the rows that were written after its checkpoint."""
        self._run, self._path = run, run / run_folder.METRICS
        self._events_seen = precision.event_count
        self._lines = self._ranks.on_main(self._cut_back)
        for logger in loggers if self._ranks.is_main else ():
            logger.open(run, step)
            self._loggers.append(logger)

    def _cut_back(self) -> int:
        with run_folder.writing(self._path), self._path.open("a+b") as file:
            file.seek(0)
            lines = itertools.islice(file, self._lines)
            sizes = [len(line) for line in lines if line.endswith(b"\n")]
            file.truncate(sum(sizes))
        return len(sizes)

    def close(self) -> None:
        """Let the loggers finish."""
        for logger in self._loggers:
            logger.close()

    def add(self, step: int, kind: str, *parts: dict[str, Any]) -> None:
        """Queue a row. A train row is the mean of its ``parts`` on all ranks."""
        self._waiting.append(_Row(step, kind, list(parts)))

    @contextlib.contextmanager
    def discarding(self) -> Iterator[None]:
        """Forget the rows and pictures that a block adds."""
        rows, pictures = list(self._waiting), dict(self._pictures.waiting)
        try:
            yield
        finally:
            self._waiting, self._pictures.waiting = rows, pictures

    def add_events(self, step: int, precision: SharedPrecision) -> None:
        """Queue the audits and events since the last call. Frequent kinds of event are thinned."""
        if precision.audits > self._audits_seen and step != self._audited_at:
            self._audited_at = step
            self.add(step, AUDITED, {})
        self._audits_seen = precision.audits
        new, self._events_seen = precision.event_count - self._events_seen, precision.event_count
        for event in list(precision.events)[-new:] if new else ():
            self.event_counts[event.kind] += 1
            count = self.event_counts[event.kind]
            if event.kind in KEPT_EVENTS or count <= _EVENTS_IN_FULL or count.bit_count() == 1:
                self.add(step, "event", {"event": dataclasses.asdict(event), "count": count})

    def flush(self, step: int) -> None:
        """Write the waiting rows and pictures. Every rank must call this."""
        rows, self._waiting = self._waiting, []
        metrics.read(part for row in rows for part in row.parts)
        shares = self._ranks.gather([row.parts for row in rows if row.kind == "train"])
        train_parts = (itertools.chain(*parts) for parts in zip(*shares, strict=True))
        if self._ranks.is_main:
            for row in rows:
                if row.kind == "train":
                    self.latest = metrics.mean((part, 1) for part in next(train_parts))
                    row.parts = [self.latest]
            self._write(rows)
        saved = write_pictures(self._run, self._pictures.collect(self._ranks))
        for path, logger in itertools.product(saved, self._loggers):
            logger.picture(step, path)

    def _write(self, rows: Sequence[_Row]) -> None:
        records = []
        for row in rows:
            head = {"step": row.step, "kind": row.kind}
            records.append(run_folder.strict_json(head | metrics.beside(row.parts[0], head)))
        with run_folder.writing(self._path), self._path.open("ab") as file:
            file.write("".join(json.dumps(record) + "\n" for record in records).encode())
        self._lines += len(records)
        for record, logger in itertools.product(records, self._loggers):
            logger.log(record)

    def sync(self) -> None:
        """Make the rows as durable as the checkpoint that is about to count them."""
        with run_folder.writing(self._path):
            atomic.sync(self._path)

    def state_dict(self) -> dict[str, Any]:
        """How far the record goes, after a ``flush``."""
        return {"lines": self._lines, "event_counts": dict(self.event_counts)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the record at a checkpoint, before ``open``."""
        self._lines = state["lines"]
        self.event_counts = collections.Counter(state["event_counts"])
