import csv
import json
import re
import runpy
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

from safetrain.__main__ import main
from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.scoring import psnr
from tests.recipes.super_resolution.samples import largest_difference, photo, photo_folder, save

TINY = ["model.width=8", "model.blocks=2", "data.patch=8"]


def command(output_dir, *overrides):
    """Runs the command line and returns the summary, which ``task=predict`` does not have."""
    assert main([*overrides, f"output_dir={output_dir}"]) == 0
    summary = output_dir / "summary.json"
    return None if "task=predict" in overrides else json.loads(summary.read_text())


def weights_of(run):
    return safetensors.torch.load_file(run / "model.safetensors")


def copy_without_last_checkpoint(run, copy):
    shutil.copytree(run, copy)
    shutil.rmtree(max((copy / "checkpoints").iterdir()))
    (copy / "model.safetensors").unlink()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = photo_folder(tmp_path_factory.mktemp("photos"))
    return [f"data.train={folder}", f"data.eval={folder}"]


@pytest.fixture(scope="module")
def run(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("run")
    command(folder, "recipe=edsr", *TINY, *data, "trainer.max_steps=10")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "steps"), [("edsr", 40), ("rcan", 40), ("swinir", 60)])
def test_each_recipe_learns_in_fp16_to_beat_bicubic(tmp_path, data, recipe, steps):
    small = ["model.width=16", "model.blocks=1", "data.patch=8", f"trainer.max_steps={steps}"]
    summary = command(tmp_path, f"recipe={recipe}", *small, *data, "optimizer.lr=4e-3")
    assert summary["metrics"]["psnr"] > summary["metrics"]["bicubic_psnr"] + 0.2
    assert summary["precision"]["half_fraction"] >= 0.95
    assert summary["precision"]["dropped_steps"] == 0
    assert (tmp_path / "pictures" / "comparison_1.png").is_file()


def test_the_papers_preset_trains(tmp_path, data):
    short = ["trainer.max_steps=2", "trainer.workers=0"]
    assert command(tmp_path, "recipe=edsr", "preset=edsr_paper", *TINY, *data, *short)["steps"] == 2


@pytest.mark.parametrize(("recipe", "workers"), [("edsr", 2), ("rcan", 0), ("swinir", 0)])
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, data, recipe, workers):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    steps = ["trainer.max_steps=6", "trainer.checkpoint_every=3", "trainer.monitor=null"]
    command(whole, f"recipe={recipe}", *TINY, *data, *steps)
    copy_without_last_checkpoint(whole, resumed)
    assert main([f"resume={resumed}", f"trainer.workers={workers}"]) == 0
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)


def test_a_run_resumes_to_the_same_bits_after_its_pictures_have_moved(tmp_path, data, caplog):
    old, whole, resumed = photo_folder(tmp_path / "old"), tmp_path / "whole", tmp_path / "resumed"
    steps = ["trainer.max_steps=4", "trainer.checkpoint_every=2"]
    command(whole, "recipe=edsr", *TINY, *data, f"data.train={old}", *steps)
    copy_without_last_checkpoint(whole, resumed)
    new = old.rename(tmp_path / "new")
    assert main([f"resume={resumed}", f"data.train={new}"]) == 0
    torch.testing.assert_close(weights_of(resumed), weights_of(whole), rtol=0, atol=0)
    assert "pictures differ" not in caplog.text

    (new / "0.png").unlink()
    assert main([f"resume={resumed}", "trainer.max_steps=5"]) == 0
    assert "data.train's pictures differ" in caplog.text


def test_eval_gives_the_runs_scores_from_its_folder_or_its_weights(tmp_path, run, data):
    trained = json.loads((run / "summary.json").read_text())["metrics"]
    weights = ["recipe=edsr", *TINY, *data, f"weights={run / 'model.safetensors'}"]
    for name, source in (("folder", [f"checkpoint={run}"]), ("file", weights)):
        assert command(tmp_path / name, "task=eval", *source)["metrics"] == pytest.approx(trained)


