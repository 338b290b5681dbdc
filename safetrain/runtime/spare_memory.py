"""Device memory that is held only for speed, and is given up when a pass does not fit beside it."""

import weakref
from typing import Protocol


class Holder(Protocol):
    def release(self) -> bool:
        """Free the memory. False if it held none."""


holders: weakref.WeakSet[Holder] = weakref.WeakSet()


def release() -> bool:
    """Whether any was freed."""
    freed = [holder.release() for holder in list(holders)]
    return any(freed)
