"""Has Linux pause a program, and all that it starts, before each system call that changes a file.

A seccomp filter does that without privileges, whatever the language or library that writes.
Opening a file to read it is not paused, and neither is reading or writing a file that is open.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import platform
import select
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from safetrain.run.file_changes import WRITES, Change


class _Call(NamedTuple):
    x86_64: int  # Its number there.
    aarch64: int | None
    change: Change
    paths: dict[int, int | None]  # Where each is among the arguments, and its open folder.
    flags: int | None = None  # Where open's are.


_CALLS = [
    _Call(2, None, "write", {0: None}, flags=1),  # open
    _Call(257, 56, "write", {1: 0}, flags=2),  # openat
    _Call(85, None, "write", {0: None}),  # creat
    _Call(76, 45, "write", {0: None}),  # truncate
    _Call(90, None, "write", {0: None}),  # chmod
    _Call(268, 53, "write", {1: 0}),  # fchmodat
    _Call(452, 452, "write", {1: 0}),  # fchmodat2
    _Call(280, 88, "write", {1: 0}),  # utimensat, which may be given an open file and no path
    _Call(83, None, "create", {0: None}),  # mkdir
    _Call(258, 34, "create", {1: 0}),  # mkdirat
    _Call(88, None, "create", {1: None}),  # symlink
    _Call(266, 36, "create", {2: 1}),  # symlinkat
    _Call(86, None, "link", {0: None, 1: None}),  # link
    _Call(265, 37, "link", {1: 0, 3: 2}),  # linkat
    _Call(84, None, "remove", {0: None}),  # rmdir
    _Call(87, None, "remove", {0: None}),  # unlink
    _Call(263, 35, "remove", {1: 0}),  # unlinkat
    _Call(82, None, "rename", {0: None, 1: None}),  # rename
    _Call(264, 38, "rename", {1: 0, 3: 2}),  # renameat
    _Call(316, 276, "rename", {1: 0, 3: 2}),  # renameat2
]
# io_uring_setup and openat2 hide their flags from a filter. Callers fall back, as on an old kernel.
_REFUSED = 425, 437
# For each machine, the kernel's name for it and the number of the call `seccomp`.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

# From linux/seccomp.h, filter.h and prctl.h.
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _PAUSE, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_SET_FILTER, _SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 1, 4, 8, 32
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_SET_CHILD_SUBREAPER, _SET_NO_NEW_PRIVS = 36, 38
_NOTICE, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_WORKING_FOLDER, _LONGEST_PATH = -100, 4096

Start = Callable[[], "subprocess.Popen[bytes]"]


def is_available() -> bool:
    """Tried on a real write, since kernels and containers differ in what they allow."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return False
    seen: list[Path] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(OSError):
        command = [sys.executable, "-ISBc", "open('probe', 'w')"]
        with watching(
            lambda: subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE),
            lambda change, *paths: seen.extend(paths),
        ) as child:
            child.communicate()
        return child.returncode == 0 and [each.name for each in seen] == ["probe"]
    return False


@contextlib.contextmanager
def watching(start: Start, before: Callable[..., None]) -> Iterator[subprocess.Popen[bytes]]:
    """Call ``before(change, *paths)`` ahead of each change. If it raises, the change fails.

    At the end, whatever is left of the program is killed.
    """
    others = _children()  # Such as the `tee` to which a shell has sent our output.
    with ThreadPoolExecutor(1) as thread:  # A filter stays with its thread, and with its children.
        listener, is_over = thread.submit(_install_filter).result(), threading.Event()
        server = threading.Thread(target=_serve, args=(listener, before, is_over))
        server.start()
        try:
            _call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # Orphans become our children.
            yield thread.submit(start).result()
        finally:
            is_over.set()
            server.join()
            # One in a session of its own could go on writing to a file that it has open.
            while left := _children() - others:
                os.kill(child := left.pop(), signal.SIGKILL)
                os.waitpid(child, 0)


def _calls() -> dict[int, _Call]:
    numbered = {getattr(each, platform.machine()): each for each in _CALLS}
    return {number: each for number, each in numbered.items() if number is not None}


def _install_filter() -> int:
    machine, seccomp = _MACHINES[platform.machine()]
    allow, pause = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _PAUSE)
    # An instruction is an operation, how many to skip if it holds and if not, and a value.
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), allow, (_LOAD, 0, 0, 0)]
    for number in _REFUSED:
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number, call in _calls().items():
        body = [pause]
        if call.flags is not None:
            body = [(_LOAD, 0, 0, 16 + 8 * call.flags), (_IF_ANY_BIT, 0, 1, WRITES), pause, allow]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    _call("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = _NEW_LISTENER | _SPEC_ALLOW
    with contextlib.suppress(OSError):  # From Linux 5.19, a signal need not interrupt a pause.
        return _call("syscall", seccomp, _SET_FILTER, flags | _WAIT_KILLABLE, header)
    return _call("syscall", seccomp, _SET_FILTER, flags, header)


def _serve(listener: int, before: Callable[..., None], is_over: threading.Event) -> None:
    """Once the listener is closed, for whatever reason, each call that would be paused fails."""
    calls = _calls()
    try:
        while not is_over.is_set():
            if select.select([listener], [], [], 0.05)[0]:
                with contextlib.suppress(
                    FileNotFoundError, InterruptedError
                ):  # Its caller is gone.
                    _answer(listener, calls, before)
    except OSError:  # Before Linux 5.5, a paused call cannot go on.
        pass
    finally:
        os.close(listener)


def _answer(listener: int, calls: dict[int, _Call], before: Callable[..., None]) -> None:
    notice = ctypes.create_string_buffer(_NOTICE.size)
    _call("ioctl", listener, _RECEIVE, notice)
    key, thread, _, number, _, _, *arguments = _NOTICE.unpack(notice.raw)
    call, process = calls[number], Path(f"/proc/{thread}")
    try:
        places = (
            (arguments[x], None if y is None else arguments[y]) for x, y in call.paths.items()
        )
        before(call.change, *(_path(process, *each) for each in places))
        answer = _ANSWER.pack(key, 0, 0, _CONTINUE)
    except Exception as error:
        answer = _ANSWER.pack(key, 0, -(getattr(error, "errno", None) or errno.EIO), 0)
    _call("ioctl", listener, _SEND, answer)


def _path(process: Path, address: int, descriptor: int | None) -> Path:
    with (process / "mem").open("rb", buffering=0) as memory:
        text = os.pread(memory.fileno(), _LONGEST_PATH, address) if address else b""
    name = Path(os.fsdecode(text.split(b"\0")[0]))
    if name.is_absolute():
        return name
    number = _WORKING_FOLDER if descriptor is None else ctypes.c_int(descriptor).value
    return (process / ("cwd" if number == _WORKING_FOLDER else f"fd/{number}")).readlink() / name


def _children() -> set[int]:
    found: set[int] = set()
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # It has ended.
            found.update(map(int, (thread / "children").read_text().split()))
    return found


def _call(name: str, *arguments: Any) -> int:
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result: int = function(*(ctypes.c_ulong(x) if isinstance(x, int) else x for x in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name} failed")
    return result
