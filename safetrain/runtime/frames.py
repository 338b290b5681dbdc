"""The frames of an error's traceback: whose they are, and the memory that they hold."""

import contextlib
import inspect
import traceback
from types import FrameType

from safetrain.runtime import sources


def arose_in_safetrain(error: BaseException) -> bool:
    """Whether the innermost code that is not torch's or Python's is ours, and not the user's."""
    files = [sources.file_of(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    for file in reversed(files):
        if sources.is_safetrains(file) or not sources.is_machinery(file):
            return sources.is_safetrains(file)
    return False


def clear_own_frames(error: BaseException) -> None:
    """Ours hold the error in turn, so its batch would wait for the garbage collector.

    The user's frames stay as they are, for a debugger.
    """
    seen: set[FrameType | None] = {None}
    for first, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        frame: FrameType | None = first
        while frame is not None and frame not in seen:
            seen.add(frame)
            own, frame = frame, frame.f_back
            is_function = own.f_code.co_flags & inspect.CO_OPTIMIZED  # A module's are its globals.
            file = sources.file_of(own)
            if is_function and (sources.is_safetrains(file) or file == contextlib.__file__):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    own.clear()
                    if isinstance(own.f_locals, dict):  # Before Python 3.13 it is a copy.
                        own.f_locals.clear()
