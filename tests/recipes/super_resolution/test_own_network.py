import json
import shutil
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import safetrain
from safetrain.__main__ import main
from safetrain.recipes.super_resolution.data.images import to_tensor
from safetrain.recipes.super_resolution.trainer import SuperResolutionTrainer
from tests.recipes.super_resolution.samples import largest_difference, photo, photo_folder, save

SOURCE = """
import torch.nn.functional as F
from torch import nn

class Net(nn.Module):
    def __init__(self, scale, width=6):
        super().__init__()
        self.factor = scale
        self.first, self.inner = nn.Conv2d(3, width, 3, padding=1), nn.Conv2d(width, width, 1)
        self.again, self.last = self.inner, nn.Conv2d(width, 3 * scale**2, 3, padding=1)

    def forward(self, x):
        x = self.last(self.again(self.inner(self.first(x).relu()).relu())) + x.repeat_interleave(
            self.factor**2, 1
        )
        return F.pixel_shuffle(x, self.factor)

class Halving(Net):
    def forward(self, x):
        return super().forward(x + 0 * F.interpolate(F.avg_pool2d(x, 4), scale_factor=4))

class Grey(Net):
    def forward(self, x):
        return super().forward(x)[:, :1]

class Pair(Net):
    def forward(self, x):
        return super().forward(x), x

class Dark(Net):
    def forward(self, x):
        return super().forward(x) * (x.mean() - 0.01).sqrt()

class Fixed(nn.Module):
    def __init__(self):
        super().__init__()
"""
SHORT = ["recipe=edsr", "data.train=photos", "data.eval=photos", "data.patch=8", "output_dir=run"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "my_networks.py").write_text(SOURCE)
    photo_folder(tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_networks", None)


def metrics(folder):
    return json.loads((folder / "summary.json").read_text())["metrics"]


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_it_trains_and_does_every_task_from_any_folder(tmp_path, monkeypatch, precision):
    run, own = tmp_path / "run", ["model._target_=my_networks.Net", "model.width=5"]
    steps = ["trainer.max_steps=4", "trainer.checkpoint_every=2", "trainer.monitor=null"]
    assert main([*SHORT, *own, *steps, "model.scale=5", f"precision={precision}"]) == 0
    network = sys.modules.pop("my_networks").Net(5, width=5)
    state = safetensors.torch.load_file(run / "model.safetensors")
    network.load_state_dict(state)
    sys.path.remove(str(tmp_path))
    monkeypatch.chdir(tmp_path / "photos")

    picture = f"input={save(tmp_path / 'in' / 'a.png', photo(21, 34))}"
    for task in ("eval", "predict", "diagnose", "export"):
        output = f"output_dir={tmp_path / task}"
        assert main([f"task={task}", f"checkpoint={run}", picture, output]) == 0
    assert metrics(tmp_path / "eval") == pytest.approx(metrics(run))
    expected = network(to_tensor(photo(21, 34))[None])[0].clamp(0, 1).permute(1, 2, 0) * 255
    assert largest_difference(Image.open(tmp_path / "predict/a.png"), expected.detach()) < 1.5
    exported = [*own, "model.scale=5", f"weights={tmp_path / 'export/model-fp16.safetensors'}"]
    assert main(["recipe=edsr", *exported, "task=predict", picture, "output_dir=../half"]) == 0
    assert largest_difference(Image.open(tmp_path / "half/a.png"), expected.detach()) < 1.5

    shutil.rmtree(max((run / "checkpoints").iterdir()))
    (run / "model.safetensors").unlink()
    assert main([f"resume={run}"]) == 0
    resumed = safetensors.torch.load_file(run / "model.safetensors")
    torch.testing.assert_close(resumed, state, rtol=0, atol=0)


def test_a_network_for_multiples_of_a_size_is_given_those(tmp_path):
    own = ["model._target_=my_networks:Halving", "tile.alignment=4", "trainer.max_steps=1"]
    assert main([*SHORT, *own]) == 0
    picture = save(tmp_path / "in" / "a.png", photo(70, 45))
    for task in ("predict", "export"):
        tiles = ["tile.size=18", "tile.margin=9", "output_dir=out"]
        assert main([f"task={task}", "checkpoint=run", f"input={picture}", *tiles]) == 0
    assert np.shape(Image.open("out/a.png")) == (140, 90, 3)


@pytest.mark.parametrize("start", [["recipe=rcan"], ["recipe=edsr", "preset=edsr_paper"]])
def test_it_is_given_the_keys_that_were_set_and_no_others(start):
    def kwargs(*keys):
        config = safetrain.load_config(*start, "model._target_=my_networks.Net", *keys)
        return SuperResolutionTrainer(config).config.model.kwargs

    assert kwargs() == {}
    given = kwargs("model.width=9", "model.blocks=[1,2]", "model.act=gelu", "model.kwargs.folder=a")
    assert given == {"width": 9, "blocks": [1, 2], "act": "gelu", "folder": "a"}


def test_a_built_in_networks_key_is_not_passed_and_that_is_said(caplog):
    own = ["model=edsr_quick", "model._target_=my_networks.Halving", "tile.alignment=4"]
    assert main([*SHORT, *own, "trainer.max_steps=1"]) == 0
    assert len(safetensors.torch.load_file("run/model.safetensors")["first.bias"]) == 6
    assert "Halving keeps its own width" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model._target_=my_networks.Nit"], "there is no such module.Class"),
        (["model._target_=nowhere.Net"], "there is no such module.Class"),
        (["model._target_=my_networks.F"], "not a subclass of torch.nn.Module"),
        (["model._target_=my_networks.Fixed"], "unexpected keyword argument 'scale'"),
        (["model._target_=my_networks.Net", "model.deep=1"], "argument 'deep'"),
        (["model._target_=my_networks.Halving"], "set tile.alignment=N"),
        (["model._target_=my_networks.Grey"], "Grey makes [1, 1, 34, 38] of [1, 3, 17, 19]"),
        (["model._target_=my_networks.Pair"], "Pair makes a tuple"),
        (["model.kwargs.width=3"], "name it in model._target_"),
    ],
)
def test_a_mistake_is_named_before_the_run_starts(tmp_path, capsys, settings, message):
    assert main([*SHORT, *settings]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_a_picture_that_comes_out_nan_has_no_file_and_no_score(tmp_path, capsys):
    assert main([*SHORT, "model._target_=my_networks.Dark", "trainer.max_steps=1"]) == 0
    save(tmp_path / "in/black.png", np.zeros((16, 16, 3), np.uint8))
    save(tmp_path / "in/photo.png", photo(16, 16))
    assert main(["task=predict", "checkpoint=run", "input=in", "output_dir=out"]) == 1
    assert "black.png, so those have no result" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("out/*.png")] == ["photo.png"]
    assert main(["task=eval", "checkpoint=run", "data.eval=in", "output_dir=scored"]) == 0
    assert metrics(tmp_path / "scored")["psnr"] is None


def test_a_network_inside_the_run_folder_is_imported_only_on_request(tmp_path, capsys):
    assert main([*SHORT, "model._target_=my_networks.Net", "trainer.max_steps=1"]) == 0
    del sys.modules["my_networks"]
    (tmp_path / "my_networks.py").rename(tmp_path / "run/my_networks.py")
    config = tmp_path / "run/config.yaml"
    config.write_text(config.read_text().replace(f"folder: {tmp_path}", "folder: run"))
    assert main(["task=eval", "checkpoint=run"]) == 1
    assert "inside the run folder" in capsys.readouterr().err
    assert "my_networks" not in sys.modules
    assert main(["task=eval", "checkpoint=run", "model.folder=run"]) == 0
