"""Runs a script or a module as Python would."""

from __future__ import annotations

import builtins
import runpy
import sys
import types
from pathlib import Path

from safetrain.run.job import Job


def execute(job: Job) -> Exception | None:
    """The error that ended it, which has been shown."""
    sys.argv = list(job.command)
    try:
        if job.is_module:
            runpy.run_module(job.command[0], run_name="__main__", alter_sys=True)
        else:
            _run_file(job.command[0])
    except Exception as error:
        # As Python would show it, without the frames of this file and of runpy.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            trace = trace.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        return error
    return None


def _run_file(name: str) -> None:
    """Not by runpy, which would change ``sys.argv[0]``, and take ``__main__`` back at the end."""
    path = Path(name).absolute()
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=str(path), __builtins__=builtins)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
