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
    os.replace, shutil.copy, shutil.move,
]
for seed in os.listdir():
    draw = random.Random(seed)
    names = [f"{seed}/{x}{y}" for x in ("a", "b", "c", "link") for y in ("", "/a", "/b")]
    for _ in range(25):
        with contextlib.suppress(Exception):
            draw.choice(changes)(*draw.sample(names, 2))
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
