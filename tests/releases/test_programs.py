"""The programs and commands in the manual of release d0405fe, made tiny. Never update them."""

import copy
import json
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from PIL import Image

import safetrain
from safetrain.__main__ import main

OLD = Path(__file__).parent / "d0405fe"
criterion = torch.nn.MSELoss()


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    torch.manual_seed(0)


@pytest.fixture
def loader():
    return [(x, x.sum(1, keepdim=True)) for x in torch.randn(6, 8, 4)]


@pytest.fixture
def model():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def in_fp32(model, loader, clip=torch.inf):
    """The weights that a plain loop gives."""
    model = copy.deepcopy(model)
    for x, y in loader:
        model.zero_grad()
        criterion(model(x), y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        sgd(model).step()
    return model.state_dict()


def assert_trained(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bf16"},
        {"dtype": "fp32"},
        {"loss_scale": {"dynamic": False, "init": 128}, "fp32_modules": ["2"]},
        {"policy": safetrain.Policy(loss_scale={"init": 1024, "growth_interval": 2})},
    ],
)
def test_the_loop_of_the_readme_and_the_migration_guide(model, loader, options):
    expected, optimizer = in_fp32(model, loader, clip=1.0), sgd(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)

    precision = safetrain.MixedPrecision(model, optimizer, **options)
    for x, y in loader:
        optimizer.zero_grad()
        loss = precision.backward(lambda: criterion(model(x), y))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if precision.step():
            scheduler.step()

    assert_trained(model, expected)
    assert (loss.dtype, scheduler.last_epoch, precision.dropped) == (torch.float32, 6, False)
    with torch.no_grad(), precision.autocast(), precision.record_ranges() as ranges:
        model(x)
    assert 0 < ranges.largest()["1"] <= 1
    precision.load_state_dict(json.loads(json.dumps(precision.state_dict())))


def test_state_returned_through_extras(loader):
    model, state = torch.nn.GRU(4, 1), torch.zeros(1, 1)
    precision = safetrain.MixedPrecision(model, sgd(model))
    x, y = loader[0]
    expected = model(x, state)[1].detach()

    def loss():
        output, new_state = model(x, state)
        return criterion(output, y), new_state

    _, new_state = precision.backward(loss)
    if precision.step():
        state = new_state
    torch.testing.assert_close(state, expected, rtol=0, atol=0.01)


def test_autocast_and_then_backward(model, loader):
    expected, optimizer = in_fp32(model, loader), sgd(model)
    precision = safetrain.MixedPrecision(model, optimizer, loss_scale={"init": 1024})
    for x, y in loader:
        optimizer.zero_grad()
        with precision.autocast():
            loss = criterion(model(x), y)
        precision.backward(loss)
        precision.step()
    assert_trained(model, expected)