def test_x2_weights_start_an_x4_fine_tune_but_do_not_pass_for_x4(tmp_path, run, data, capsys):
    x4 = ["recipe=edsr", *TINY, *data, "model.scale=4", f"weights={run / 'model.safetensors'}"]
    command(tmp_path / "x4", *x4, "trainer.max_steps=1", "optimizer.lr=1e-9")
    key = "body.0.body.0.weight"
    torch.testing.assert_close(weights_of(tmp_path / "x4")[key], weights_of(run)[key])
    assert main([*x4, "task=eval", f"output_dir={tmp_path / 'eval'}"]) != 0
    assert "model.scale=2" in capsys.readouterr().err


def test_eval_has_a_row_for_each_picture(tmp_path, run):
    folder = photo_folder(tmp_path / "Été, 5")
    means = command(tmp_path, "task=eval", f"checkpoint={run}", f"data.eval='{folder}'")["metrics"]
    rows = list(csv.DictReader((tmp_path / "scores.csv").read_text("utf-8").splitlines()))
    assert [(row["set"], row["picture"]) for row in rows] == [("Été, 5", f"{n}.png") for n in "012"]
    for name, mean in means.items():
        assert np.mean([float(row[name]) for row in rows]) == pytest.approx(mean)
    truth = photo(40, 56, 0)
    baseline = bicubic.upscale(bicubic.downscale(truth, 2), 2)
    assert float(rows[0]["bicubic_psnr"]) == psnr(baseline, truth, 2)


def test_several_sets_are_each_scored_as_they_are_alone(tmp_path, data):
    counts = {"Set5/HR": 2, "Set14/HR": 3, "B100": 1}
    folders = [str(photo_folder(tmp_path / name, count)) for name, count in counts.items()]
    sets, run = f"data.eval=[{','.join(folders)}]", tmp_path / "run"
    trained = command(run, "recipe=edsr", *TINY, *data, sets, "trainer.max_steps=2")["metrics"]
    scored = command(tmp_path / "all", "task=eval", f"checkpoint={run}")["metrics"]
    assert scored == pytest.approx(trained)
    names = ["Set5_HR", "Set14_HR", "B100"]
    for name, folder in zip(names, folders, strict=True):
        alone = command(tmp_path / name, "task=eval", f"checkpoint={run}", f"data.eval=[{folder}]")
        assert {key: scored[f"{name}/{key}"] for key in alone["metrics"]} == alone["metrics"]
        assert (run / "pictures" / f"comparison_{name}_1.png").is_file()
    rows = csv.DictReader((tmp_path / "all" / "scores.csv").read_text().splitlines())
    assert Counter(row["set"] for row in rows) == dict(zip(names, counts.values(), strict=True))


def test_the_self_ensemble_changes_the_score_and_predicts_what_it_scores(tmp_path, run):
    truth = photo(40, 56)
    low = save(tmp_path / "lr" / "a.png", bicubic.downscale(truth, 2))
    scored = [f"checkpoint={run}", f"data.eval={save(tmp_path / 'hr' / 'a.png', truth).parent}"]
    once = command(tmp_path / "once", "task=eval", *scored)["metrics"]["psnr"]
    eight = command(tmp_path / "x8", "task=eval", *scored, "self_ensemble=true")["metrics"]["psnr"]
    assert 0.001 < abs(eight - once) < 0.5
    command(tmp_path, "task=predict", f"checkpoint={run}", f"input={low}", "self_ensemble=true")
    assert psnr(np.array(Image.open(tmp_path / "a.png")), truth, 2) == pytest.approx(eight)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "patch", "batch"), [(1, 16, 8), (8, 7, 3)])
