"""The command line: help, errors, sweeps, tasks, loggers, and a user's own folder."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import safetrain
from safetrain.__main__ import main
from safetrain.errors import ConfigError
from safetrain.training.checkpoints.weights import read as read_weights
from tests.training import toy
from tests.training.toy import BASE, Toy, rows

TOY = ("trainer_class=tests.training.toy.Toy", *BASE)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    toy.fit(Toy, folder, "trainer.eval_every=2", "trainer.checkpoint_every=2", "width=6")
    return folder


def test_help_lists_the_recipes_and_the_precision_keys(capsys):
    assert main(["--help"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("edsr", "dreamer", "precision.loss_scale.init=", "bf16"))
    assert main([*TOY, "width=5", "--help"]) == 0
    assert "width=5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "choose recipe=NAME"),
        (["--max-steps", "3"], "key=value"),
        (["--config-dir", "absent"], "does not exist"),
        (["trainer_class=absent.Mine"], "there is no absent"),
        (["trainer_class=pathlib.Path"], "not a subclass of safetrain.Trainer"),
        (["resume=."], "not a run folder"),
        ([*TOY, "widht=3"], "did you mean width?"),
        ([*TOY, "precision.fp32_modules=[absent]"], "absent"),
        ([*TOY, "trainer.loggers=[absent.Mine]"], "there is no absent"),
        ([*TOY, "weights=absent.pt"], "absent.pt is not a file"),
        (["recipe=edsr", "data.train=absent"], "absent is not a folder"),
        ([*TOY, "task=evl"], "did you mean eval?"),
        ([*TOY, "task=eval"], "needs checkpoint=RUN_DIR or weights=FILE"),
        (["-m", *TOY, "trainer.max_steps=1,-1"], "trainer.max_steps is -1"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing_behind(
    tmp_path, capsys, caplog, arguments, message
):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert not caplog.messages
    assert not list(tmp_path.iterdir())


def test_a_sweep_gives_each_run_its_own_folder(tmp_path):
    sweep = ["-m", *TOY, "precision=fp32,fp16", "trainer.max_steps=1"]
    assert main([*sweep, "output_dir=sweep"]) == main(sweep) == 0
    for folder in ("sweep", "runs"):
        summaries = [toy.summary(path) for path in sorted((tmp_path / folder).iterdir())]
        assert [each["precision"]["dtype"] for each in summaries] == ["fp32", "fp16"]


def test_the_progress_bar_shows_the_loss_and_the_loss_scale(tmp_path, capsys):
    main([*TOY, "trainer.progress=true", "output_dir=run"])
    last = rows(tmp_path / "run", "train")[-1]
    assert f"loss {last['loss']:.6g}, loss_scale {last['loss_scale']:g}" in capsys.readouterr().err


def test_a_shown_config_is_a_recipe_for_the_same_run(run, tmp_path, capsys):
    assert main([f"recipe={run / 'config.yaml'}", "--show-config"]) == 0
    (tmp_path / "again.yml").write_text(capsys.readouterr().out)
    assert main(["recipe=again.yml", "output_dir=again"]) == 0
    toy.assert_same_run(tmp_path / "again", run)


def test_eval_gives_the_metrics_of_the_checkpoint_or_file_that_it_is_given(run, tmp_path):
    def evaluated(*arguments):
        shutil.rmtree("out", ignore_errors=True)
        assert main([*arguments, toy.CPU, "task=eval", "output_dir=out"]) == 0
        return toy.summary(tmp_path / "out")["metrics"]["loss"]

    logged = {row["step"]: row["loss"] for row in rows(run, "eval")}
    torch.save(toy.weights(run), "weights.pt")
    shutil.copytree(run, "slim", ignore=shutil.ignore_patterns("checkpoints"))
    assert evaluated(f"checkpoint={toy.checkpoint(run, 4)}") == logged[4] != logged[5]
    assert evaluated(f"checkpoint={run}") == evaluated("checkpoint=slim") == logged[5]
    assert evaluated(*TOY, "width=6", "weights=weights.pt") == logged[5]


def test_a_task_does_not_overwrite_a_runs_summary(run):
    before = toy.summary(run)
    assert main(["task=eval", f"checkpoint={run}", f"output_dir={run}", "precision=fp32"]) == 0
    assert toy.summary(run) == before
    assert json.loads((run / "summary-eval.json").read_text())["precision"]["dtype"] == "fp32"


def test_weights_start_a_new_run_and_must_fit(run, tmp_path):
    weights = f"weights={run / 'model.safetensors'}"
    toy.fit(Toy, tmp_path / "tuned", weights, "width=6", "optimizer.lr=0")
    torch.testing.assert_close(toy.weights(tmp_path / "tuned"), toy.weights(run))
    with pytest.raises(ConfigError, match=r"0.weight has the shape \(6, 4\) there and \(8, 4\)"):
        toy.fit(Toy, tmp_path / "wide", weights)
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    with pytest.raises(ConfigError, match="holds more than weights"):
        toy.fit(Toy, tmp_path / "pickled", "weights=module.pt")


def test_a_weights_file_cut_short_anywhere_is_called_damaged(tmp_path):
    path = tmp_path / "weights.pt"
    torch.save({"w": torch.ones(3)}, path, _use_new_zipfile_serialization=False)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ConfigError, match="is damaged"):
            read_weights(path)


def test_a_subclass_adds_a_task(run, tmp_path):
    class Predicts(Toy):
        def task_predict(self):
            x = torch.tensor(json.loads(self.config.input.read_text()), device=self.device)
            return {"y": self.model(x), "training": self.model.training}

    (tmp_path / "x.json").write_text("[1.0, 0, 0, 0]")
    trainer = Predicts(safetrain.load_config("task=predict", f"checkpoint={run}", "input=x.json"))
    metrics = trainer.run()["metrics"]
    model = trainer.build_model().to(trainer.device).eval()
    model.load_state_dict(toy.weights(run))
    x = torch.eye(4, device=trainer.device)[0]
    assert metrics == {"y": model(x).tolist(), "training": False}


def test_diagnose_and_export_work_for_any_trainer(run, tmp_path):
    for task in ("diagnose", "export"):
        assert main([f"task={task}", f"checkpoint={run}", "output_dir=out"]) == 0
    assert "1.linear" in (tmp_path / "out/diagnosis.json").read_text()
    model = toy.make(Toy, tmp_path, "width=6").build_model().eval()
    half = safetrain.load_half(model, tmp_path / "out/model-fp16.safetensors")
    model.load_state_dict(toy.weights(run))
    torch.testing.assert_close(half(torch.eye(4)).float(), model(torch.eye(4)), rtol=0, atol=5e-3)


def test_a_users_logger_gets_every_row(tmp_path):
    class Keeps(safetrain.Logger):
        def open(self, run_dir, step):
            self.rows = []

        def log(self, row):
            self.rows.append(row)

    keeps = Keeps()
    toy.fit(type("Logs", (Toy,), {"build_loggers": lambda self: [keeps]}), tmp_path)
    assert keeps.rows == rows(tmp_path)


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    class Paints(Toy):
        def evaluate(self):
            self.save_picture("black", torch.zeros(2, 3, dtype=torch.uint8))
            return {}

    toy.fit(Paints, tmp_path / "run", "trainer.loggers=tensorboard", "trainer.checkpoint_every=2")
    copy = toy.killed_after(tmp_path / "run", 2, tmp_path / "copy")
    toy.resume(Paints, copy)
    board = events.EventAccumulator(str(copy / "tensorboard")).Reload()
    shown = [(point.step, point.value) for point in board.Scalars("train/loss")]
    assert shown == [(row["step"], row["loss"]) for row in rows(copy, "train")]
    assert [(image.step, image.width) for image in board.Images("black")] == [(5, 3)]


OWN_TRAINER = """
import signal
import pytest
from tests.training.toy import Toy, leave_out_charts

class Mine(Toy):
    def run(self):
        with pytest.MonkeyPatch.context() as patch:
            leave_out_charts(patch)
            return super().run()

    def training_step(self, batch):
        if self.step == 1:
            signal.raise_signal(signal.SIGTERM)
        return super().training_step(batch)
"""


@pytest.mark.slow
def test_a_users_own_folder_runs_and_the_printed_command_resumes_it_elsewhere(tmp_path, capsys):
    project = tmp_path / "my project"
    (project / "conf/recipe").mkdir(parents=True)
    (project / "own_trainer.py").write_text(OWN_TRAINER)
    (project / "conf/recipe/mine.yaml").write_text("trainer_class: own_trainer.Mine\nwidth: 3")
    arguments = ["--config-dir", "my project/conf", "recipe=mine", *BASE, "output_dir=my run"]
    assert main(arguments) == 128 + signal.SIGTERM
    _, *command = shlex.split(capsys.readouterr().err.splitlines()[-1].partition("To go on: ")[2])
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, *command], cwd=project / "conf", env=environment, check=True)
    assert [row["step"] for row in rows(tmp_path / "my run", "train")] == [1, 2, 3, 4, 5]
    assert toy.weights(tmp_path / "my run")["0.weight"].shape == (3, 4)
