"""The Trainer keeps what it was given, and does what was typed."""

import dataclasses

import pytest
import torch
from torch import nn

import safetrain
from safetrain.__main__ import main
from safetrain.errors import ConfigError
from safetrain.training.config.schema import OptimizerConfig
from tests.inference.models import Tempered
from tests.training import toy
from tests.training.toy import Toy, fit, make, resume, rows


class Scripted(Toy):
    def evaluate(self):
        return {"cross_entropy": abs(self.step - 2), "accuracy": -abs(self.step - 7)}


EVERY_STEP = ("trainer.eval_every=1", "trainer.checkpoint_every=1", "trainer.keep_checkpoints=1")


@pytest.mark.parametrize("name", ["cross_entropy", "neg_loss", "accuracy_drop", "reward_error"])
def test_a_monitor_with_no_known_direction_is_refused_before_anything_is_made(tmp_path, name):
    with pytest.raises(ConfigError, match=r"trainer\.monitor_mode=min"):
        fit(Scripted, tmp_path / "run", f"trainer.monitor={name}")
    assert not (tmp_path / "run").exists()


def test_a_resume_with_another_monitor_keeps_the_old_best(tmp_path):
    first = ("trainer.monitor=cross_entropy", "trainer.monitor_mode=min", "trainer.max_steps=5")
    fit(Scripted, tmp_path, *first, *EVERY_STEP)
    second = ("trainer.monitor=accuracy", "trainer.max_steps=8")
    resume(Scripted, tmp_path, *second)
    resume(Scripted, tmp_path, "trainer.max_steps=10")
    assert toy.saved_steps(tmp_path) == [2, 7, 10]


def test_a_run_that_was_saved_with_a_guessed_direction_goes_on_in_it(tmp_path, caplog):
    guess = ("trainer.monitor=cross_entropy", "trainer.monitor_mode=max", "trainer.max_steps=1")
    fit(Scripted, tmp_path, *guess, *EVERY_STEP)
    resume(Scripted, tmp_path, "trainer.monitor_mode=auto", "trainer.max_steps=3")
    assert toy.summary(tmp_path)["best"]["step"] == 1
    assert "which was a guess" in caplog.text


def test_metrics_with_the_names_of_the_records_own_fields_are_kept_beside_them(tmp_path):
    given = {"step": 11, "kind": 12, "lr": 13, "loss_scale": 14, "own_lr": 15, "loss": 16}

    class Clashing(Toy):
        def compute_loss(self, batch):
            return super().compute_loss(batch)[0], given

        def after_update(self, optimizer):
            self.log("note", {"step": 17})

    fit(Clashing, tmp_path / "clash", "trainer.max_steps=1", "precision=fp32")
    fit(Toy, tmp_path / "plain", "trainer.max_steps=1", "precision=fp32")
    (train,), (evaluation,), (note,) = (
        rows(tmp_path / "clash", k) for k in ("train", "eval", "note")
    )
    assert train == {
        "step": 1,
        "kind": "train",
        "lr": 0.01,
        "loss_scale": 1,
        "loss": 16,
        "own_step": 11,
        "own_kind": 12,
        "own_own_lr": 13,
        "own_loss_scale": 14,
        "own_lr": 15,
        "optimized_loss": rows(tmp_path / "plain", "train")[0]["loss"],
    }
    assert (evaluation["own_step"], evaluation["lr"], note["own_step"]) == (11, 13, 17)


def eps_of(trainer, **changes):
    return trainer.optimizer_for([nn.Parameter(torch.ones(1))], **changes).param_groups[0]["eps"]


def test_only_an_eps_that_was_left_alone_is_raised(tmp_path):
    assert eps_of(make(Toy, tmp_path)) == eps_of(Toy(make(Toy, tmp_path).config)) == 1e-7
    for eps in (1e-15, 1e-8):
        assert eps_of(make(Toy, tmp_path, f"optimizer.eps={eps}")) == eps
        assert eps_of(make(Toy, tmp_path), eps=eps) == eps
        assert eps_of(Toy({"optimizer": {"eps": eps}})) == eps
        named = ("optimizer._target_=torch.optim.AdamW", f"optimizer.kwargs.eps={eps}")
        assert eps_of(make(Toy, tmp_path, *named)) == eps
    config = dataclasses.replace(toy.ToyConfig(), optimizer=OptimizerConfig(eps=1e-15))
    assert eps_of(Toy(config)) == 1e-15


