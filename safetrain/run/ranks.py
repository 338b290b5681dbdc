"""Reaches the ranks that a script starts as new programs, as Lightning and ultralytics do."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from safetrain.run.job import Job

_LAUNCHERS = "torch.distributed.run", "torch.distributed.launch"


def reach(next_job: Callable[[], Job]) -> None:
    """From now on, a rank that ``subprocess`` starts with this interpreter does such a job."""
    create = subprocess.Popen.__init__
    signature = inspect.signature(create)

    @functools.wraps(create)
    def created(*args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        rank = (given.get("env") or os.environ).get("LOCAL_RANK")
        if (parts := _parts(given["args"])) is not None:
            options, is_module, command = parts
            if rank not in (None, os.environ.get("LOCAL_RANK")) or command[0] in _LAUNCHERS:
                job = dataclasses.replace(next_job(), command=command, is_module=is_module)
                given["args"] = [sys.executable, *options, *job.arguments()]
        create(*call.args, **call.kwargs)

    setattr(subprocess.Popen, "__init__", created)  # noqa: B010


def _parts(command: object) -> tuple[list[str], bool, list[str]] | None:
    """Of ``python [-u] (SCRIPT | -m MODULE) ARGS``, and None for any other command."""
    words = list(map(os.fsdecode, command)) if isinstance(command, list | tuple) else []
    if words[:1] != [sys.executable]:
        return None
    options = ["-u"] if words[1:2] == ["-u"] else []
    rest = words[1 + len(options) :]
    is_module = rest[:1] == ["-m"]
    rest = rest[is_module:]
    return (options, is_module, rest) if rest and not rest[0].startswith("-") else None
