"""SIGTERM and Ctrl-C as a request to stop at the end of the step."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# A launcher may forward a Ctrl-C that the terminal has delivered already; that is not a second one.
_ECHO_SECONDS = 1.0


class StopRequest:
    """While entered, notes a signal instead of dying of it. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.signal_number = 0
        self.is_forced = False  # What the second Ctrl-C broke off may be in any state.
        self._received_at = 0.0
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.signal_number:
            self.signal_number, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > _ECHO_SECONDS:
            self.is_forced = True
            raise KeyboardInterrupt


def ignore_in_worker() -> None:
    """Keep a loader worker alive for the last step: schedulers signal every process of a job."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
