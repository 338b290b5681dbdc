"""What a run shows in the terminal: its log, and a progress bar that the log does not break."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from tqdm import tqdm

logger = logging.getLogger("safetrain")

_SECONDS_BETWEEN_BARS_IN_A_FILE = 30


class _BesideTheBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        with contextlib.suppress(OSError):  # A closed pipe or terminal is no reason to lose a run.
            tqdm.write(prefix + record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def showing_log(is_main: bool) -> Iterator[None]:
    """Print the main rank's log, unless the application has set up logging itself."""
    handler, level = _BesideTheBar(), logger.level
    if not logger.hasHandlers():
        logger.addHandler(handler)
    logger.setLevel((level or logging.INFO) if is_main else logging.ERROR)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextlib.contextmanager
def holding_log(records: list[logging.LogRecord]) -> Iterator[None]:
    """Put a block's log in ``records``, for ``logger.handle`` to show later."""

    def hold(record: logging.LogRecord) -> bool:
        records.append(record)
        return False

    logger.addFilter(hold)
    try:
        yield
    finally:
        logger.removeFilter(hold)


def progress_bar(step: int, total: int | None, *, shown: bool) -> "tqdm[Any]":
    """A bar over the steps, redrawn rarely when it goes to a file."""
    interval = 0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_BARS_IN_A_FILE
    return tqdm(
        initial=step,
        total=total,
        unit="step",
        disable=not shown,
        mininterval=interval,
        maxinterval=2 * interval,
        dynamic_ncols=True,
    )


def describe(values: Mapping[str, Any]) -> str:
    """Metrics on one line."""
    return ", ".join(
        f"{name} {value:.6g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in values.items()
        if value is not None
    )