def test_scales_1_and_8_learn_and_predict(tmp_path, data, scale, patch, batch):
    small = [f"model.scale={scale}", "model.width=12", "model.blocks=1", f"data.patch={patch}"]
    short = ["trainer.max_steps=50", f"trainer.batch_size={batch}", "optimizer.lr=4e-3"]
    metrics = command(tmp_path / "run", "recipe=edsr", *small, *short, *data)
    assert metrics["metrics"]["bicubic_psnr"] + 0.2 < metrics["metrics"]["psnr"] < 60
    picture = save(tmp_path / "in" / "a.png", photo(9, 11))
    command(tmp_path, "task=predict", f"checkpoint={tmp_path / 'run'}", f"input={picture}")
    assert Image.open(tmp_path / "a.png").size == (11 * scale, 9 * scale)


def test_predict_enlarges_each_picture_under_a_name_of_its_own(tmp_path, run):
    truth = photo(180, 200)
    hr, low = save(tmp_path / "hr" / "a.png", truth), bicubic.downscale(truth, 2)
    save(tmp_path / "in" / "é 1.BMP", low)
    save(tmp_path / "in" / "é 1.png", np.dstack([low, np.full(low.shape[:2], 77, np.uint8)]))
    save(tmp_path / "in" / "é 1_2.png", low[:1, :1])
    (tmp_path / "in" / "._x.png").write_bytes(b"\0")
    tiles = ["tile.size=32", "tile.margin=16"]
    command(tmp_path, "task=predict", f"checkpoint={run}", f"input={tmp_path / 'in'}", *tiles)
    opaque, clear, dot = (np.array(Image.open(tmp_path / f"é 1{n}.png")) for n in ("", "_3", "_2"))
    whole = command(tmp_path / "eval", "task=eval", f"checkpoint={run}", f"data.eval={hr.parent}")
    assert psnr(opaque, truth, 2) == pytest.approx(whole["metrics"]["psnr"], abs=0.01)
    assert largest_difference(clear[..., :3], opaque) == 0
    assert (clear[..., 3] == 77).all()
    assert dot.shape == (2, 2, 3)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_predict_overwrites_no_picture_beside_its_input(tmp_path, run, capsys, name):
    save(tmp_path / "a.jpg", photo())
    original = save(tmp_path / "a.png", photo()).read_bytes()
    arguments = [f"checkpoint={run}", f"input={tmp_path / name}", f"output_dir={tmp_path}"]
    assert main(["task=predict", *arguments]) != 0
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "a.png").read_bytes() == original


def test_predict_replaces_its_own_results_and_no_other_picture(tmp_path, run, capsys):
    arguments = ["task=predict", f"checkpoint={run}", f"input={tmp_path / 'lr'}"]
    save(tmp_path / "lr" / "a.png", photo(8, 8))
    command(tmp_path / "out", *arguments)
    save(tmp_path / "lr" / "b.png", photo(8, 8))
    command(tmp_path / "out", *arguments, "tile.size=0")
    for folder in ("other", "lr"):  # The second is the next memory card, at the same path.
        save(tmp_path / folder / "a.png", photo(9, 9))
        assert main([*arguments, f"input={tmp_path / folder}", f"output_dir={tmp_path}/out"]) != 0
        assert Image.open(tmp_path / "out" / "a.png").size == (16, 16)
    original = save(tmp_path / "hr" / "a.png", photo()).read_bytes()
    assert main([*arguments, f"output_dir={tmp_path / 'hr'}"]) != 0
    assert "would overwrite" in capsys.readouterr().err
    assert (tmp_path / "hr" / "a.png").read_bytes() == original


def test_scores_are_no_formulas_and_replace_no_table_of_the_users(tmp_path, run):
    names = ["+1.png", "=1+1.png", "@x.png", "a-b.png", "a;=b.png"]
    for name in names:
        save(tmp_path / "-set" / name, photo(16, 16))
    arguments = ["task=eval", f"checkpoint={run}", f"data.eval={tmp_path / '-set'}"]
    command(tmp_path / "out", *arguments)
    rows = list(csv.DictReader((tmp_path / "out/scores.csv").read_text().splitlines()))
    expected = ["'+1.png", "'=1+1.png", "'@x.png", "a-b.png", "a;'=b.png"]
    assert [(row["set"], row["picture"]) for row in rows] == [("'-set", n) for n in expected]
    (tmp_path / "scores.csv").write_text("mine")
    assert main([*arguments, f"output_dir={tmp_path}"]) != 0
    assert (tmp_path / "scores.csv").read_text() == "mine"


