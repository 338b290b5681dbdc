"""The user's line that has reached a weight, and messages about what it loses."""

from __future__ import annotations

import inspect
import logging
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType

logger = logging.getLogger("safetrain")
_INSTALLED = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_said: set[tuple[str, str]] = set()


def package() -> str:
    """The innermost caller's. torch and this package only pass calls on."""
    return next((_package(each) for each in _frames() if _package(each) != "torch"), "")


def line() -> str:
    """The innermost that is in no library, if there is one."""
    frames = [each for each in _frames() if _package(each) != "safetrain"]
    own = (x for x in frames if not x.f_code.co_filename.startswith((*_INSTALLED, "<frozen")))
    frame = next(own, frames[0] if frames else None)
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def warn(text: str, where: str = "") -> None:
    """Once for each line, which by default is the running one."""
    if (key := (where or line(), text)) not in _said:
        _said.add(key)
        logger.warning("%s: %s", *key)


def _frames() -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__package__") != __package__:
            yield frame


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
