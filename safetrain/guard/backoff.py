"""Spacing out a search that keeps finding nothing."""

from dataclasses import dataclass

_LONGEST_PAUSE = 256  # A search takes up to three passes, so it then adds about 1%.


@dataclass
class Backoff:
    """After each search in vain, twice as many chances to search are let pass."""

    pause: int = 0
    period: int = 1

    def waits(self) -> bool:
        """Whether to let this chance pass."""
        waiting = self.pause > 0
        self.pause -= waiting
        return waiting

    def searched(self, *, found: bool) -> None:
        if found:
            self.period = 1
        else:
            self.pause = self.period - 1
            self.period = min(_LONGEST_PAUSE, 2 * self.period)
