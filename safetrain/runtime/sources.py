"""Whose code a file holds, and the line of the user's that a message should name."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import sysconfig
import traceback
import types
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_OURS = _PACKAGE, f"{Path(torch.__file__).parent}{os.sep}"
_TABLE = tuple(os.path.join(_PACKAGE, "precision", name) for name in ("mode.py", "rules"))
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))
_STANDARD = sysconfig.get_path("stdlib"), "<frozen", "built-in"
_PACKAGES = sys.stdlib_module_names | {"torch"}


@functools.cache
def is_machinery(file: str) -> bool:
    """Whether it is Python's, torch's or safetrain's. The recipes are a user's code like any."""
    if file.startswith(_OURS):
        return not file.startswith(f"{_PACKAGE}recipes")
    return file.startswith(_STANDARD) and not file.startswith(_INSTALLED)


def is_safetrains(file: str) -> bool:
    return file.startswith(_PACKAGE) and is_machinery(file)


def is_users(file: str) -> bool:
    return not (is_machinery(file) or file.startswith(_INSTALLED))


def file_of(value: type | types.ModuleType | types.FrameType) -> str:
    """That of the module that it belongs to. Some of Python's and torch's modules have none."""
    if isinstance(value, type):
        value = sys.modules.get(value.__module__) or types.ModuleType(value.__module__)
    names = value.f_globals if isinstance(value, types.FrameType) else vars(value)
    is_built_in = str(names.get("__name__")).partition(".")[0] in _PACKAGES
    return names.get("__file__") or ("built-in" if is_built_in else "")


def line_in(stack: Sequence[traceback.FrameSummary]) -> str | None:
    """The user's innermost line, and that of a library which it has called."""
    runs = [list(run) for _, run in itertools.groupby(stack, lambda each: each.filename)]
    if len(runs) > 1 and runs[-2][0].filename.startswith(_TABLE):  # That is the operator itself.
        stack = stack[: -len(runs[-1])]
    frames = [each for each in stack if not is_machinery(each.filename)]
    own = [each for each in frames if is_users(each.filename)]
    lines = (f"{each.filename}:{each.lineno}" for each in (*own[-1:], *frames[-1:]))
    return ", through ".join(dict.fromkeys(lines)) or None


def line_of(function: Any) -> str:
    """Where a function is defined. The Trainer's own stands for the hook that it calls."""
    pending = [getattr(function, "func", function)]
    for each in pending:
        code = getattr(getattr(each, "forward", each), "__code__", None)
        if code is not None and not is_machinery(code.co_filename):
            return f"{code.co_filename}:{code.co_firstlineno}"
        if code is not None and is_safetrains(code.co_filename):
            for value in (cell.cell_contents for cell in each.__closure__ or ()):
                pending += [value, *(getattr(value, name, None) for name in code.co_names)]
    return getattr(pending[0], "__name__", type(pending[0]).__name__)
