"""The Trainer against plain PyTorch loops."""

import copy
import itertools
import logging
import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import safetrain
from safetrain.errors import ConfigError, DivergenceError
from tests.training import toy
from tests.training.toy import Toy, fit, rows


def batches(count, size=4):
    points = toy.Points(count * size)
    x = points.inputs
    return list(zip(x.split(size), x[:, :2].sum(1, keepdim=True).sin().split(size), strict=True))


def poisoned(batch):
    return torch.full_like(batch[0], math.nan), batch[1]


def on(data):
    class OnData(Toy):
        def train_data(self):
            return data

    return OnData


def assert_same_model(trainer, model, **tolerance):
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(
        trainer.model.state_dict(), model.state_dict(), check_device=False, **tolerance
    )


def test_fp32_gives_the_bits_of_a_plain_loop(tmp_path):
    data = batches(3)
    settings = ("trainer.max_steps=7", "trainer.clip_grad_norm=0.5", "trainer.eval_every=2")
    schedule = ("scheduler.name=step", "scheduler.milestones=[2,5]")
    trainer = fit(on(data), tmp_path, "precision=fp32", "seed=3", *settings, *schedule)

    torch.manual_seed(3)
    model = trainer.build_model().to(trainer.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.1 ** ((n > 1) + (n > 4)))
    losses = []
    for x, y in itertools.islice(itertools.cycle(data), 7):
        optimizer.zero_grad()
        losses.append(F.mse_loss(model(x.to(trainer.device)), y.to(trainer.device)))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    assert_same_model(trainer, model)
    assert [row["loss"] for row in rows(tmp_path, "train")] == [loss.item() for loss in losses]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_16_bits_learn_what_fp32_learns(tmp_path, dtype):
    settings = ("trainer.max_steps=40", "dropout=0", "trainer.eval_every=20")
    half = toy.make(Toy, tmp_path / "half", f"precision={dtype}", *settings).fit()
    full = toy.make(Toy, tmp_path / "full", "precision=fp32", *settings).fit()
    assert half["metrics"]["loss"] == pytest.approx(full["metrics"]["loss"], rel=0.05)
    start = toy.make(Toy, tmp_path / "start", "trainer.max_steps=1", "dropout=0").fit()
    assert half["metrics"]["loss"] < 0.6 * start["metrics"]["loss"]
    assert half["precision"]["half_fraction"] == 1.0
    assert half == toy.summary(tmp_path / "half")


def test_the_run_folder_has_its_files_and_fp32_weights(tmp_path):
    trainer = fit(Toy, tmp_path, "trainer.max_steps=4", "trainer.log_every=3")
    files = {path.name for path in tmp_path.iterdir() if not path.name.startswith(".")}
    expected = {"config.yaml", "metrics.jsonl", "model.safetensors", "summary.json", "report.html"}
    assert files == {*expected, "checkpoints"}
    torch.testing.assert_close(toy.weights(tmp_path), dict(trainer.model.cpu().state_dict()))
    assert len({(tmp_path / name).stat().st_mode for name in expected}) == 1
    assert [row["step"] for row in rows(tmp_path, "train")] == [3, 4]
    assert set(rows(tmp_path, "train")[0]) == {"step", "kind", "loss", "mae", "loss_scale", "lr"}


def test_accumulation_equals_the_larger_batch_also_for_a_last_short_step(tmp_path):
    common = ("precision=fp32", "dropout=0", "trainer.max_epochs=1", "optimizer=sgd")
    small = fit(Toy, tmp_path / "a", *common, "trainer.accumulate=3", "trainer.clip_grad_norm=0.2")
    large = fit(Toy, tmp_path / "b", *common, "trainer.batch_size=12", "trainer.clip_grad_norm=0.2")
    assert small.step == small.total_steps == large.step == 2
    assert_same_model(small, large.model, rtol=1e-5, atol=1e-7)
    losses = [[row["loss"] for row in rows(tmp_path / name, "train")] for name in "ab"]
    assert losses[0] == pytest.approx(losses[1])


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ((), 5),
        (("trainer.max_epochs=2",), 10),
        (("trainer.max_epochs=2", "trainer.max_steps=7"), 7),
    ],
)
def test_a_run_ends_at_the_first_limit(tmp_path, settings, steps):
    trainer = fit(Toy, tmp_path, *settings)
    assert trainer.step == trainer.total_steps == steps


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_batch_leaves_no_trace_in_weights_or_schedule(tmp_path, accumulate):
    clean = batches(8)
    dirty = [*clean[:3], poisoned(clean[0]), *clean[3:]]
    common = (f"trainer.max_steps={8 // accumulate}", f"trainer.accumulate={accumulate}")
    reference = fit(on(clean), tmp_path / "clean", *common, "scheduler.name=cosine")
    trainer = fit(on(dirty), tmp_path / "dirty", *common, "scheduler.name=cosine")
    assert_same_model(trainer, reference.model)
    assert rows(tmp_path / "dirty", "train") == rows(tmp_path / "clean", "train")
    kinds = [row["event"]["kind"] for row in rows(tmp_path / "dirty", "event")]
    assert kinds.count("dropped") == 1
    assert toy.summary(tmp_path / "dirty")["precision"]["dropped_steps"] == 1