def test_the_scaler_and_adam(model, loader):
    half_model, optimizer = copy.deepcopy(model).half(), torch.optim.Adam(model.parameters(), 0.02)
    for x, y in loader:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()

    scaler = safetrain.GradScaler("cpu", init_scale=128)
    optimizer = safetrain.optim.Adam(half_model.parameters(), 0.02)
    for x, y in loader:
        optimizer.zero_grad()
        loss = criterion(half_model(x.half()).float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.step_applied
    assert_trained(half_model.float(), model.state_dict())
    assert safetrain.optim.raise_eps(optimizer, 1e-4)


def test_diagnose_and_to_half(capsys):
    layers = torch.nn.Linear(8, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)
    model = torch.nn.Sequential(*layers)
    examples = [100_000 * torch.randn(16, 8)]

    print(safetrain.diagnose(model, examples))
    half = safetrain.to_half(model, examples)
    output = half(examples[0])

    half.save("model-fp16.safetensors")
    half = safetrain.load_half(model, "model-fp16.safetensors")

    assert "overflow" in capsys.readouterr().out
    torch.testing.assert_close(output, model(examples[0]), rtol=0, atol=0.01)
    assert torch.equal(half(examples[0]), output)


@pytest.mark.slow
def test_lightnings_trainer(model, loader):
    lightning = pytest.importorskip("lightning")
    from safetrain.integrations.lightning import TrainerPrecision

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return criterion(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    module, loader = Module(), loader[:4]
    module.net, expected = model, in_fp32(model, [map(torch.cat, zip(*loader, strict=True))], 1.0)
    trainer = lightning.Trainer(
        plugins=TrainerPrecision(),
        accumulate_grad_batches=4,
        gradient_clip_val=1.0,
        max_epochs=1,
        accelerator="cpu",
        logger=False,
    )
    trainer.fit(module, torch.utils.data.DataLoader(loader, batch_size=None))
    assert_trained(model, expected)


def test_fabric(model, loader):
    lightning = pytest.importorskip("lightning")
    from safetrain.integrations.lightning import FabricPrecision

    expected, optimizer = in_fp32(model, loader, clip=1.0), sgd(model)
    plugin = FabricPrecision()
    fabric = lightning.Fabric(plugins=plugin, accelerator="cpu")
    model, optimizer = fabric.setup(model, optimizer)
    for x, y in loader:
        optimizer.zero_grad()
        fabric.backward(lambda: criterion(model(x), y))
        loss = plugin.result
        fabric.clip_gradients(model, optimizer, max_norm=1.0)
        optimizer.step()

    fabric.save("last.ckpt", {"model": model, "optimizer": optimizer, "precision": plugin})
    assert_trained(model, expected)
    assert loss.isfinite() and plugin.mixed.promoted == []


@pytest.mark.slow
def test_lora_on_a_frozen_fp16_model():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 16}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    prompt = {"input_ids": torch.arange(3, 9)[None]}
    loader, losses = [{**prompt, "labels": prompt["input_ids"]}] * 4, []

    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.02)

    precision = safetrain.MixedPrecision(model, optimizer)
    for batch in loader:
        optimizer.zero_grad()
        losses.append(precision.backward(lambda: model(**batch).loss))
        precision.step()

    with torch.no_grad(), precision.autocast():
        tokens = model.eval().generate(**prompt, min_new_tokens=2, max_new_tokens=2)
    assert losses[-1] < losses[0] and tokens.shape == (1, 8)


class Regression(safetrain.Trainer):
    def build_model(self):
        return torch.nn.Linear(4, 1)

    def train_data(self):
        x = torch.randn(256, 4)
        return torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))

    def compute_loss(self, batch):
        x, y = batch
        return torch.nn.functional.mse_loss(self.model(x), y)


def test_the_first_trainer():
    trainer = Regression(safetrain.load_config("trainer.max_steps=100", "optimizer.lr=0.1"))
    assert trainer.fit()["status"] == "finished"
    torch.testing.assert_close(trainer.model.weight.cpu(), torch.ones(1, 4), rtol=0, atol=0.03)


@dataclass
class DataConfig:
    folder: Path | None = None
    patch: int = 24


@dataclass
class MyConfig(safetrain.Config):
    width: int = 64
    data: DataConfig = field(default_factory=DataConfig)


class MyTrainer(Regression):
    config: MyConfig
    resumable_keys = ("data.folder",)

    def build_model(self):
        return torch.nn.ModuleDict({name: torch.nn.Linear(4, 1) for name in ("actor", "critic")})

    def build_optimizers(self):
        return {
            "actor": self.optimizer_for(self.model.actor.parameters()),
            "critic": self.optimizer_for(self.model.critic.parameters(), lr=3e-4),
        }

    def critic_loss(self, batch):
        return criterion(self.model.critic(batch[0]), batch[1])

    def actor_loss(self, batch):
        return criterion(self.model.actor(batch[0]), batch[1])

    def training_step(self, batch):
        critic = self.optimize(lambda: self.critic_loss(batch), self.optimizers["critic"])
        if critic is None:
            return None
        actor = self.optimize(
            lambda: self.actor_loss(batch), self.optimizers["actor"], clip_grad_norm=100
        )
        return {"loss": critic} if actor is None else {"loss": critic, "actor_loss": actor}

    def task_predict(self):
        with self.precision.autocast():
            result = self.model.actor(torch.load(self.config.input).to(self.device))
        torch.save(result, self.output_dir / "result.pt")


