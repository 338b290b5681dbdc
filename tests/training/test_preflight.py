"""Faults of evaluation stop a run early, and lose none of it."""

import numpy as np
import pytest
import torch

import safetrain
from safetrain.errors import ConfigError
from tests.training import toy
from tests.training.toy import Toy, assert_same_run, fit, resume


def test_eval_data_that_nothing_scores_is_refused_at_the_start(tmp_path):
    class Unscored(Toy):
        compute_loss = safetrain.Trainer.compute_loss

        def training_step(self, batch):
            return self.optimize(lambda: self.model(batch[0]).square().mean())

    with pytest.raises(ConfigError, match=r"Unscored has eval_data.*define eval_step"):
        fit(Unscored, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for hook in ("eval_step", "evaluate"):
        scored = type("Scored", (Unscored,), {hook: lambda *_: {"score": 1}})
        summary = toy.make(scored, tmp_path / hook, "trainer.max_steps=1").fit()
        assert summary["metrics"] == {"score": 1}


def test_a_monitor_without_evaluation_is_refused_at_the_start(tmp_path):
    blind = type("Blind", (Toy,), {"eval_data": lambda self: None})
    with pytest.raises(ConfigError, match=r"trainer\.monitor is mae, but Blind has no evaluation"):
        fit(blind, tmp_path / "run", "trainer.monitor=mae")
    assert not (tmp_path / "run").exists()


class OwnEvaluation(Toy):
    def evaluate(self):
        return super().evaluate()


@pytest.mark.parametrize(
    ("cls", "eval_every", "stops_at"), [(Toy, 3, 1), (OwnEvaluation, 3, 3), (OwnEvaluation, 0, 5)]
)
def test_a_misspelt_monitor_stops_the_run_and_loses_nothing(tmp_path, cls, eval_every, stops_at):
    run, settings = tmp_path / "run", ("trainer.max_steps=5", f"trainer.eval_every={eval_every}")
    message = rf"is val_mae, but evaluation gives loss, mae\. .*resume={run} trainer\.monitor=NAME"
    with pytest.raises(ConfigError, match=message):
        fit(cls, run, *settings, "trainer.monitor=val_mae")
    assert toy.saved_steps(run) == [stops_at]
    with pytest.raises(ConfigError, match="is mse, but"):
        resume(cls, run, "trainer.monitor=mse")
    resume(cls, run, "trainer.monitor=MAE")
    fit(cls, tmp_path / "right", *settings, "trainer.monitor=mae")
    assert toy.summary(run)["best"]["metric"] == "mae"
    assert_same_run(run, tmp_path / "right")


def test_the_trial_of_a_right_monitor_takes_one_batch_and_leaves_no_trace(tmp_path):
    class Messy(Toy):
        batches = 0

        def build_model(self):
            model = super().build_model()
            model.register_buffer("seen", torch.zeros(()))
            return model

        def eval_step(self, batch):
            self.batches += 1
            self.model.seen += torch.rand(())
            self.log("note", {"step_seen": self.step})
            self.save_picture(f"step_{self.step}", np.zeros((1, 1), np.uint8))
            return super().eval_step((batch[0] * 3e5, batch[1]))  # In fp16, this promotes.

    plain = fit(Messy, tmp_path / "plain")
    tried = fit(Messy, tmp_path / "tried", "trainer.monitor=loss")
    assert tried.batches == plain.batches + 1
    assert_same_run(tmp_path / "tried", tmp_path / "plain")
    assert [path.name for path in (tmp_path / "tried/pictures").iterdir()] == ["step_5.png"]


@pytest.mark.parametrize(
    "eval_step",
    [
        lambda self, batch: {"score": 1} if len(batch[0]) == 3 else {},
        lambda self, batch: {"score": 4 / (self.step - 1)},
    ],
    ids=["only the last batch has it", "it fails at the first step"],
)
def test_the_trial_does_not_stop_a_run_whose_evaluation_works(tmp_path, eval_step):
    monitor = ("trainer.monitor=score", "trainer.monitor_mode=max")
    fit(type("Late", (Toy,), {"eval_step": eval_step}), tmp_path, *monitor)
    assert toy.summary(tmp_path)["best"]["value"] == 1