class OwnStep(Toy):
    def training_step(self, batch):
        result = self.optimize(lambda: self.compute_loss(batch))
        return result and {"loss": result[0]}


@pytest.mark.parametrize("cls", [Toy, OwnStep])
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_a_bad_batch_that_ends_the_data_does_not_cost_the_good_ones(tmp_path, cls, dtype):
    def trained(name, data):
        own = type("OnData", (cls,), {"train_data": lambda self: data})
        return fit(own, tmp_path / name, "trainer.accumulate=3", f"precision={dtype}")

    clean = batches(5)
    trainer = trained("dirty", [*clean, poisoned(clean[0])])
    assert trainer.step == 2
    assert_same_model(trainer, trained("clean", clean).model)


def test_a_loss_that_is_bad_in_the_last_batch_is_trained_on_the_batches_before(tmp_path):
    class SecondLossFails(TwoLosses):
        def train_data(self):
            return list(enumerate(batches(2)))

        def training_step(self, batch):
            (number, (x, y)), body, head = batch, self.model.body, self.model.head
            self.optimize(lambda: F.mse_loss(head(y), y), self.optimizers["head"])
            x = x * math.nan if number else x
            self.optimize(lambda: F.mse_loss(body(x), y), self.optimizers["body"])

    trainer = fit(SecondLossFails, tmp_path, "precision=fp32", "trainer.accumulate=2")
    torch.manual_seed(0)
    body, (x, y) = trainer.build_model().body, batches(2)[0]
    F.mse_loss(body(x), y).backward()
    torch.optim.SGD(body.parameters(), 0.1).step()
    torch.testing.assert_close(trainer.model.body.cpu().state_dict(), body.state_dict())


def test_events_do_not_flood_the_record(tmp_path):
    good = batches(1)[0]
    fit(on([poisoned(good)] * 70 + [good]), tmp_path, "precision=fp32", "trainer.max_steps=1")
    assert [row["count"] for row in rows(tmp_path, "event")] == [*range(1, 33), 64]
    assert toy.summary(tmp_path)["events"] == {"dropped": 70}


def test_divergence_stops_with_the_last_good_state_saved(tmp_path):
    good = batches(3)
    data = [*good, *[poisoned(good[0])] * 9]
    with pytest.raises(DivergenceError, match=r"last good state is saved in .*step-00000003"):
        fit(on(data), tmp_path / "bad", "trainer.max_steps=9", "precision.max_bad_steps=4")
    assert toy.summary(tmp_path / "bad")["status"] == "diverged"
    assert (tmp_path / "bad" / "report.html").exists()
    toy.resume(on(data), tmp_path / "bad", "trainer.max_steps=3")
    fit(on(good), tmp_path / "good", "trainer.max_steps=3")
    torch.testing.assert_close(toy.weights(tmp_path / "bad"), toy.weights(tmp_path / "good"))


class Loud(Toy):
    """A model whose hidden activations are far beyond fp16."""

    def build_model(self):
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        with torch.no_grad():
            model[0].weight *= 1e3
            model[1].weight *= 1e3
        return model


def test_an_overflow_is_repaired_and_recorded(tmp_path, caplog):
    half = toy.make(Loud, tmp_path / "half", "trainer.max_steps=5").fit()
    full = toy.make(Loud, tmp_path / "full", "trainer.max_steps=5", "precision=fp32").fit()
    assert half["metrics"]["loss"] == pytest.approx(full["metrics"]["loss"], rel=0.02)
    assert "1" in half["precision"]["promoted"]
    events = [row["event"] for row in rows(tmp_path / "half", "event")]
    promotion = next(event for event in events if event["kind"] == "promoted")
    assert promotion["message"] in caplog.text


@pytest.mark.slow
def test_a_compiled_run_is_repaired_too_and_is_not_recompiled_each_step(tmp_path):
    graphs, calls = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: calls.append(1) or graph(*inputs)

    settings = ("trainer.max_steps=8", "precision.audit_every=0")
    eager = fit(Loud, tmp_path / "eager", *settings)
    with torch.compiler.set_stance(force_backend=backend):
        compiled = fit(Loud, tmp_path / "compiled", *settings, "trainer.compile=true")
    assert len(graphs) == 2  # Before and after the promotion.
    assert len(calls) >= 8
    assert compiled.precision.promoted == eager.precision.promoted
    assert_same_model(compiled, eager.model, rtol=1e-3, atol=1e-3)


