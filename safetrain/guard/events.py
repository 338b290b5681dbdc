"""What the guard has done, as records and as log messages."""

from __future__ import annotations

import logging
from collections import Counter, deque
from dataclasses import dataclass

logger = logging.getLogger("safetrain")

CAPACITY = 1000
# A scale that settles is routine. The rest is worth a user's attention.
_LEVELS = {"rescaled": logging.INFO}
_ALWAYS_LOUD = {"promoted", "demoted", "mostly_fp32"}
_LOUD_REPEATS = 5


@dataclass(frozen=True)
class Event:
    """One thing that happened. ``module`` is a valid ``fp32_modules`` entry where it is known."""

    step: int
    kind: str
    module: str | None
    operator: str | None
    magnitude: float | None
    message: str

    def __str__(self) -> str:
        return self.message


class EventLog:
    """The latest events. Each goes to ``logging``, at debug level once its kind is frequent."""

    def __init__(self) -> None:
        self.recent: deque[Event] = deque(maxlen=CAPACITY)
        self.counts: Counter[str] = Counter()

    def add(self, event: Event, line: str) -> None:
        self.recent.append(event)
        self.counts[event.kind] += 1
        count = self.counts[event.kind]
        level = _LEVELS.get(event.kind, logging.WARNING)
        if count <= _LOUD_REPEATS or event.kind in _ALWAYS_LOUD:
            logger.log(level, "%s", line)
        elif count.bit_count() == 1:
            logger.log(level, "%s (%d %s events so far)", line, count, event.kind)
        else:
            logger.debug("%s", line)
