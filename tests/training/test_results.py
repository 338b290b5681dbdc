"""No command destroys a result that it cannot make again."""

import os
import shlex
import shutil

import numpy as np
import pytest
import torch

from safetrain.__main__ import main
from safetrain.errors import RunFolderError
from tests.training import toy
from tests.training.toy import Toy, checkpoint, fit, resume

RESULTS = ("config.yaml", "metrics.jsonl", "summary.json", "report.html", "model.safetensors")


class Painter(Toy):
    def evaluate(self):
        self.save_picture("shade", np.full((1, 1), self.step, np.uint8))
        return super().evaluate()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    fit(Painter, folder, "trainer.checkpoint_every=2", "trainer.eval_every=0")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns(".lock"))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("also_deleted", [None, "summary.json", "model.safetensors"])
def test_a_finished_run_without_checkpoints_is_not_trained_again(run, also_deleted):
    shutil.rmtree(run / "checkpoints")
    if also_deleted:
        (run / also_deleted).unlink()
    before = contents(run)
    with pytest.raises(RunFolderError, match=r"finished run but no checkpoint.* weights="):
        resume(Painter, run, "trainer.max_steps=3")
    assert contents(run) == before


def test_the_refusals_remedy_trains_on_from_the_weights(run, tmp_path, capsys):
    for step in toy.saved_steps(run):
        shutil.rmtree(checkpoint(run, step))
    assert main([f"resume={run}"]) == 1
    remedy = shlex.split(capsys.readouterr().err.partition(", use ")[2])
    assert main([*remedy, f"output_dir={tmp_path / 'more'}", "optimizer.lr=0"]) == 0
    torch.testing.assert_close(toy.weights(tmp_path / "more"), toy.weights(run))


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda path: os.truncate(path / "run.pt", 9)])
def test_going_on_from_an_earlier_checkpoint_keeps_the_later_results(run, caplog, lose):
    lose(checkpoint(run, 5))
    before = contents(run)
    assert resume(Painter, run, "trainer.max_steps=4").step == 4
    kept = run / "superseded/step-00000005"
    assert contents(kept) == {name: before[name] for name in (*RESULTS, "pictures/shade.png")}
    assert str(kept) in caplog.text


def test_starting_again_keeps_the_record_of_an_unfinished_run(finished, tmp_path):
    copy = toy.killed_after(finished, 0, tmp_path / "copy")
    resume(Painter, copy, "trainer.max_steps=1")
    assert toy.rows(copy / "superseded/step-00000005") == toy.rows(finished)


def test_an_ordinary_resume_sets_nothing_aside(finished, run, tmp_path):
    killed = toy.killed_after(finished, 2, tmp_path / "killed")
    resume(Painter, killed, "trainer.max_steps=6", "trainer.max_epochs=2")
    resume(Painter, run)
    assert not list(tmp_path.glob("*/superseded"))


def test_a_finished_run_that_is_made_longer_keeps_its_results(run):
    before = contents(run)
    resume(Painter, run, "trainer.max_epochs=2")
    assert contents(run)["model.safetensors"] != before["model.safetensors"]
    kept = contents(run / "superseded/step-00000005")
    assert kept == {name: before[name] for name in (*RESULTS, "pictures/shade.png")}


@pytest.mark.parametrize("name", RESULTS)
def test_a_new_run_refuses_a_folder_with_any_one_result(finished, tmp_path, name):
    shutil.copy(finished / name, tmp_path)
    with pytest.raises(RunFolderError, match="already holds a run"):
        fit(Toy, tmp_path)
    assert contents(tmp_path) == {name: (finished / name).read_bytes()}


def test_a_task_in_a_runs_folder_changes_none_of_its_files(run):
    before = contents(run)
    assert main(["task=eval", f"checkpoint={checkpoint(run, 2)}", f"output_dir={run}"]) == 0
    after = contents(run)
    made = {"summary-eval.json", "pictures-eval/shade.png", ".results.jsonl"}
    assert after.keys() - before.keys() == made
    assert before.items() <= after.items()


def test_a_task_takes_the_final_weights_over_an_earlier_checkpoint(run, tmp_path):
    shutil.rmtree(checkpoint(run, 5))
    assert main(["task=eval", f"checkpoint={run}", f"output_dir={tmp_path / 'out'}", toy.CPU]) == 0
    assert toy.summary(tmp_path / "out")["metrics"] == toy.summary(run)["metrics"]