def test_predict_names_a_corrupt_picture_before_it_writes_any(tmp_path, run, capsys):
    (photo_folder(tmp_path / "in") / "z.png").write_text("not a picture")
    arguments = [f"checkpoint={run}", f"input={tmp_path / 'in'}", f"output_dir={tmp_path / 'out'}"]
    assert main(["task=predict", *arguments]) != 0
    assert "z.png" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*.png"))


@pytest.mark.parametrize("key", ["data.train", "data.eval"])
def test_a_missing_or_empty_folder_is_refused_in_one_line(tmp_path, capsys, key):
    (tmp_path / "empty").mkdir()
    for name, cause in (("missing", "is not a folder"), ("empty", "has no pictures")):
        arguments = ["recipe=edsr", f"{key}={tmp_path / name}", f"output_dir={tmp_path / 'run'}"]
        assert main(arguments) != 0
        assert f"{key}={tmp_path / name} {cause}" in capsys.readouterr().err.splitlines()[-1]


def test_an_exported_file_is_fp16_and_scores_the_same(tmp_path, run, data):
    command(tmp_path, "task=export", f"checkpoint={run}")
    exported = tmp_path / "model-fp16.safetensors"
    assert {t.dtype for t in safetensors.torch.load_file(exported).values()} == {torch.float16}
    weights = ["recipe=edsr", *TINY, *data, f"weights={exported}"]
    half = command(tmp_path / "half", "task=eval", *weights)
    full = command(tmp_path / "full", "task=eval", f"checkpoint={run}", "precision=fp32")
    assert half["metrics"]["psnr"] == pytest.approx(full["metrics"]["psnr"], abs=0.02)


def test_weights_that_outgrow_fp16_are_diagnosed_and_still_predict(tmp_path, run, capsys):
    state = weights_of(run)
    for key, gain in (("0.weight", 2**13), ("0.bias", 2**13), ("2.weight", 2**-13)):
        state[f"body.1.body.{key}"] *= gain
    torch.save(state, tmp_path / "large.pt")
    large = ["recipe=edsr", *TINY, f"weights={tmp_path / 'large.pt'}"]
    picture = f"input={save(tmp_path / 'a.png', photo())}"
    assert main(["task=diagnose", *large, picture, f"output_dir={tmp_path / 'diagnosis'}"]) == 0
    assert "first overflow in fp16 is in body.1.body.0" in capsys.readouterr().out
    command(tmp_path / "half", "task=predict", *large, picture)
    command(tmp_path / "full", "task=predict", f"checkpoint={run}", picture, "precision=fp32")
    half, full = (np.array(Image.open(tmp_path / name / "a.png")) for name in ("half", "full"))
    assert largest_difference(half, full) <= 1


def test_the_overflow_example_shows_the_fault_and_the_cure(tmp_path, data, capsys):
    command(tmp_path, "recipe=edsr", *data, "trainer.max_steps=3", "precision=fp32")
    example = runpy.run_path(Path(__file__).parents[3] / "scripts/examples/edsr_overflow.py")
    photos = photo_folder(tmp_path / "photos")
    example["main"]([str(photos), "--weights", str(tmp_path / "model.safetensors")])
    printed = capsys.readouterr().out
    assert "overflowing, .half(): NaN" in printed
    assert "overflowing, left in fp32: ['body.2.body.0', 'body.2.body.2']" in printed
    assert "healthy, left in fp32: []" in printed
    scores = [float(score) for score in re.findall(r"(\S+) dB", printed)]
    assert scores == pytest.approx([scores[0]] * 4, abs=0.02)
