"""Notes a process's changes to files from within, where its system calls cannot be watched."""

from __future__ import annotations

import contextlib
import functools
import os
import pkgutil
import sys
import urllib.parse
from pathlib import Path
from typing import Any

from safetrain.run.file_changes import WRITES, Change, Journal
from safetrain.runtime.tensors import Function

COVERED = "Python's file functions, torch, safetensors and SQLite"
# For each of Python's audit events: where its paths are among the arguments, and an open folder
# that they are relative to.
_EVENTS: dict[str, tuple[Change, list[int], int]] = {
    "os.mkdir": ("create", [0], 2),
    "os.symlink": ("create", [1], 2),
    "os.link": ("link", [0, 1], 3),
    "os.rmdir": ("remove", [0], 1),
    "os.remove": ("remove", [0], 1),
    "os.rename": ("rename", [0, 1], 2),
    "shutil.rmtree": ("remove_tree", [0], 1),
}
# These write from compiled code, which raises no event. Each has the position of its path.
_COMPILED_WRITERS = {
    "torch:save": 1,
    "torch.serialization:save": 1,
    "torch.export:save": 1,
    "torch.package:PackageExporter.__init__": 1,
    "torch.jit:RecursiveScriptModule.save": 1,
    "torch.jit:ScriptModule.save": 1,
    "safetensors.torch:save_file": 1,
    "safetensors.numpy:save_file": 1,
    "torch.distributed.rendezvous:FileStore": 0,  # A stale one makes the next run wait for ever.
}
# SQLite applies what a stopped run has left in these to the database that was put back.
_DATABASE_SUFFIXES = "", "-wal", "-shm", "-journal"


def record_in(journal: Journal) -> None:
    """For the rest of this process."""
    sys.addaudithook(functools.partial(_on_event, journal))
    for place, position in _COMPILED_WRITERS.items():
        module, _, dotted = place.partition(":")
        holder, _, name = dotted.rpartition(".")
        with contextlib.suppress(ImportError, AttributeError):  # It is not installed.
            owner = pkgutil.resolve_name(f"{module}:{holder}")
            setattr(owner, name, _noting(journal, getattr(owner, name), position))


def _on_event(journal: Journal, event: str, args: tuple[Any, ...]) -> None:
    if (event == "open" and args[2] & WRITES) or event in ("os.truncate", "os.chmod", "os.utime"):
        _before_writing(journal, args[0])
    elif event == "sqlite3.connect":
        name = os.fsdecode(args[0])
        if name.startswith("file:"):
            name = urllib.parse.unquote(urllib.parse.urlsplit(name).path)
        for suffix in _DATABASE_SUFFIXES:
            _before_writing(journal, os.path.realpath(name) + suffix)
    elif event in _EVENTS:
        change, positions, folder = _EVENTS[event]
        if args[folder] in (None, -1):  # Else `rmtree` is at work, which has had its own event.
            journal.before(change, *(Path(os.fsdecode(args[x])).absolute() for x in positions))


def _noting(journal: Journal, save: Function, position: int) -> Function:
    @functools.wraps(save, updated=())
    def noting(*args: Any, **kwargs: Any) -> Any:
        for name in (*args[position : position + 1], kwargs.get("f"), kwargs.get("filename")):
            _before_writing(journal, name)
        return save(*args, **kwargs)

    return noting


def _before_writing(journal: Journal, name: object) -> None:
    if isinstance(name, str | bytes | os.PathLike):
        journal.before("write", Path(os.fsdecode(name)).absolute())
