"""Lets a script write where it likes, and undoes that afterwards without deleting anything.

Before a path first changes, it is noted and its contents are copied. So each run of a comparison
finds the files that the first found, and none resumes from another's checkpoint.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import threading
import time
from pathlib import Path
from typing import Literal

from safetrain.errors import SafetrainError

# A link and a rename have a source and a target, and each other change has one path.
Change = Literal["write", "create", "link", "rename", "remove", "remove_tree"]
WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# Other programs share these, and a download would be repeated.
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"),
)
_CACHES = "~/.cache", "~/.triton", "~/.nv"
_CACHE_NAMES = "__pycache__", "torchinductor_", "pymp-"
_NOT_FILES = "/proc", "/sys", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"
_SHARED_MEMORY = Path("/dev/shm")


def undo(folder: Path) -> None:
    """Put back what was there. What the run has left in its place goes to ``folder/files``.

    One path's failure stops no other, and its copy is kept.
    """
    # An empty entry is for a copy that the run did not finish, so its path has not changed.
    entries = [each for each in (folder / "journal").glob("*.json") if each.stat().st_size]
    noted = sorted((json.loads(each.read_text()), each.with_suffix("")) for each in entries)
    failures = []
    for number, ((_, name, inode), before) in reversed(list(enumerate(noted, 1))):
        path = Path(name)
        try:
            _put_back(path, before, inode, kept=folder / "files" / f"{number}-{path.name[:200]}")
        except OSError as error:
            remedy = f"copy it from {before}" if os.path.lexists(before) else "delete it"
            failures.append(f"{path} could not be put back ({error}); {remedy}")
    if failures:
        raise SafetrainError("\n".join(failures))
    shutil.rmtree(folder / "journal", ignore_errors=True)


def _put_back(path: Path, before: Path, inode: int, kept: Path) -> None:
    # Another file under this name may have other names too, whose contents must stay.
    if _is_file(before) and _is_file(path) and path.stat().st_ino == inode:
        if _stamp(before) != _stamp(path) or not filecmp.cmp(before, path, shallow=False):
            _keep_if_room(path, kept)
            if not os.access(path, os.W_OK):
                path.chmod(0o600)
            shutil.copy2(before, path)  # In place, for whoever has it open or linked.
        return
    if os.path.lexists(path):
        _keep_if_room(path, kept)
        shutil.rmtree(path) if _is_folder(path) else path.unlink()
    if os.path.lexists(before):
        _copy(before, path)


def _keep_if_room(path: Path, kept: Path) -> None:
    """What the run has written matters less than what it has replaced."""
    try:
        _copy(path, kept)
    except OSError:
        shutil.rmtree(kept, ignore_errors=True) if kept.is_dir() else kept.unlink(missing_ok=True)


class Journal:
    """Several processes and threads may keep one journal."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._thread = folder / "journal", threading.local()
        self._folder.mkdir(exist_ok=True)
        caches = *_CACHES, *filter(None, map(os.environ.get, _CACHE_VARIABLES))
        here = Path.cwd().resolve()
        shared = [Path(os.path.expanduser(each)).resolve() for each in caches]
        self._ignored = [folder.resolve(), *(x for x in shared if not here.is_relative_to(x))]

    def before(self, change: Change, *paths: Path) -> None:
        """A change that is to fail must not have a whole tree copied, so those are passed over."""
        first, last = paths[0], paths[-1]
        if change in ("write", "link") and not _is_virtual(first):
            if not os.path.isdir(first):  # A link's source can be written through its new name.
                self._note(Path(os.path.realpath(first)))
            if first.is_symlink():  # It may be replaced.
                self._note_name(first)
        if change in ("create", "link") and not os.path.lexists(last):
            self._note_name(last)
        if change in ("rename", "remove", "remove_tree") and os.path.lexists(first):
            if change != "remove_tree" and _is_folder(last) and any(last.iterdir()):
                return
            for each in paths:
                self._note_name(each)

    def _note_name(self, path: Path) -> None:
        self._note(Path(os.path.realpath(path.parent), path.name))

    def _note(self, path: Path) -> None:
        is_cache = any(part.startswith(_CACHE_NAMES) for part in path.parts)
        if is_cache or any(map(path.is_relative_to, self._ignored)) or vars(self._thread):
            return
        if _is_virtual(path) or path.parent == _SHARED_MEMORY:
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


def _is_virtual(path: Path) -> bool:
    return any(map(path.is_relative_to, _NOT_FILES))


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
    return path.stat().st_mode, path.stat().st_mtime_ns
