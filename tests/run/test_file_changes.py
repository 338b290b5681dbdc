"""Whatever a compared script does to files is undone."""

import random

from safetrain.run import file_changes
from tests.launching import python

SCRIPT = """
import contextlib, os, random, shutil, sys
from pathlib import Path
import torch
from safetrain.run import file_changes

file_changes.record_in(Path(sys.argv[1]))
from safetensors.torch import save_file

scripted = torch.jit.script(torch.nn.Identity())
changes = [
    lambda a, b: Path(a).write_text("new"),
    lambda a, b: open(a, "a").write("more"),
    lambda a, b: torch.save(1, f=a),
    lambda a, b: torch.jit.save(scripted, a),
    lambda a, b: save_file({"x": torch.ones(1)}, a),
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
from safetrain.run import file_changes

if value := len(sys.argv) - 1:
    file_changes.record_in(Path(sys.argv[1]))
import pandas, pyarrow.parquet, safetensors.numpy

x = torch.full([2], value)
torch.export.save(torch.export.export(torch.nn.Identity(), (x,)), "model.pt2")
with torch.package.PackageExporter("model.zip") as package:
    package.save_text("notes", "value", str(value))
safetensors.numpy.save_file({"x": x.numpy()}, "x.safetensors")
pyarrow.parquet.write_table(pyarrow.table({"x": [value]}), "log.parquet")
pandas.DataFrame({"x": [value]}).to_parquet("frame.parquet")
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
from safetrain.run import file_changes

file_changes.record_in(Path(sys.argv[1]))
Path("last.pt").write_text("new")
os.remove("best.pt")
os.link("last.pt", "best.pt")
"""


def listing(folder):
    def held(path):
        if path.is_symlink():
            return path.readlink()
        return path.is_dir() or (path.read_bytes(), path.stat().st_mtime_ns)

    return {str(path.relative_to(folder)): held(path) for path in folder.rglob("*")}


def test_any_series_of_changes_is_undone(tmp_path):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    scratch.mkdir()
    for seed in range(60):
        (work / str(seed) / "a").mkdir(parents=True)
        for name in ("a/a", "a/b", "b"):
            (work / str(seed) / name).write_text(name)
        (work / str(seed) / "link").symlink_to(random.Random(seed).choice(["a", "b"]))
    before = listing(work)
    python("-c", SCRIPT, scratch, cwd=work)
    changed = listing(work)
    assert sum(changed.get(name) != held for name, held in before.items()) > 100
    file_changes.undo(scratch)
    assert listing(work) == before


def test_what_compiled_writers_and_an_open_database_leave_is_undone(tmp_path):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    work.mkdir()
    scratch.mkdir()
    python("-c", WRITERS, cwd=work)
    before = listing(work)
    python("-c", WRITERS, scratch, cwd=work)
    assert {"log.db-wal", "a b.db-wal"} <= listing(work).keys()
    file_changes.undo(scratch)
    assert listing(work) == before


def test_a_checkpoint_that_is_linked_to_another_does_not_take_its_contents(tmp_path):
    work, scratch = tmp_path / "work", tmp_path / "scratch"
    work.mkdir()
    scratch.mkdir()
    (work / "last.pt").write_text("the last one")
    (work / "best.pt").write_text("the best")
    before = listing(work)
    python("-c", LINKS, scratch, cwd=work)
    assert (work / "best.pt").samefile(work / "last.pt")
    file_changes.undo(scratch)
    assert listing(work) == before
