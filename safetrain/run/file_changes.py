"""Lets a script write where it likes, and undoes that afterwards without deleting anything.

Before a path first changes, it is noted and its contents are copied. So each run of a comparison
finds the files that the first found, and none resumes from another's checkpoint.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import pkgutil
import shutil
import sys
import threading
import time
import urllib.parse
from pathlib import Path
from typing import Any

import torch

from safetrain.runtime.tensors import Function

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each of Python's audit events that changes a name: where its paths are among the arguments,
# each with the place of the open folder that it is relative to.
_NAME_EVENTS: dict[str, dict[int, int]] = {
    "os.mkdir": {0: 2},
    "os.rmdir": {0: 1},
    "os.remove": {0: 1},
    "shutil.rmtree": {0: 1},
    "os.rename": {0: 2, 1: 3},
    "os.link": {1: 3},
    "os.symlink": {1: 2},
}
# Like `torch.save`, these take a path second, and write from compiled code, which raises no event.
_COMPILED_WRITERS = (
    ("torch.export", "save"),
    ("torch.package:PackageExporter", "__init__"),
    ("safetensors.torch", "save_file"),
    ("safetensors.numpy", "save_file"),
    ("pyarrow.parquet:ParquetWriter", "__init__"),
    ("pandas:DataFrame", "to_parquet"),
)
# SQLite applies what a stopped run has left in these to the database that was put back.
_DATABASE_SUFFIXES = "", "-wal", "-shm", "-journal"
# Other programs share these, and a download would be repeated.
_CACHE_VARIABLES = "XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "TORCHINDUCTOR_CACHE_DIR"
_CACHE_NAMES = "__pycache__", "torchinductor_", ".triton", "pymp-"


def record_in(folder: Path) -> None:
    """For the rest of this process."""
    journal = _Journal(folder)
    sys.addaudithook(journal.on_event)
    torch.save = torch.serialization.save = journal.noting(torch.save)
    for place, name in _COMPILED_WRITERS:
        with contextlib.suppress(ImportError, AttributeError):  # It is not installed.
            owner = pkgutil.resolve_name(place)
            setattr(owner, name, journal.noting(getattr(owner, name)))
    for owner in (torch.jit.RecursiveScriptModule, torch.jit.ScriptModule):
        if "save" in vars(owner):
            setattr(owner, "save", journal.noting(vars(owner)["save"]))  # noqa: B010
    if rendezvous := sys.modules.get("torch.distributed.rendezvous"):
        # The file of a process group that was stopped would make the next one wait for ever.
        vars(rendezvous)["FileStore"] = journal.noting(rendezvous.FileStore, position=0)


def undo(folder: Path) -> None:
    """Put back what was there. What the run has left in its place goes to ``folder/files``."""
    # An empty entry is for a copy that the run did not finish, so its path has not changed.
    entries = [each for each in (folder / "journal").glob("*.json") if each.stat().st_size]
    noted = sorted((json.loads(each.read_text()), each.with_suffix("")) for each in entries)
    for number, ((_, name, inode), before) in reversed(list(enumerate(noted, 1))):
        path = Path(name)
        _put_back(path, before, inode, kept=folder / "files" / f"{number}-{path.name[:200]}")
    shutil.rmtree(folder / "journal", ignore_errors=True)


def _put_back(path: Path, before: Path, inode: int, kept: Path) -> None:
    # Another file under this name may have other names too, whose contents must stay.
    if _is_file(before) and _is_file(path) and path.stat().st_ino == inode:
        if _stamp(before) != _stamp(path):
            _copy(path, kept)
            shutil.copy2(before, path)  # In place, for whoever has it open or linked.
        return
    if os.path.lexists(path):
        _copy(path, kept)
        shutil.rmtree(path) if _is_folder(path) else path.unlink()
    if os.path.lexists(before):
        _copy(before, path)


class _Journal:
    def __init__(self, folder: Path) -> None:
        self._folder, self._thread = folder / "journal", threading.local()
        self._folder.mkdir(exist_ok=True)
        caches = [
            os.path.expanduser("~/.cache"),
            *filter(None, map(os.environ.get, _CACHE_VARIABLES)),
        ]
        here = Path.cwd().resolve()
        shared = [Path(each).resolve() for each in caches]
        self._ignored = [folder.resolve(), *(x for x in shared if not here.is_relative_to(x))]
        self._ignored += map(
            Path, ("/proc", "/sys", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr")
        )

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" and args[2] & _WRITES) or event in ("os.truncate", "os.link"):
            self._before_writing(args[0])  # A link's source can be written through its new name.
        if event == "sqlite3.connect":
            for suffix in _DATABASE_SUFFIXES:
                self._before_writing(_database_path(args[0]) + suffix)
        for position, base in _NAME_EVENTS.get(event, {}).items():
            if args[base] in (None, -1):  # Else `rmtree` is at work, which has had its own event.
                path = Path(os.fsdecode(args[position])).absolute()
                if _may_succeed(event, path, is_target=position == 1):
                    self._note(path.parent.resolve() / path.name)

    def noting(self, save: Function, position: int = 1) -> Function:
        """``save`` takes a path in this position, or by one of the usual keywords."""

        @functools.wraps(save, updated=())
        def noting(*args: Any, **kwargs: Any) -> Any:
            named = map(kwargs.get, ("f", "filename", "path", "where"))
            for name in (*args[position : position + 1], *named):
                self._before_writing(name)
                if isinstance(name, str | Path):  # Some writers expand a tilde.
                    self._before_writing(os.path.expanduser(name))
            return save(*args, **kwargs)

        return noting

    def _before_writing(self, name: object) -> None:
        if isinstance(name, str | bytes | os.PathLike):
            path = Path(os.path.realpath(os.fsdecode(name)))
            if not path.is_dir():
                self._note(path)
            if (link := Path(os.fsdecode(name)).absolute()).is_symlink():  # It may be replaced.
                self._note(link.parent.resolve() / link.name)

    def _note(self, path: Path) -> None:
        is_cache = any(part.startswith(_CACHE_NAMES) for part in path.parts)
        if is_cache or any(map(path.is_relative_to, self._ignored)) or vars(self._thread):
            return
        if path.exists() and not (path.is_symlink() or path.is_file() or path.is_dir()):
            return  # A device, a pipe or a socket.
        if any(self._copy_of(each).with_suffix(".json").exists() for each in path.parents):
            return  # That whole folder will be put back.
        self._thread.is_copying = True
        try:
            self._keep(path, self._copy_of(path))
        finally:
            del self._thread.is_copying

    def _copy_of(self, path: Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path)).hexdigest()

    def _keep(self, path: Path, before: Path) -> None:
        """If the copy fails, so does the script's write."""
        entry = before.with_suffix(".json")
        try:
            entry.touch(exist_ok=False)
        except FileExistsError:
            while not entry.stat().st_size:  # Another rank or thread is making the copy.
                time.sleep(0.01)
            return
        try:
            inode = 0
            if os.path.lexists(path):
                _copy(path, before)
                inode = path.lstat().st_ino
            entry.write_text(json.dumps([time.time_ns(), str(path), inode]))
        except BaseException:
            entry.unlink()
            raise


def _database_path(database: str | bytes | os.PathLike[str]) -> str:
    name = os.fsdecode(database)
    if name.startswith("file:"):
        name = urllib.parse.unquote(urllib.parse.urlsplit(name).path)
    return os.path.realpath(name)


def _may_succeed(event: str, path: Path, *, is_target: bool) -> bool:
    """An event comes before its call, and one that is to fail must not have a whole tree copied."""
    if event in ("os.mkdir", "os.link", "os.symlink"):
        return not os.path.lexists(path)
    if _is_folder(path) and (event in ("os.rmdir", "os.remove") or is_target):
        return not any(path.iterdir())
    return is_target or os.path.lexists(path)


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if _is_folder(source):
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True, ignore=_special)
    elif source.is_symlink() or source.is_file():
        target.unlink(missing_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)


def _special(folder: str, names: list[str]) -> list[str]:
    paths = (Path(folder, name) for name in names)
    return [each.name for each in paths if each.is_socket() or each.is_fifo()]


def _is_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _stamp(path: Path) -> tuple[int, int]:
    return path.stat().st_size, path.stat().st_mtime_ns
