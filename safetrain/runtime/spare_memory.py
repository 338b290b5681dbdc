"""Device memory that is held only for speed, and is given up when a pass does not fit beside it."""

import traceback
import weakref
from typing import Protocol

import torch


class Holder(Protocol):
    def release(self) -> bool:
        """Free the memory. False if it held none."""


holders: weakref.WeakSet[Holder] = weakref.WeakSet()


def release() -> bool:
    """Whether any was freed."""
    freed = [holder.release() for holder in list(holders)]
    return any(freed)


def free_failed_pass(error: Exception, device: torch.device) -> None:
    """Its frames hold its tensors. So does autograd's thread, until that takes its next task."""
    traceback.clear_frames(error.__traceback__)
    if isinstance(error, torch.OutOfMemoryError):
        with torch.inference_mode(False), torch.enable_grad():
            empty = torch.empty(0, device=device, requires_grad=True)
            empty.neg().backward(empty.detach())
