"""``task=diagnose`` and ``task=export``: one part of a model, and ONNX."""

import json
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import safetrain
from safetrain.errors import ConfigError
from tests.inference.models import Lambda, Loud, inputs, relative_error
from tests.training import toy


class Gan(safetrain.Trainer):
    """Its generator takes noise, which is in no batch, and overflows in fp16."""

    def build_model(self):
        critic = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
        return nn.ModuleDict({"generator": Loud(), "critic": critic})

    def build_optimizers(self):
        return {name: self.optimizer_for(part.parameters()) for name, part in self.model.items()}

    def train_data(self):
        return toy.Points(20)

    def training_step(self, batch):
        generator, critic = self.model.values()
        noise = torch.randn(len(batch[0]), 8)

        def critic_loss():
            return (critic(generator(noise).detach()) - critic(batch[0])).mean()

        self.optimize(critic_loss, self.optimizers["critic"])
        loss = self.optimize(lambda: -critic(generator(noise)).mean(), self.optimizers["generator"])
        return {"loss": loss}


def with_model(build, examples):
    hooks = {"build_model": lambda self: build(), "example_inputs": lambda self: examples}
    return type("Given", (safetrain.Trainer,), hooks)


def do(cls, task, folder, *keys):
    """The task's results on a new model, and that model."""
    model = toy.make(cls, folder).build_model().eval()
    safetensors.torch.save_model(model, str(folder / "given.safetensors"))
    weights = f"weights={folder / 'given.safetensors'}"
    return toy.make(cls, folder, f"task={task}", weights, *keys).run()["metrics"], model


def test_a_gans_generator_is_diagnosed_and_exported_on_its_noise(tmp_path):
    run = tmp_path / "run"
    trained = toy.fit(Gan, run, "trainer.max_steps=2", "optimizer.lr=1e-5").model
    before = toy.weights(run)
    for task in ("diagnose", "export"):
        keys = f"task={task}", f"checkpoint={run}", "model_part=generator", f"output_dir={run}"
        trainer = Gan(safetrain.load_config(*keys))
        trainer.run()
        after = dict(trainer.model.cpu().state_dict())
        torch.testing.assert_close(after, before, rtol=0, atol=0)
    diagnosis = json.loads((run / "diagnosis-generator.json").read_text())
    assert diagnosis["first_overflow"]["module"] == "loud"
    half = safetrain.load_half(Loud(), run / "model-generator-fp16.safetensors")
    assert half.fp32_modules == ["loud"]
    assert relative_error(half(inputs()), trained.generator(inputs()).detach()) < 2e-3


def test_a_part_gets_what_the_model_gives_it_and_keeps_its_configured_places(tmp_path):
    keys = "model_part=1", "precision.fp32_modules=[1.last,0]"
    cls = with_model(lambda: nn.Sequential(nn.Linear(3, 8), Loud(3e6)), [torch.randn(16, 3)])
    assert do(cls, "export", tmp_path, *keys)[0]["fp32_modules"] == ["loud", "last"]


def test_examples_may_be_the_parts_own(tmp_path):
    cls = type("Noise", (Gan,), {"example_inputs": lambda self: [inputs(1e-3)]})
    assert do(cls, "export", tmp_path, "model_part=generator")[0]["fp32_modules"] == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([], r"\(ModuleDict\) has no forward\(\).*model_part= \(generator, critic\)"),
        (["model_part=generater"], "did you mean generator"),
        (["model_part=generator.spare"], "neither evaluate.* nor training_step.* calls"),
    ],
)
def test_a_wrong_part_is_refused_with_the_remedy(tmp_path, keys, message):
    class Spare(Gan):
        def build_model(self):
            model = super().build_model()
            model.generator.spare = nn.Linear(1, 1)
            return model

    with pytest.raises(ConfigError, match=message):
        do(Spare, "diagnose", tmp_path, *keys)


def test_without_the_onnx_packages_nothing_is_begun(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match=r"onnxruntime; install safetrain's onnx extra"):
        do(with_model(Loud, [inputs()]), "export", tmp_path, "export_onnx=true")
    assert not list(tmp_path.glob("model*"))


class Sharp(nn.Module):
    """Batch norm after a convolution, and attention whose scores pass fp16's limit."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.loud = nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2), Loud()

    def forward(self, x):
        x = self.norm(self.conv(x[:, None]))[:, None]
        keys = torch.full_like(x, 400.0)
        return self.loud(F.scaled_dot_product_attention(keys, keys, x)[:, 0, 0])


@pytest.mark.slow
class TestOnnx:
    @pytest.fixture(autouse=True)
    def packages(self):
        self.onnx = pytest.importorskip("onnx")
        self.runtime = pytest.importorskip("onnxruntime")

    @pytest.mark.parametrize("build", [Loud, Sharp])
    def test_a_network_that_overflows_gives_fp32s_result(self, tmp_path, build):
        from onnx.reference import ReferenceEvaluator

        metrics, model = do(with_model(build, [inputs()]), "export", tmp_path, "export_onnx=true")
        path, x = metrics["onnx_file"], inputs(seed=5)[:7]
        expected = model(x).detach()
        assert not model.half()(x.half()).isfinite().all()
        assert 0 < metrics["onnx_error"] < 2e-3
        # On a CPU onnxruntime computes much in fp32. ONNX's reference keeps each node's dtype.
        for session in (self.runtime.InferenceSession(path), ReferenceEvaluator(path)):
            [result] = session.run(None, {"x": x.numpy()})
            assert relative_error(torch.tensor(result), expected) < 5e-3
        stored = {each.name: each.data_type for each in self.onnx.load(path).graph.initializer}
        kinds = self.onnx.TensorProto
        for layer, kind in {"first": kinds.FLOAT16, "loud": kinds.FLOAT}.items():
            assert [v for name, v in stored.items() if name.endswith(f"{layer}.weight")] == [kind]

    def test_a_file_that_disagrees_with_fp32_is_not_left(self, tmp_path):
        def build():
            return nn.Sequential(Loud(), Lambda(lambda x: x if len(x) > 8 else -x))

        with pytest.raises(ConfigError, match=r"in onnxruntime .* an error of"):
            do(with_model(build, [inputs(), inputs()[:4]]), "export", tmp_path, "export_onnx=true")
        assert [path.name for path in tmp_path.glob("*fp16*")] == ["model-fp16.safetensors"]

    def test_a_branch_on_values_is_refused_with_torchs_error(self, tmp_path):
        def build():
            return nn.Sequential(Loud(), Lambda(lambda x: x if x.sum() > 0 else -x))

        with pytest.raises(ConfigError, match=r"cannot export .*data-dependent"):
            do(with_model(build, [inputs()]), "export", tmp_path, "export_onnx=true")

    def test_a_model_that_draws_is_written_with_no_error_claimed(self, tmp_path, caplog):
        def build():
            return nn.Sequential(Loud(), Lambda(lambda x: x + torch.randn_like(x)))

        metrics, _ = do(with_model(build, [inputs()]), "export", tmp_path, "export_onnx=true")
        assert metrics["onnx_error"] is None
        assert "draws random numbers" in caplog.text
        assert (tmp_path / "model-fp16.onnx").exists()