@pytest.mark.parametrize(("typed", "eps"), [((), 1e-7), (("optimizer.eps=1e-8",), 1e-8)])
def test_a_resume_and_a_repeat_have_the_runs_eps(tmp_path, typed, eps):
    fit(Toy, tmp_path, "trainer.max_steps=1", *typed)
    repeat = f"recipe={tmp_path / 'config.yaml'}"
    assert resume(Toy, tmp_path).optimizers["main"].param_groups[0]["eps"] == eps
    assert eps_of(Toy(safetrain.load_config(repeat))) == eps
    assert eps_of(Toy(safetrain.load_config(repeat, "optimizer.eps=1e-8"))) == 1e-8


@pytest.mark.parametrize(
    "typed", ["optimizer.betas=[0.5,0.9]", "optimizer=sgd optimizer.momentum=0.5"]
)
def test_one_cycle_leaves_a_typed_momentum_alone(tmp_path, typed):
    settings = ("scheduler.name=one_cycle", "trainer.max_steps=3", *typed.split())
    fit(Toy, tmp_path, *settings)
    (group,) = resume(Toy, tmp_path, "trainer.max_steps=4").optimizers["main"].param_groups
    assert group.get("betas", [group.get("momentum")])[0] == 0.5


def test_with_a_tiny_eps_tiny_gradients_train_as_in_fp32(tmp_path):
    class Faint(Toy):
        def compute_loss(self, batch):
            return 1e-9 * super().compute_loss(batch)[0]

    settings = ("optimizer.eps=1e-15", "trainer.max_steps=30", "dropout=0")
    half, full = (
        fit(Faint, tmp_path / name, *settings, f"precision={name}") for name in ("fp16", "fp32")
    )
    torch.testing.assert_close(half.model.state_dict(), full.model.state_dict(), atol=0.02, rtol=0)


class Penalised(Toy):
    def compute_loss(self, batch):
        x, y = batch[0].requires_grad_(), batch[1]
        (slope,) = torch.autograd.grad(self.model(x).sum(), x, create_graph=True)
        return (slope[:, :1] - y).square().mean()


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_loss_that_takes_a_gradient_is_evaluated(tmp_path, precision):
    trainer = fit(Penalised, tmp_path / "run", "trainer.eval_every=2", f"precision={precision}")
    trainer.model.eval()
    data = toy.Points(11)
    expected = trainer.compute_loss(torch.utils.data.default_collate([data[n] for n in range(11)]))
    assert main(["task=eval", f"checkpoint={tmp_path}/run", f"output_dir={tmp_path}/eval"]) == 0
    for name in ("run", "eval"):
        found = toy.summary(tmp_path / name)["metrics"]["loss"]
        assert found == pytest.approx(expected.item(), rel=5e-3)


def test_an_evaluation_that_calls_backward_trains_nothing(tmp_path):
    class Salient(Toy):
        def eval_step(self, batch):
            self.model(batch[0]).sum().backward()
            return super().eval_step(batch)

    for cls in (Salient, Toy):
        fit(cls, tmp_path / cls.__name__, "trainer.eval_every=1", "precision=fp32")
    torch.testing.assert_close(*(toy.weights(tmp_path / n) for n in ("Salient", "Toy")))


class Greedy(Toy):
    def compute_loss(self, batch):
        if self.step == 1 and self.config.note == "device":
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 ..."
            )
        if self.step == 1:
            (bytearray if self.config.note == "python" else torch.empty)(2**55)
        return super().compute_loss(batch)


@pytest.mark.parametrize("place", ["device", "torch", "python"])
def test_running_out_of_memory_is_one_line(tmp_path, capsys, place):
    settings = (f"trainer_class={__name__}.Greedy", *toy.BASE, f"note={place}")
    assert main([*settings, f"output_dir={tmp_path}"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: out of memory") and "trainer.batch_size from 4" in line


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_weights_files_hold_extra_state_and_sparse_buffers(tmp_path, layout):
    class Annealed(Toy):
        def build_model(self):
            return nn.Sequential(nn.Linear(4, 8), Tempered(layout=layout), nn.Linear(8, 1))

        def after_update(self, optimizer):
            self.model[1].temperature += 1
            self.model[1].mixing.mul_(0.5)

    trained = fit(Annealed, tmp_path / "run", "trainer.max_steps=3").model[1]
    for folder in (tmp_path / "run", toy.checkpoint(tmp_path / "run", 3)):
        file = f"weights={folder / 'model.safetensors'}"
        loaded = make(Annealed, tmp_path / "eval" / folder.name, "task=eval", file)
        loaded.run()
        assert loaded.model[1].temperature == 4
        torch.testing.assert_close(loaded.model[1].mixing, trained.mixing)
