"""A task replaces a file only if the same task made it from the same input."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from safetrain.__main__ import main
from tests.training import toy
from tests.training.test_results import Painter, contents
from tests.training.toy import Toy

MADE = {
    "eval": "summary.json",
    "export": "model-fp16.safetensors",
    "diagnose": "diagnosis.html",
    "shout": "shout.txt",
}


class Shouter(Painter):
    def task_shout(self):
        with self.result_file("shout.txt").writing() as path:
            path.write_text(self.config.input.read_text().upper() if self.config.input else "!")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        toy.leave_out_charts(patch)
        for seed, name in enumerate("ab"):
            toy.fit(Shouter, folder / name, f"seed={seed}", "trainer.max_steps=2")
    return folder


def task(name, run, output, *more):
    return main([f"task={name}", f"checkpoint={run}", f"output_dir={output}", toy.CPU, *more])


@pytest.mark.parametrize("name", MADE)
def test_a_task_replaces_its_own_result_and_not_another_runs(runs, tmp_path, capsys, name):
    assert task(name, runs / "a", tmp_path) == 0
    assert task(name, runs / "a", tmp_path, "precision=fp32") == 0
    before = contents(tmp_path)
    assert task(name, runs / "b", tmp_path) == 1
    assert task(name, runs / "a", tmp_path, "note=another-split") == 1
    assert task(name, runs / "a", tmp_path, "samples=7") == 1
    assert "would overwrite" in capsys.readouterr().err
    assert contents(tmp_path) == before
    assert not list(tmp_path.glob("summary-*"))


@pytest.mark.parametrize("name", MADE)
def test_a_result_that_the_user_has_edited_is_theirs(runs, tmp_path, name):
    assert task(name, runs / "a", tmp_path) == 0
    with (tmp_path / MADE[name]).open("ab") as file:
        file.write(b" ")
    before = contents(tmp_path)
    assert task(name, runs / "a", tmp_path) == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "mine", "status"),
    [
        ("eval", "summary.json", 0),
        ("eval", "pictures/shade.png", 0),
        ("export", "summary.json", 0),
        ("export", "model-fp16.safetensors", 1),
        ("diagnose", "diagnosis.html", 1),
        ("diagnose", "diagnosis.json", 1),
    ],
)
def test_a_users_own_file_stays(runs, tmp_path, name, mine, status):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text(json.dumps({"task": "water the plants"}))
    before = contents(tmp_path)
    assert task(name, runs / "a", tmp_path) == status
    assert before.items() <= contents(tmp_path).items()


def test_tasks_share_a_folder_and_a_run_keeps_out_of_it(runs, tmp_path, capsys):
    assert [task(name, runs / "a", tmp_path) for name in [*MADE, "eval"]] == [0] * 5
    assert toy.summary(tmp_path)["task"] == "eval"
    assert "error" in json.loads((tmp_path / "summary-export.json").read_text())["metrics"]
    assert [path.name for path in tmp_path.glob("summary-*")] == ["summary-export.json"]
    assert task("export", runs / "a", tmp_path) == 0
    assert task("eval", runs / "b", tmp_path) == 1
    assert main([f"recipe={runs / 'a/config.yaml'}", f"output_dir={tmp_path}"]) == 1
    assert "would replace" in capsys.readouterr().err


def test_a_runs_export_follows_it_and_gives_way_to_no_other(runs, tmp_path):
    run = shutil.copytree(runs / "b", tmp_path / "b")
    assert task("export", run, run) == 0
    first = contents(run)[MADE["export"]]
    assert task("export", runs / "a", run) == 1
    assert contents(run)[MADE["export"]] == first
    run = run.rename(tmp_path / "moved")
    toy.resume(Shouter, run, "trainer.max_steps=4")
    assert task("export", run, run) == 0
    assert contents(run)[MADE["export"]] != first


def test_another_run_at_the_same_place_is_another_input(runs, tmp_path):
    for name, status in [("a", 0), ("b", 1)]:
        run = shutil.copytree(runs / name, tmp_path / "run")
        assert task("export", run, tmp_path / "out") == status
        shutil.rmtree(run)


def test_an_input_file_is_known_by_its_content(runs, tmp_path):
    statuses = []
    for name, text in [("x", "one"), ("y", "one"), ("x", "two")]:
        (tmp_path / name).write_text(text)
        statuses.append(task("shout", runs / "a", tmp_path / "out", f"input={tmp_path / name}"))
    assert statuses == [0, 0, 1]
    assert (tmp_path / "out/shout.txt").read_text() == "ONE"


def test_a_run_neither_replaces_nor_shows_the_users_pictures(tmp_path):
    class Framer(Toy):
        def evaluate(self):
            self.save_picture("holiday", np.full((2, 2), self.step, np.uint8))
            return {}

    (tmp_path / "pictures").mkdir()
    for name in ("holiday.png", "family.jpg"):
        (tmp_path / "pictures" / name).write_bytes(b"private")
    toy.fit(Framer, tmp_path, "trainer.max_steps=2", "trainer.eval_every=1")
    (tmp_path / "pictures/later.png").write_bytes(b"private")
    toy.resume(Framer, tmp_path, "trainer.max_steps=3")

    files = contents(tmp_path)
    private = {name for name in files if files[name] == b"private"}
    assert private == {"pictures/holiday.png", "pictures/family.jpg", "pictures/later.png"}
    assert len(contents(tmp_path / "pictures")) == 4
    assert files["report.html"].count(b"data:image/png") == 1
    assert b"cHJpdmF0ZQ" not in files["report.html"]  # "private" in base64.


@pytest.mark.skipif(sys.platform != "linux", reason="root needs setpriv to obey permissions")
def test_a_read_only_folder_is_named_before_the_work(runs, tmp_path):
    run = shutil.copytree(runs / "a", tmp_path / "run")
    (tmp_path / "out").mkdir(0o555)
    run.chmod(0o555)
    as_user = ["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0)
    if as_user and not shutil.which("setpriv"):
        pytest.skip("root may write anywhere")
    commands = [
        [f"recipe={run / 'config.yaml'}", f"output_dir={tmp_path / 'out'}"],
        [f"resume={run}"],
        *([f"task={name}", f"checkpoint={run}", f"output_dir={tmp_path / 'out'}"] for name in MADE),
    ]
    program = f"from safetrain.__main__ import main; print([main(each) for each in {commands}])"
    done = subprocess.run([*as_user, sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == f"{[1] * len(commands)}\n"
    lines = done.stderr.splitlines()
    assert len(lines) == len(commands)
    assert all("cannot write" in line and "Permission denied" in line for line in lines)
