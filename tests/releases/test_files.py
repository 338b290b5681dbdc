"""Run folders, exports and precision states of every format open whole, and resume."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import safetrain
from safetrain.__main__ import main
from safetrain.training.checkpoints import encoding
from safetrain.training.config.classes import import_class
from tests.releases import models
from tests.training.toy import checkpoint, leave_out_charts, rows, summary, weights

OLD = Path(__file__).parent / "d0405fe"
PICTURES = (f"data.train={OLD / 'pictures'}", f"data.eval={OLD / 'pictures'}")
# As the files were written. A GPU has a random stream of its own, and TF32 convolutions.
CPU = "trainer.device=cpu"
DATA = {
    **dict.fromkeys(("edsr", "rcan", "swinir"), (CPU, *PICTURES)),
    "dreamer": (CPU,),
    "dreamer_offline": (CPU, f"data.train={OLD / 'episodes'}"),
}
RUNS = [OLD / recipe for recipe in DATA] + [OLD.parent / f"{v}/dreamer" for v in ("d013172", "v2")]
each_run = pytest.mark.parametrize("stored", RUNS, ids=lambda run: "/".join(run.parts[-2:]))


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    leave_out_charts(monkeypatch)


def assert_holds(present, saved, where):
    """Everything in ``saved`` is in ``present``, exactly. A later release may keep more."""
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds(present[key], value, f"{where}.{key}")
    elif isinstance(saved, list | tuple):
        for index, pair in enumerate(zip(present, saved, strict=True)):
            assert_holds(*pair, f"{where}.{index}")
    elif hasattr(saved, "shape"):
        torch.testing.assert_close(present, saved, rtol=0, atol=0, msg=where)
    else:
        assert present == saved, where


def error_of_the_change(folder, stored):
    """How far the resumed weights are from the old release's, against how far they have moved."""
    start = weights(checkpoint(stored / "run", 3))
    found, expected = weights(folder), weights(stored / "resumed")
    distances = [
        sum((other[name].double() - expected[name].double()).square().sum() for name in expected)
        for other in (found, start)
    ]
    return (distances[0] / distances[1]).sqrt()


def returns(run):
    """An agent's two curves, from its log. A row without frames has two for each step."""
    episodes, evaluations = rows(run, "episode"), rows(run, "eval")
    played = [(row.get("frames", 2 * row["env_steps"]), row["return"]) for row in episodes]
    (own,) = encoding.read(checkpoint(run, 3) / "ranks.pt")
    return played, [(2 * own["train_data"]["env_steps"], evaluations[0]["eval_return"])]


@each_run
def test_a_run_is_loaded_whole_and_goes_on_in_fp16(tmp_path, stored):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    config = safetrain.load_config(f"resume={run}", *DATA[stored.name])
    trainer = import_class("", config.trainer_class, safetrain.Trainer)(config)
    old = checkpoint(stored / "run", 3)
    updates, (own,) = (encoding.read(old / f"{name}.pt") for name in ("updates", "ranks"))
    checked = []

    class Checks(safetrain.Logger):
        def open(self, run_dir, step):
            assert step == trainer.step == 3
            assert_holds(trainer.model.state_dict(), weights(old), "model")
            optimizers = {name: each.state_dict() for name, each in trainer.optimizers.items()}
            assert_holds(optimizers, updates["optimizers"], "optimizers")
            if stored.name == "dreamer":
                assert (trainer.training_returns, trainer.eval_returns) == returns(stored / "run")
            else:
                assert_holds(trainer.extra_state(), own["extra_state"], "extra_state")
            assert torch.equal(torch.get_rng_state(), own["random"]["torch"])
            assert trainer.precision.loss_scale == rows(stored / "run", "train")[-1]["loss_scale"]
            assert_holds(trainer.precision.summary(), summary(old.parents[1])["precision"], "")
            checked.append(step)

    trainer.build_loggers = lambda: [Checks()]
    result = trainer.fit()
    assert checked == [3]
    assert (result["status"], result["steps"]) == ("finished", 6)
    assert result["precision"]["dropped_steps"] == 0
    before = rows(stored / "run")
    assert rows(run)[: len(before)] == before
    # The reference went on in fp32, and with a lower eps. The test below is the tight one.
    assert error_of_the_change(run, stored) < 0.3