def test_evaluation_data_is_prepared_in_fp32(tmp_path):
    class Prepares(Toy):
        def eval_data(self):
            return (torch.full((1, 1), 1.0001) @ torch.ones(1, 1) for _ in range(2))

        def eval_step(self, batch):
            return {"value": batch.item()}

    metrics = toy.make(Prepares, tmp_path, "trainer.max_steps=1").fit()["metrics"]
    assert metrics["value"] == pytest.approx(1.0001, abs=1e-6)


def test_evaluation_is_guarded(tmp_path):
    class FarAway(Toy):
        def eval_data(self):
            return [(x * 3e5, y) for x, y in batches(2)]

    half = toy.make(FarAway, tmp_path / "half", "trainer.max_steps=1").fit()
    full = toy.make(FarAway, tmp_path / "full", "trainer.max_steps=1", "precision=fp32").fit()
    assert half["metrics"]["mae"] == pytest.approx(full["metrics"]["mae"], rel=0.02)


def test_an_fp32_run_is_warned_once_before_and_once_after_it_outgrows_fp16(tmp_path, caplog):
    class Growing(Toy):
        def eval_data(self):
            return None

        def evaluate(self):
            size = [1, 2e4, 3e4, 1e5, 2e5][self.step - 1]
            self.model(size * torch.ones(1, 4, device=self.device))
            return {"score": self.step}

        def build_model(self):
            model = nn.Sequential(nn.Identity(), nn.Linear(4, 1))
            nn.init.zeros_(model[1].weight)
            return model

    fit(Growing, tmp_path, "precision=fp32", "trainer.max_steps=5", "trainer.eval_every=1")
    assert [row["modules"]["0"] for row in rows(tmp_path, "headroom")] == [1, 2e4, 3e4, 1e5, 2e5]
    near, above = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert near.startswith("step 2: 0 reached 20,000 in evaluation, near")
    assert above.startswith("step 4: 0 reached 100,000 in evaluation, above")


def test_evaluation_weighs_samples_equally_and_keeps_frozen_parts_frozen(tmp_path):
    class Frozen(Toy):
        def build_model(self):
            model = super().build_model()
            model[1].eval()
            return model

    trainer = fit(Frozen, tmp_path, "precision=fp32", "trainer.max_steps=2")
    assert [block.dropout.training for block in trainer.model[1:3]] == [False, True]
    x, y = torch.utils.data.default_collate(list(toy.Points(11)))
    expected = F.mse_loss(trainer.model.cpu().eval()(x), y).item()
    assert toy.summary(tmp_path)["metrics"]["loss"] == pytest.approx(expected)


class TwoLosses(Toy):
    """The head's loss also reaches the body, which it must not train."""

    def build_model(self):
        return nn.ModuleDict({"body": nn.Linear(4, 1), "head": nn.Linear(1, 1)})

    def build_optimizers(self):
        return {name: torch.optim.SGD(part.parameters(), 0.1) for name, part in self.model.items()}

    def eval_data(self):
        return None

    def training_step(self, batch):
        (x, y), body, head = batch, self.model.body, self.model.head
        first = self.optimize(
            lambda: F.mse_loss(head(body(x)), y), self.optimizers["head"], clip_grad_norm=0.05
        )
        second = self.optimize(lambda: F.mse_loss(body(x), y), self.optimizers["body"])
        return {"loss": second, "head_loss": first}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_loss_trains_only_its_own_optimizer(tmp_path, accumulate):
    class OnBatches(TwoLosses):
        def train_data(self):
            return batches(4 * accumulate, size=8 // accumulate)

    trainer = fit(OnBatches, tmp_path, "precision=fp32", f"trainer.accumulate={accumulate}")
    torch.manual_seed(0)
    model = trainer.build_model()
    for x, y in batches(4, size=8):
        before = copy.deepcopy(model)
        F.mse_loss(model.head(before.body(x)), y).backward()
        nn.utils.clip_grad_norm_(model.head.parameters(), 0.05)
        F.mse_loss(model.body(x), y).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.zero_grad()
    assert_same_model(trainer, model, rtol=1e-5, atol=1e-6)
    assert {"lr_body", "lr_head", "head_loss"} < set(rows(tmp_path, "train")[0])


def test_a_schedule_waits_for_its_own_optimizer(tmp_path):
    class Seldom(TwoLosses):
        def training_step(self, batch):
            for name in ("body", "head")[: 1 + self.step % 2]:
                loss_fn = lambda: self.model.head(self.model.body(batch[0])).square().mean()  # noqa: E731
                self.optimize(loss_fn, self.optimizers[name])

    fit(Seldom, tmp_path, "trainer.max_steps=4", "scheduler.name=linear")
    rates = [(row["lr_body"], row["lr_head"]) for row in rows(tmp_path, "train")]
    np.testing.assert_allclose(rates, [(0.1, 0.1), (0.075, 0.1), (0.05, 0.075), (0.025, 0.075)])


def test_a_plateau_schedule_follows_the_monitored_metric(tmp_path):
    class Plateau(Toy):
        def build_schedulers(self):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizers["main"], patience=0)

        def evaluate(self):
            return {"loss": 1.0}

    fit(Plateau, tmp_path, "trainer.max_steps=5", "trainer.eval_every=2")
    assert [row["lr"] for row in rows(tmp_path, "train")] == pytest.approx([0.01] * 4 + [0.001])


