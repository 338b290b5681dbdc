"""The tests that need spandrel itself run where it is installed: it needs torchvision."""

import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import safetrain
from safetrain.__main__ import main
from safetrain.errors import ConfigError
from safetrain.recipes.super_resolution import exchange
from safetrain.recipes.super_resolution.data.images import to_tensor
from safetrain.recipes.super_resolution.models import EDSR, RCAN, SwinIR
from safetrain.training.checkpoints import weights
from tests.recipes.super_resolution.samples import (
    largest_difference,
    perturbed,
    photo,
    photo_folder,
    save,
    tiny,
)

PICTURE = to_tensor(photo(21, 34))[None]
UNUSUAL = {"pixel_range": 3.0, "mean": (0.1, 0.5, 0.2)}


@pytest.fixture
def spandrel():
    return pytest.importorskip("spandrel")


def test_swinir_saves_the_authors_index_and_mask():
    state = SwinIR(2, width=8, groups=1, blocks=2, heads=2, window=4).state_dict()
    block = "layers.0.residual_group.blocks"
    rows, columns = torch.arange(16) // 4, torch.arange(16) % 4
    index = (rows[:, None] - rows + 3) * 7 + (columns[:, None] - columns + 3)
    for number in (0, 1):
        assert torch.equal(state[f"{block}.{number}.attn.relative_position_index"], index)
    assert f"{block}.0.attn_mask" not in state
    # Of the four windows, those at the right and at the bottom hold pixels from opposite edges.
    across, down = ((place[:, None] < 2) != (place < 2) for place in (columns, rows))
    apart = torch.stack([torch.zeros_like(down), across, down, across | down])
    assert torch.equal(state[f"{block}.1.attn_mask"], -100.0 * apart)


def test_rcans_mean_shifts_say_what_it_does_to_pixels():
    torch.manual_seed(0)
    model = perturbed(RCAN(2, width=8, groups=1, blocks=1, reduction=2, **UNUSUAL))
    state = model.state_dict()

    def shift(x, name):
        return torch.conv2d(x, state[f"{name}.weight"], state[f"{name}.bias"])

    result = shift(model.enlarge(shift(255 * PICTURE, "sub_mean")), "add_mean") / 255
    torch.testing.assert_close(result, model(PICTURE))


@pytest.mark.parametrize("architecture", ["rcan", "swinir"])
def test_files_without_the_constants_still_open(tmp_path, architecture):
    trained = tiny(architecture, seed=1)
    plain, checkpointed = tiny(architecture), tiny(architecture)
    bare = {name: parameter.detach() for name, parameter in trained.named_parameters()}
    plain.load_state_dict(bare)
    weights.load(checkpointed, bare, tmp_path)
    assert torch.equal(plain(PICTURE), trained(PICTURE))
    assert torch.equal(checkpointed(PICTURE), trained(PICTURE))

    half, path = safetrain.to_half(trained, [PICTURE]), tmp_path / "half.safetensors"
    half.save(path)
    with safetensors.safe_open(path, "pt") as file:
        tensors, metadata = {name: file.get_tensor(name).clone() for name in bare}, file.metadata()
    safetensors.torch.save_file(tensors, path, metadata)
    assert torch.equal(safetrain.load_half(tiny(architecture), path)(PICTURE), half(PICTURE))


@pytest.mark.parametrize(("scale", "width"), [(1, 64), (2, 8), (3, 8), (4, 8), (8, 8)])
def test_an_edsr_is_saved_as_an_rcan_that_equals_it(scale, width):
    torch.manual_seed(0)
    edsr = perturbed(EDSR(scale, width, blocks=2, res_scale=0.3))
    rcan = RCAN(scale, width, groups=1, blocks=2, reduction=width)
    rcan.load_state_dict(exchange.for_spandrel(edsr))
    torch.testing.assert_close(rcan(PICTURE), edsr(PICTURE))


def test_a_network_that_spandrel_would_misread_is_refused():
    with pytest.raises(ConfigError, match=r"only with model\.width=64"):
        exchange.for_spandrel(tiny("edsr", scale=1))
    with pytest.raises(ConfigError, match=r"needs model\.mean"):
        exchange.for_spandrel(SwinIR(2, width=6, groups=1, blocks=1, **UNUSUAL))