@each_run
def test_in_fp32_a_run_goes_on_as_it_did_in_that_release(tmp_path, stored):
    """This takes the same data, random streams, moments and schedule."""
    run = shutil.copytree(stored / "run", tmp_path / "run")
    assert main([f"resume={run}", "precision=fp32", *DATA[stored.name]]) == 0
    assert error_of_the_change(run, stored) < 0.01
    for kind in ("train", "eval", "episode"):
        for found, old in zip(rows(run, kind), rows(stored / "resumed", kind), strict=True):
            del old["kind"]
            assert {key: found[key] for key in old} == pytest.approx(old, rel=1e-3, abs=1e-5)


@each_run
def test_a_checkpoint_scores_what_it_scored(tmp_path, stored):
    run = stored / "run"
    assert (
        main(["task=eval", f"checkpoint={run}", f"output_dir={tmp_path}", *DATA[stored.name]]) == 0
    )
    found, expected = summary(tmp_path)["metrics"], summary(run)["metrics"]
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.05)


def test_a_recipes_export_is_read_as_weights(tmp_path):
    export = OLD / "edsr/resumed/model-fp16.safetensors"
    arguments = [f"recipe={OLD / 'edsr/run/config.yaml'}", "task=eval", f"weights={export}"]
    assert main([*arguments, *PICTURES, f"output_dir={tmp_path}"]) == 0
    expected = rows(OLD / "edsr/resumed", "eval")[-1]["psnr"]
    assert summary(tmp_path)["metrics"]["psnr"] == pytest.approx(expected, abs=0.05)


def trained():
    model = models.loud()
    model.load_state_dict(weights(OLD / "loud"))
    return model


def test_an_export_opens_with_its_weights_and_its_fp32_places():
    path = OLD / "loud/model-fp16.safetensors"
    half = safetrain.load_half(models.loud(), path)
    assert (list(half.fp32_modules), half.error) == (["0"], pytest.approx(3.6868e-4, rel=1e-4))
    assert_holds(half.module.state_dict(), load_file(path), "export")
    torch.testing.assert_close(half(models.inputs()), trained()(models.inputs()), atol=5e-3, rtol=0)


def test_a_precision_state_opens_with_its_promotion_and_trains_on():
    model, reference, x = trained(), trained(), models.inputs()
    precision = safetrain.MixedPrecision(model, torch.optim.SGD(model.parameters(), 0.01))
    precision.load_state_dict(json.loads((OLD / "loud/precision-state.json").read_text()))
    assert (precision.promoted, precision.loss_scale, precision.event_count) == (["0"], 512, 6)
    counters = {"half_fraction": 0.3333, "replayed_steps": 3, "dropped_steps": 1}
    assert_holds(precision.summary(), counters, "summary")

    precision.backward(lambda: model(x).square().mean())
    assert "promoted" not in [event.kind for event in precision.events]
    reference(x).square().mean().backward()
    torch.testing.assert_close(model[2].weight.grad, reference[2].weight.grad, rtol=0.01, atol=0.01)
    precision.backward(lambda: model(x * torch.nan).sum())
    assert (precision.events[-1].kind, precision.events[-1].step) == ("dropped", 4)


def test_a_precision_state_of_the_present_format_is_written_back_as_it_was_read():
    state = encoding.read(checkpoint(OLD.parent / "v2/dreamer/run", 3) / "run.pt")["precision"]
    model = models.loud()
    optimizers = [torch.optim.SGD(model.parameters()) for _ in state["updates"]]
    precision = safetrain.MixedPrecision(model, optimizers)
    precision.load_state_dict(state)
    assert_holds(precision.state_dict(), state, "state")
