"""``after_update``, ``trainer.ema`` and ``optimizer._target_``, against plain PyTorch."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel

import safetrain
from safetrain.__main__ import main
from safetrain.errors import ConfigError, DivergenceError
from safetrain.training.average import WeightAverage
from tests.training import toy
from tests.training.test_trainer import TwoLosses, assert_same_model, batches, on, poisoned
from tests.training.toy import Toy, assert_same_run, checkpoint, fit, resume, rows

SAVING = ("trainer.max_steps=6", "trainer.checkpoint_every=3", "trainer.eval_every=3")


class Clamped(torch.optim.SGD):
    """torch runs the step hooks twice for a subclass like this."""

    def step(self, closure=None):
        super().step(closure)
        self.param_groups[0]["params"][0].data.clamp_(-0.1, 0.1)


def test_after_update_follows_each_applied_update_of_each_optimizer(tmp_path):
    seen = []

    class Watches(TwoLosses):
        def build_optimizers(self):
            head = torch.optim.SGD(self.model.head.parameters(), 0.1)
            return {"head": head, "body": Clamped(self.model.body.parameters(), 1.0)}

        def train_data(self):
            good = batches(4)
            return [*good[:3], poisoned(good[0]), good[3]]

        def after_update(self, optimizer):
            name = next(name for name, each in self.optimizers.items() if each is optimizer)
            seen.append((self.step, name, bool(self.model.body.weight.abs().max() <= 0.1)))
            self.model.head.bias.zero_()

    trainer = fit(Watches, tmp_path, "trainer.accumulate=2")
    assert seen == [(0, "head", False), (0, "body", True), (1, "head", True), (1, "body", True)]
    assert trainer.model.head.bias == 0


def test_the_average_is_torchs_and_is_evaluated_saved_and_exported(tmp_path):
    good, run = batches(6), tmp_path / "run"
    cls = on([*good[:2], poisoned(good[0]), *good[2:]])
    trainer = fit(cls, run, *SAVING, "precision=fp32", "dropout=0", "trainer.ema=0.3")

    torch.manual_seed(0)
    model = trainer.build_model().to(trainer.device)
    average = AveragedModel(
        model, avg_fn=lambda a, p, n: a.lerp(p, 1 - min(0.3, (1 + n) / (10 + n)))
    )
    average.update_parameters(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    points = torch.utils.data.default_collate(list(toy.Points(11)))
    inputs, targets = (each.to(trainer.device) for each in points)
    for step, (x, y) in enumerate(good, 1):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x.to(trainer.device)), y.to(trainer.device))).backward()
        optimizer.step()
        average.update_parameters(model)
        assert rows(run, "train")[step - 1]["loss"] == loss.item()
        if step % 3 == 0:
            expected = F.mse_loss(average(inputs), targets).item()
            assert rows(run, "eval")[step // 3 - 1]["loss"] == pytest.approx(expected)
            saved = toy.weights(checkpoint(run, step))
            torch.testing.assert_close(saved, dict(average.module.state_dict()), check_device=False)
    torch.testing.assert_close(toy.weights(run), saved, rtol=0, atol=0)
    assert_same_model(trainer, average.module, rtol=1e-5, atol=1e-6)

    Toy(safetrain.load_config("task=export", f"checkpoint={run}", f"output_dir={run}")).run()
    half = safetrain.load_half(copy.deepcopy(model), run / "model-fp16.safetensors")
    torch.testing.assert_close(half(inputs), average(inputs), rtol=0, atol=3e-3)
    assert (model(inputs) - average(inputs)).abs().max() > 3e-2


class Tied(Toy):
    def build_model(self):
        model = super().build_model()
        model[2].linear.weight = model[1].linear.weight
        model[0].bias.requires_grad_(False)
        return model.insert(0, torch.nn.BatchNorm1d(4))


def test_an_average_changes_no_training_and_resumes_bit_for_bit(tmp_path):
    run, plain = tmp_path / "run", tmp_path / "plain"
    fit(Tied, run, *SAVING, "trainer.ema=0.9")
    fit(Tied, plain, *SAVING)
    assert rows(run, "train") == rows(plain, "train")
    resume(Tied, toy.killed_after(run, 3, tmp_path / "same"))
    assert_same_run(tmp_path / "same", run)

    resume(Tied, toy.killed_after(run, 3, tmp_path / "off"), "trainer.ema=null")
    torch.testing.assert_close(toy.weights(tmp_path / "off"), toy.weights(plain), rtol=0, atol=0)
    resume(Tied, toy.killed_after(plain, 3, tmp_path / "on"), "trainer.ema=0.9999")
    start, end = (toy.weights(each)["1.weight"] for each in (checkpoint(plain, 3), plain))
    assert 0 < (toy.weights(tmp_path / "on")["1.weight"] - end).norm() < 0.3 * (start - end).norm()


def test_a_short_runs_average_is_near_its_end_and_far_from_its_start(tmp_path):
    for name, setting in {
        "mean": "trainer.ema=0.999",
        "end": "seed=0",
        "start": "optimizer.lr=0",
    }.items():
        fit(toy.Toy, tmp_path / name, "trainer.max_steps=40", "precision=fp32", setting)
    mean, end, start = (toy.weights(tmp_path / n)["0.weight"] for n in ("mean", "end", "start"))
    assert (mean - end).norm() < 0.15 * (start - end).norm()


def test_an_average_that_was_saved_with_no_warm_up_gets_none():
    model = torch.nn.Linear(1, 1)
    average, start = WeightAverage(model, 0.99), model.weight.item()
    average.resume({"weight": model.weight.detach() + 1}, counts={})
    average.after_update(torch.optim.SGD(model.parameters()))
    average.apply()
    assert model.weight.item() == pytest.approx(start + 0.01)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("RMSprop", {}),
        ("RMSprop", {"momentum": 0.9, "alpha": 0.5, "centered": True}),
        ("AdamW", {}),
        ("Adafactor", {"d": 2.0}),
    ],
)
def test_any_optimizer_class_has_its_own_defaults_and_arguments(tmp_path, name, arguments):
    data, run = batches(6), tmp_path / "run"
    settings = [f"optimizer.{key}={value}" for key, value in arguments.items()]
    settings += [f"optimizer._target_=torch.optim.{name}", "precision=fp32", "dropout=0"]
    fit(on(data), run, *SAVING, *settings)
    trainer = resume(on(data), toy.killed_after(run, 3, tmp_path / "copy"))
    torch.manual_seed(0)
    model = trainer.build_model().to(trainer.device)
    optimizer = getattr(torch.optim, name)(model.parameters(), 0.01, **arguments)
    for x, y in data:
        optimizer.zero_grad()
        F.mse_loss(model(x.to(trainer.device)), y.to(trainer.device)).backward()
        optimizer.step()
    assert_same_model(trainer, model)


@pytest.mark.slow
@torch.compiler.set_stance("force_eager")  # torchao compiles its step.
def test_an_8_bit_optimizer_is_checked_saved_and_resumed(tmp_path):
    pytest.importorskip("torchao.optim")
    run, settings = tmp_path / "run", (*SAVING, "optimizer._target_=torchao.optim.AdamW8bit")
    fit(Toy, run, *settings, "width=64")  # Smaller parameters keep fp32 moments.
    resume(Toy, toy.killed_after(run, 3, tmp_path / "copy"))
    assert_same_run(tmp_path / "copy", run)

    class Spoils(Toy):
        def after_update(self, optimizer):
            if self.step == 2:
                optimizer.state[self.model[1].linear.weight]["exp_avg"].scale.fill_(torch.inf)

    with pytest.raises(DivergenceError, match=r"optimizers\.main\.\d+ is not finite"):
        fit(Spoils, tmp_path / "spoilt", *settings, "width=64")


def test_a_recipes_settings_do_not_stand_in_another_classs_way(tmp_path, caplog):
    settings = "optimizer.betas=[0.5,0.6]", "scheduler=one_cycle", "trainer.max_steps=3"
    trainer = fit(Toy, tmp_path, "optimizer._target_=torch.optim.RMSprop", *settings)
    assert "torch.optim.RMSprop takes no betas" in caplog.text
    group = trainer.optimizer_for(trainer.model.parameters(), alpha=0.3).param_groups[0]
    assert (group["alpha"], trainer.optimizers["main"].param_groups[0]["momentum"]) == (0.3, 0)
    with pytest.raises(ConfigError, match=r"optimizer\._target_ is 'torch\.optim\.Adam', but"):
        resume(Toy, tmp_path, "optimizer._target_=torch.optim.Adam")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("_target_=torch.optim.Rmsprop", "not a subclass of torch.optim.Optimizer"),
        ("_target_=absent.Lion", "there is no absent"),
        ("_target_=torch.optim.RMSprop alhpa=1", "not an argument of torch.optim.RMSprop; did you"),
        ("_target_=torch.optim.RMSprop alpha=-1", "Invalid alpha"),
        ("_target_=torch.optim.LBFGS", "self.precision.step(closure=...)"),
        ("alpha=0.5", "optimizer.alpha is not a setting"),
        ("eps=null", "optimizer.eps is empty"),
    ],
)
def test_a_wrong_optimizer_is_named(tmp_path, capsys, settings, message):
    keys = [f"optimizer.{each}" for each in settings.split()]
    assert main(["trainer_class=tests.training.toy.Toy", f"output_dir={tmp_path}", *keys]) == 1
    assert re.search(f"error: .*{re.escape(message)}", capsys.readouterr().err)
    assert not (tmp_path / "config.yaml").exists()
