"""The torch.amp that scripts/gpu-check puts in the Trainer's loop is a fair rival."""

import functools
import importlib
from pathlib import Path

import pytest
import torch

from safetrain.training import strategies
from tests.cases.device import waits
from tests.training import toy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

SETTINGS = ("precision=fp32", "trainer.device=cuda", "dropout=0", "trainer.clip_grad_norm=0.1")
SGD = ("optimizer=sgd", "optimizer.lr=0.1")  # Adam would hide a gradient that is still scaled.


class Watched(toy.Toy):
    def build_model(self):
        model, self.dtypes, self.waits = super().build_model(), set(), []
        model[0].register_forward_hook(lambda _, __, output: self.dtypes.add(output.dtype))
        return model

    def training_step(self, batch):
        self.waits.append(waits(lambda: self.optimize(lambda: self.compute_loss(batch))))


@pytest.fixture
def use_torch_amp(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    toy.leave_out_charts(monkeypatch)
    # From the default scale, the first step would be skipped.
    scaler = functools.partial(torch.amp.GradScaler, init_scale=256.0)
    monkeypatch.setattr(torch.amp, "GradScaler", scaler)
    rival = importlib.import_module("gpu_check.recipes").TorchAmp
    return lambda: monkeypatch.setattr(strategies, "SharedPrecision", rival)


def test_it_follows_fp32_in_fp16(use_torch_amp, tmp_path):
    toy.fit(Watched, tmp_path / "fp32", *SETTINGS, *SGD)
    use_torch_amp()
    assert toy.fit(Watched, tmp_path / "amp", *SETTINGS, *SGD).dtypes == {torch.float16}
    weights = toy.weights(tmp_path / "amp"), toy.weights(tmp_path / "fp32")
    torch.testing.assert_close(*weights, rtol=0, atol=2e-4)


def test_it_never_waits(use_torch_amp, tmp_path):
    use_torch_amp()
    assert toy.fit(Watched, tmp_path, *SETTINGS).waits[1:] == [0] * 4
