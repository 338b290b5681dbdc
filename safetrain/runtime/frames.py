"""The frames of an error's traceback: whose they are, and the memory that they hold."""

import contextlib
import inspect
import sys
import traceback
from types import FrameType


def arose_in_safetrain(error: BaseException) -> bool:
    """Whether the innermost code that is not torch's or Python's is ours, and not the user's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    inner = (each for each in reversed(frames) if not _is_library(each))
    return (frame := next(inner, None)) is not None and _is_ours(frame)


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
            if is_function and (_is_ours(own) or _package(own) == "contextlib"):
                with contextlib.suppress(RuntimeError):  # It is still running.
                    own.clear()
                    if isinstance(own.f_locals, dict):  # Before Python 3.13 it is a copy.
                        own.f_locals.clear()


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_ours(frame: FrameType) -> bool:
    is_recipe = str(frame.f_globals.get("__name__")).startswith("safetrain.recipes.")
    return _package(frame) == "safetrain" and not is_recipe


def _is_library(frame: FrameType) -> bool:
    return _package(frame) == "torch" or _package(frame) in sys.stdlib_module_names