def test_another_network_without_spandrel_names_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "spandrel", None)
    torch.save({"params": {"body.0.weight": torch.ones(1)}}, tmp_path / "other.pth")
    assert main(["recipe=edsr", "task=predict", f"weights={tmp_path / 'other.pth'}"]) == 1
    assert "install safetrain's spandrel extra" in capsys.readouterr().err


def test_an_rcan_that_does_not_state_its_range_is_not_left_to_spandrel(tmp_path, capsys):
    torch.save(dict(tiny("rcan").named_parameters()), tmp_path / "bare.pth")
    assert main(["recipe=edsr", "task=predict", f"weights={tmp_path / 'bare.pth'}"]) == 1
    error = capsys.readouterr().err
    assert "shaped like recipe=rcan" in error
    assert "spandrel" not in error.replace(str(tmp_path), "")


@pytest.mark.parametrize("scale", [1, 2, 3, 4, 8])
@pytest.mark.parametrize(
    "build",
    [
        lambda scale: perturbed(EDSR(scale, width=64, blocks=2, res_scale=0.1)),
        lambda scale: perturbed(RCAN(scale, width=64, groups=2, blocks=1)),
        lambda scale: tiny("swinir", scale),
        lambda scale: perturbed(EDSR(scale, width=64, blocks=1, **UNUSUAL)),
        lambda scale: perturbed(SwinIR(scale, width=6, groups=2, blocks=3, window=7)),
        lambda scale: perturbed(SwinIR(scale, width=6, groups=1, blocks=1, pixel_range=9)),
    ],
)
def test_spandrel_gives_our_pictures(spandrel, build, scale):
    torch.manual_seed(0)
    model = build(scale)
    theirs = spandrel.ModelLoader().load_from_state_dict(exchange.for_spandrel(model))
    assert theirs.scale == scale
    for picture in (PICTURE, PICTURE[..., :16, :16]):  # At the second, it uses the stored mask.
        expected = model(picture).clamp(0, 1)
        torch.testing.assert_close(theirs(picture.clone()), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("recipe", ["edsr", "rcan", "swinir"])
def test_a_runs_files_load_in_spandrel(spandrel, tmp_path, recipe):
    photos, run = photo_folder(tmp_path / "photos"), tmp_path / "run"
    short = [f"data.train={photos}", f"data.eval={photos}", "data.patch=8", "trainer.max_steps=3"]
    assert main([f"recipe={recipe}", *short, f"output_dir={run}"]) == 0
    picture = save(tmp_path / "in" / "a.png", photo(21, 34))
    for task in ("predict", "export", "spandrel"):
        arguments = [f"checkpoint={run}", f"input={picture}", f"output_dir={tmp_path}"]
        assert main([f"task={task}", *arguments]) == 0
    files = [tmp_path / "model-spandrel.safetensors"]
    if recipe != "edsr":
        files += [run / "model.safetensors", tmp_path / "model-fp16.safetensors"]
    for file in files:
        result = spandrel.ModelLoader().load_from_file(file)(PICTURE.clone())
        assert largest_difference(Image.open(tmp_path / "a.png"), as_pixels(result)) <= 1


def as_pixels(batch):
    return np.round(255 * batch[0].permute(1, 2, 0).numpy())


@pytest.mark.parametrize("channels", [1, 3])
def test_spandrels_network_predicts_and_exports(spandrel, tmp_path, channels):
    from spandrel.architectures.Compact import Compact

    torch.manual_seed(0)
    network = Compact(num_in_ch=channels, num_out_ch=channels, num_feat=8, num_conv=2, upscale=4)
    torch.save({"params_ema": network.state_dict()}, tmp_path / "compact.pth")
    theirs = spandrel.ModelLoader().load_from_file(tmp_path / "compact.pth")
    expected = as_pixels(torch.cat([theirs(part) for part in PICTURE.split(channels, 1)], 1))
    common = ["recipe=edsr", f"input={save(tmp_path / 'in' / 'a.png', photo(21, 34))}"]
    common.append(f"output_dir={tmp_path}")
    for task in ("diagnose", "export"):
        assert main([*common, f"task={task}", f"weights={tmp_path / 'compact.pth'}"]) == 0
    for name in ("compact.pth", "model-fp16.safetensors"):
        assert main([*common, "task=predict", f"weights={tmp_path / name}"]) == 0
        assert largest_difference(Image.open(tmp_path / "a.png"), expected) <= 1
