"""Runs and tasks that move between the CPU and a CUDA device."""

import pytest
import torch
from torch import nn

import safetrain
from tests.training import toy
from tests.training.toy import Toy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

EXACT = ("precision=fp32", "dropout=0", "trainer.max_steps=8", "trainer.checkpoint_every=4")


def task(cls, run, *keys):
    trainer = cls(safetrain.load_config(f"checkpoint={run}", f"output_dir={run}", *keys))
    metrics = trainer.run()["metrics"]
    assert trainer.device.type == "cuda"
    return metrics


@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
@pytest.mark.parametrize("resumed_on", ["cpu", "cuda"])
def test_a_run_resumes_on_either_device_with_that_devices_optimizer(
    tmp_path, caplog, saved_on, resumed_on
):
    toy.fit(Toy, tmp_path / "whole", *EXACT, f"trainer.device={saved_on}")
    copy = toy.killed_after(tmp_path / "whole", 4, tmp_path / "copy")
    resumed = toy.resume(Toy, copy, f"trainer.device={resumed_on}")
    torch.testing.assert_close(
        toy.weights(copy), toy.weights(tmp_path / "whole"), rtol=0, atol=1e-5
    )
    assert ("another kind of device" in caplog.text) == (saved_on != resumed_on)
    fresh = resumed.build_optimizers()
    assert resumed.optimizers["main"].param_groups[0]["fused"] == fresh.param_groups[0]["fused"]


def test_a_run_of_the_cpu_evaluates_alike(tmp_path):
    toy.fit(Toy, tmp_path)
    expected = toy.summary(tmp_path)["metrics"]
    assert task(Toy, tmp_path, "task=eval") == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("part", ["null", "1"])
def test_examples_on_the_host_follow_the_model(tmp_path, part):
    class Given(Toy):
        def example_inputs(self):
            return [torch.randn(16, 4)]

    toy.fit(Given, tmp_path)
    assert task(Given, tmp_path, "task=export", f"model_part={part}")["error"] < 2e-3


def test_an_example_that_is_partly_on_the_device_keeps_its_lengths_on_the_host(tmp_path):
    class Packs(nn.Linear):
        def forward(self, x, lengths=None):
            assert lengths is None or lengths.is_cpu
            return super().forward(x)

    class Given(Toy):
        def build_model(self):
            return Packs(4, 1)

        def example_inputs(self):
            return [(torch.randn(16, 4, device=self.device), torch.arange(16))]

    toy.fit(Given, tmp_path)
    assert task(Given, tmp_path, "task=export")["error"] < 2e-3
