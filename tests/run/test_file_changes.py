"""Whatever a compared script does to files is undone."""

import errno
import os
import random
import time

import pytest

from safetrain.errors import SafetrainError
from safetrain.run import file_changes
from tests.launching import python

# Runs the code in its third argument as a comparison would, and is left to undo that.
LAUNCHER = """
import subprocess, sys
from pathlib import Path
from safetrain.run import python_writes, system_calls
from safetrain.run.file_changes import Journal

way, journal, code = sys.argv[1], Journal(Path(sys.argv[2])), sys.argv[3]
if way == "from within":
    python_writes.record_in(journal)
    exec(code)
elif not system_calls.is_available():
    print("unavailable")
else:
    bystander = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
    start = lambda: subprocess.Popen([sys.executable, "-c", code, "changed"])
    with system_calls.watching(start, journal.before) as child:
        assert child.wait() == 0
    assert bystander.poll() is None
"""
both_ways = pytest.mark.parametrize("way", ["system calls", "from within"])

SCRIPT = """
import contextlib, os, random, shutil, sys
from pathlib import Path
import torch
from safetensors.torch import save_file

scripted = torch.jit.script(torch.nn.Identity())
changes = [
    lambda a, b: Path(a).write_text("new"),
    lambda a, b: open(a, "a").write("more"),
    lambda a, b: torch.save(1, f=a),
    lambda a, b: torch.jit.save(scripted, a),
    lambda a, b: save_file({"x": torch.ones(1)}, a),
    lambda a, b: os.path.isfile(a) and os.chmod(a, 0o444),
    lambda a, b: Path(a).touch(),
    lambda a, b: os.makedirs(a),
    lambda a, b: os.remove(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: os.symlink(os.path.abspath(a), b),
    lambda a, b: (os.remove(b), os.link(a, b)),
    os.link, os.replace, shutil.copy, shutil.move,
]
for seed in os.listdir():
    draw = random.Random(seed)
    names = [f"{seed}/{x}{y}" for x in ("a", "b", "c", "link") for y in ("", "/a", "/b")]
    for _ in range(25):
        with contextlib.suppress(Exception):
            draw.choice(changes)(*draw.sample(names, 2))
"""

WRITERS = """
import os, sqlite3, sys
from pathlib import Path
import torch
import safetensors.numpy

value = min(len(sys.argv) - 1, 1)
x = torch.full([2], value)
torch.export.save(torch.export.export(torch.nn.Identity(), (x,)), "model.pt2")
with torch.package.PackageExporter("model.zip") as package:
    package.save_text("notes", "value", str(value))
safetensors.numpy.save_file({"x": x.numpy()}, "x.safetensors")
databases = sqlite3.connect("log.db"), sqlite3.connect("file:a%20b.db?mode=rwc", uri=True)
for each in databases:
    each.executescript(f"pragma journal_mode=wal; create table run{value}(loss)")
if value:
    os._exit(0)
for each in databases:
    each.close()
"""

LINKS = """
import os, sys
from pathlib import Path
Path("last.pt").write_text("new")
os.remove("best.pt")
os.link("last.pt", "best.pt")
"""

OTHERS = """
import ctypes, os, subprocess, time
import pyarrow.feather

pyarrow.feather.write_feather(pyarrow.table({"x": [1]}), "log.feather")
ctypes.CDLL(None).fopen(b"by_c", b"w")
subprocess.run("mkdir new; cd new; cp ../notes a; sed -i s/m/n/ ../notes; rm -r ../old", shell=True)
subprocess.Popen("exec >>late; while sleep 0.01; do echo; done", shell=True, start_new_session=True)
while os.path.getsize("late") < 5:
    time.sleep(0.01)
"""


def listing(folder):
    def held(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_mode)

    return {str(path.relative_to(folder)): held(path) for path in folder.rglob("*")}


@pytest.fixture
def work(tmp_path):
    for name in ("work", "scratch"):
        (tmp_path / name).mkdir()
    return tmp_path / "work"


def change_and_undo(way, work, code):
    """What the code has changed."""
    before, scratch = listing(work), work.parent / "scratch"
    if "unavailable" in python("-c", LAUNCHER, way, scratch, code, cwd=work).stdout:
        pytest.skip("this system has no seccomp notifications")
    after = listing(work)
    file_changes.undo(scratch)
    assert listing(work) == before
    return {name for name in before | after if before.get(name) != after.get(name)}


@both_ways
def test_any_series_of_changes_is_undone(way, work):
    for seed in range(60):
        (work / str(seed) / "a").mkdir(parents=True)
        for name in ("a/a", "a/b", "b"):
            (work / str(seed) / name).write_text(name)
        (work / str(seed) / "link").symlink_to(random.Random(seed).choice(["a", "b"]))
    assert len(change_and_undo(way, work, SCRIPT)) > 200


@pytest.mark.parametrize(
    "way", [pytest.param("system calls", marks=pytest.mark.slow), "from within"]
)
def test_what_torch_and_an_open_database_leave_is_undone(way, work):
    python("-c", WRITERS, cwd=work)
    changed = change_and_undo(way, work, WRITERS)
    assert {"log.db-wal", "a b.db-wal", "model.pt2", "model.zip", "x.safetensors"} <= changed


@both_ways
def test_a_checkpoint_that_is_linked_to_another_does_not_take_its_contents(way, work):
    (work / "last.pt").write_text("the last one")
    (work / "best.pt").write_text("the best")
    assert change_and_undo(way, work, LINKS) == {"last.pt", "best.pt"}


def test_any_library_or_program_is_covered_and_none_lives_on(work):
    (work / "old").mkdir()
    for name in ("old/kept", "log.feather", "notes", "by_c", "late"):
        (work / name).write_text("mine")
    changed = change_and_undo("system calls", work, OTHERS)
    assert changed == {"old", "old/kept", "log.feather", "notes", "by_c", "late", "new", "new/a"}
    time.sleep(0.1)
    assert (work / "late").read_text() == "mine"


@pytest.mark.parametrize("fails", ["files", "work/b"])
def test_a_copy_that_fails_costs_no_file(fails, work, monkeypatch):
    scratch, copy = work.parent / "scratch", file_changes.shutil.copy2
    journal = file_changes.Journal(scratch)
    for path in (work / name for name in "abc"):
        path.write_text("old")
        os.utime(path, (1, 1))
        journal.before("write", path)
        path.write_text("new")
        os.utime(path, (1, 1))  # Only its contents show the change.

    def copy_if_room(source, target, **options):
        if f"/{fails}/" in f"{target}/":
            raise OSError(errno.ENOSPC, "No space left on device")
        copy(source, target, **options)

    monkeypatch.setattr(file_changes.shutil, "copy2", copy_if_room)
    if fails == "files":
        file_changes.undo(scratch)
    else:
        with pytest.raises(SafetrainError, match="work/b could not be put back") as caught:
            file_changes.undo(scratch)
        copy(str(caught.value).rpartition("copy it from ")[2], work / "b")
    assert [(work / name).read_text() for name in "abc"] == ["old"] * 3