def safetrain_command(line):
    assert main(shlex.split(line)) == 0, line


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def test_a_recipe_with_keys_losses_a_task_and_a_logger_of_ones_own():
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/mine.yaml").write_text(
        "trainer_class: my_trainer.MyTrainer\nwidth: 128\ntrainer:\n  max_steps: 2\n"
    )
    Path("my_trainer.py").write_text(
        "import safetrain\nfrom tests.releases.test_programs import MyTrainer\n"
        "class MyLogger(safetrain.Logger):\n"
        "    def log(self, row): print(row['kind'], *row, file=open('logged', 'a'))\n"
    )
    torch.save(torch.ones(3, 4), "x.pt")
    safetrain_command("--config-dir conf recipe=mine data.patch=48 output_dir=run")
    safetrain_command("recipe=conf/recipe/mine.yaml --show-config")
    safetrain_command("recipe=run/config.yaml output_dir=again")
    safetrain_command(
        "resume=run trainer.max_steps=3 precision=bf16 data.folder=moved "
        "trainer.loggers=[my_trainer.MyLogger]"
    )
    safetrain_command("task=predict checkpoint=run input=x.pt output_dir=out")
    assert (summary("run")["steps"], summary("again")["steps"]) == (3, 2)
    assert "actor_loss" in Path("logged").read_text()
    assert torch.load("out/result.pt", "cpu").shape == (3, 1)


PICTURES = (
    "model.width=4 model.blocks=1 data.patch=8 trainer.batch_size=2 trainer.max_steps=2 "
    "data.train=photos data.eval=photos"
)
WORLD = (
    "model.recurrent=8 model.blocks=1 model.latents=2 model.classes=4 model.units=8 "
    "model.layers=1 replay.length=3 trainer.batch_size=2 trainer.max_steps=1"
)
AGENT = f"{WORLD} agent.horizon=2 env.copies=2 env.prefill=8 env.eval_episodes=1 env.time_limit=14"


@pytest.fixture
def data():
    shutil.copytree(OLD / "pictures", "photos")
    shutil.copytree(OLD / "episodes", "episodes")
    Image.open("photos/0.png").save("photo.jpg")


@pytest.mark.parametrize(
    "command",
    [
        f"recipe=edsr precision=bf16 'precision.fp32_modules=[tail.*]' {PICTURES}",
        f"recipe=edsr preset=edsr_paper model.scale=4 {PICTURES}",
        f"recipe=dreamer preset=dreamer_pendulum {AGENT}",
        f"recipe=dreamer preset=dreamer_paper model=size1m env.id=Acrobot-v1 {AGENT}",
        f"recipe=dreamer_offline data.train=episodes {WORLD}",
    ],
    ids=lambda command: " ".join(command.split()[:2]),
)
def test_a_training_command(data, command):
    safetrain_command(f"{command} output_dir=run")
    assert summary("run")["status"] == "finished"
    assert summary("run")["metrics"] and None not in summary("run")["metrics"].values()
    report = Path("run/report.html").read_text("utf-8")
    assert "<svg" in report and "<img" in report


def test_a_sweep_and_the_tasks_on_its_run(data):
    safetrain_command(f"-m recipe=edsr precision=fp32,fp16 {PICTURES} output_dir=runs")
    safetrain_command("task=predict checkpoint=runs/1 input=photo.jpg output_dir=enlarged")
    safetrain_command(
        f"recipe=edsr model=edsr_baseline weights=runs/0/model.safetensors {PICTURES} "
        "task=predict input=photo.jpg output_dir=again"
    )
    for task in ("diagnose", "export", "eval"):
        safetrain_command(f"task={task} checkpoint=runs/1 output_dir=out")
    assert Image.open("enlarged/photo.png").size == Image.open("again/photo.png").size == (64, 64)
    assert summary("out")["metrics"]["psnr"] == pytest.approx(summary("runs/1")["metrics"]["psnr"])
    written = {path.name for path in Path("out").iterdir()}
    assert {"diagnosis.json", "diagnosis.html", "model-fp16.safetensors"} <= written
