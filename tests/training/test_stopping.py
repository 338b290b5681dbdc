"""The monitored metric, ``trainer.patience`` and ``stop()``."""

import logging
import math

import pytest

from safetrain.errors import ConfigError
from safetrain.training.monitor import direction
from tests.training import toy
from tests.training.toy import Toy, assert_same_run, fit, resume

EVERY_STEP = ("trainer.max_steps=12", "trainer.eval_every=1", "precision=fp32")
SAVING = ("trainer.checkpoint_every=1", "trainer.keep_checkpoints=99")


def scoring(name, values):
    return type("Scored", (Toy,), {"evaluate": lambda self: {name: values[self.step - 1]}})


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("loss val_loss niqe kl KL_div FID lpips loss/total return_set/mse", "min"),
        ("psnr Set5/ssim eval_return top1_acc mAP lossy_jpegs/psnr", "max"),
        ("quality score sparkle Set5/energy", None),
        ("reward_loss neg_mse psnr_drop error_free", None),
    ],
)
def test_a_name_gives_a_direction_or_none(names, expected):
    assert {direction(name, "auto") for name in names.split()} == {expected}


@pytest.mark.parametrize(
    ("name", "mode", "best", "said", "level"),
    [
        ("niqe", "auto", 2, "has the lowest niqe", logging.INFO),
        ("energy", "max", 1, "has the highest energy", logging.INFO),
        ("energy", "min", 2, "has the lowest energy", logging.INFO),
    ],
)
def test_the_direction_is_said_before_training(tmp_path, caplog, name, mode, best, said, level):
    settings = f"trainer.monitor={name}", f"trainer.monitor_mode={mode}", "trainer.max_steps=3"
    fit(scoring(name, [9, 1, 5]), tmp_path, *EVERY_STEP, *settings)
    assert toy.summary(tmp_path)["best"]["step"] == best
    before = caplog.records[: [m.startswith("step 1:") for m in caplog.messages].index(True)]
    assert [record.levelno for record in before if said in record.message] == [level]


def test_patience_ends_a_finished_run_and_survives_a_resume(tmp_path):
    # A tie and a NaN are no gain, and a gain starts the count again.
    cls, run = scoring("loss", [5, 6, 6, 4, 4, math.nan, 7, 3, 9, 9, 9, 9]), tmp_path / "run"
    summary = toy.make(cls, run, *EVERY_STEP, *SAVING, "trainer.patience=3").fit()
    assert (summary["status"], summary["stopped_by"]) == ("finished", "trainer.patience")
    assert (summary["steps"], summary["best"]["step"]) == (7, 4)
    for step in (5, 7):
        resume(cls, toy.killed_after(run, step, tmp_path / str(step)))
        assert_same_run(tmp_path / str(step), run)
    resume(cls, run, "trainer.patience=5")
    assert (toy.summary(run)["steps"], toy.summary(run)["stopped_by"]) == (12, None)


def test_a_resume_that_corrects_the_direction_looks_for_the_best_anew(tmp_path):
    cls = scoring("energy", [9, 8, 7, 6, 5, 7, 8, 1, 1, 1, 1, 1])
    wrong = ("trainer.monitor=energy", "trainer.monitor_mode=max")
    assert fit(cls, tmp_path, *EVERY_STEP, *wrong, "trainer.patience=2").step == 3
    assert resume(cls, tmp_path, "trainer.monitor_mode=min").step == 7
    assert toy.summary(tmp_path)["best"]["step"] == 5


@pytest.mark.parametrize(
    ("hooks", "setting", "message"),
    [
        ({"eval_data": lambda self: None}, "seed=0", r"patience is 2, but Mine has no evaluation"),
        ({"eval_step": lambda *_: {"iou": 1}}, "seed=0", r"gives iou\. Step 1.*monitor=NAME"),
        ({}, "trainer.eval_every=0", r"set trainer\.eval_every above 0"),
    ],
)
def test_patience_with_nothing_to_count_is_refused(tmp_path, hooks, setting, message):
    with pytest.raises(ConfigError, match=message):
        fit(type("Mine", (Toy,), hooks), tmp_path, "trainer.patience=2", setting)


class StopsInAStep(Toy):
    def training_step(self, batch):
        if self.step == 3:
            self.stop()
        return super().training_step(batch)


class StopsInEvaluation(Toy):
    def eval_step(self, batch):
        if self.step in (1, 4):  # At step 1, only the monitor's trial comes here.
            self.stop()
        return super().eval_step(batch)


@pytest.mark.parametrize("cls", [StopsInAStep, StopsInEvaluation])
def test_stop_ends_the_run_after_a_whole_step_until_its_limit_is_raised(tmp_path, cls):
    run, plain = tmp_path / "run", tmp_path / "plain"
    settings = "trainer.accumulate=2", "trainer.eval_every=4", "trainer.monitor=loss", *SAVING
    summary = toy.make(cls, run, *settings, "trainer.max_steps=9").fit()
    fit(Toy, plain, *settings, "trainer.max_steps=4")
    assert summary == toy.summary(plain) | {"stopped_by": "stop()"}
    assert toy.rows(run) == toy.rows(plain)
    resume(Toy, toy.killed_after(run, 4, tmp_path / "killed"))
    assert_same_run(tmp_path / "killed", run)
    assert resume(cls, run, "trainer.max_steps=10").step == 10