class ThreeAdams(Toy):
    """One from the base class, one from ``optimizer_for``, and one of the user's own."""

    def build_optimizers(self):
        self.gain, self.offset = (torch.ones((), requires_grad=True) for _ in range(2))
        configured = self.optimizer_for([self.gain], lr=0.5)
        return [super().build_optimizers(), configured, torch.optim.Adam([self.offset])]


def settings_of(trainer, key):
    return [optimizer.param_groups[0][key] for optimizer in trainer.optimizers.values()]


@pytest.mark.parametrize(
    ("setting", "eps"),
    [
        ("precision=fp16", [1e-7, 1e-7, 1e-8]),
        ("precision=bf16", [1e-8] * 3),
        ("precision.adam_eps=null", [1e-8] * 3),
        ("precision.adam_eps=1e-4", [1e-4] * 3),
    ],
)
def test_auto_raises_eps_under_fp16_in_the_optimizers_the_trainer_builds(tmp_path, setting, eps):
    trainer = fit(ThreeAdams, tmp_path, "trainer.max_steps=1", setting)
    assert settings_of(trainer, "eps") == eps
    assert settings_of(trainer, "lr") == [0.01, 0.5, 0.001]


def test_a_raised_eps_is_logged_once(tmp_path, caplog):
    fit(Toy, tmp_path, "trainer.max_steps=1")
    assert caplog.text.count("Adam's eps raised from 1e-08 to 1e-07") == 1


def test_optimizer_for_names_a_misspelt_key():
    with pytest.raises(ConfigError, match=r"did you mean optimizer\.betas"):
        Toy().optimizer_for(nn.Linear(1, 1).parameters(), beta=(0.5, 0.9))


def test_pictures_and_own_rows_reach_the_run_folder(tmp_path):
    frames = [np.full((3, 5, 3), shade, np.uint8) for shade in (0, 255)]

    class Painter(Toy):
        def evaluate(self):
            self.save_picture("still", frames[1])
            self.save_picture("film", frames)
            self.log("episode", {"return": np.float32(3), "missing": math.nan})
            return {}

    fit(Painter, tmp_path, "trainer.max_steps=2")
    np.testing.assert_array_equal(Image.open(tmp_path / "pictures/still.png"), frames[1])
    with Image.open(tmp_path / "pictures/film.gif") as film:
        assert film.n_frames == 2
    assert rows(tmp_path, "episode") == [
        {"step": 2, "kind": "episode", "return": 3, "missing": None}
    ]


@pytest.mark.parametrize(
    ("hook", "function", "message"),
    [
        ("build_model", lambda self: None, r"build_model\(\) returned NoneType"),
        ("build_optimizers", lambda self: ["adam"], r"build_optimizers\(\) returned str"),
        ("train_data", lambda self: [], "gave no batch"),
        ("train_data", lambda self: 3, r"train_data\(\) returned int"),
        ("compute_loss", safetrain.Trainer.compute_loss, r"must define compute_loss\(\)"),
        (
            "compute_loss",
            lambda self, b: (self.model(b[0]).sum(), {"x": b[0]}),
            "x .* has the shape",
        ),
    ],
)
def test_a_wrong_hook_is_named_and_leaves_the_folder_free(tmp_path, hook, function, message):
    with pytest.raises(ConfigError, match=message):
        fit(type("Wrong", (Toy,), {hook: function}), tmp_path)
    assert fit(Toy, tmp_path, "trainer.max_steps=1").step == 1


def test_the_unet_example_learns_in_fp16(tmp_path):
    script = Path(__file__).parents[2] / "scripts/examples/unet3d.py"
    settings = ["width=2", "trainer.batch_size=2", "trainer.max_steps=12", "optimizer.lr=0.02"]
    runpy.run_path(str(script))["UNetTrainer"].main([*settings, f"output_dir={tmp_path}"])
    losses = [row["loss"] for row in rows(tmp_path, "train")]
    assert toy.summary(tmp_path)["metrics"]["loss"] < 0.9 * losses[0]
    assert toy.summary(tmp_path)["precision"]["half_fraction"] > 0.95
