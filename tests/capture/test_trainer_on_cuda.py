"""``trainer.cuda_graph`` changes how long a run takes, and nothing else."""

import pytest
import torch
import torch.nn.functional as F

import safetrain
from safetrain.recipes.super_resolution.trainer import SuperResolutionTrainer
from safetrain.training.config.classes import import_class
from tests.capture.twins import assert_same, on_cuda
from tests.cases.device import is_simulated, waits
from tests.recipes.super_resolution.samples import photo_folder
from tests.recipes.world_model.samples import TINY, TINY_AGENT, TINY_OFFICIAL
from tests.releases.test_files import OLD
from tests.training import toy

pytestmark = on_cuda
STEPS = ("trainer.max_steps=10", "trainer.progress=false", "trainer.device=cuda")
STEPS += ("precision.loss_scale.init=128",)  # A batch that needs a lower one is not a graph's.
SMALL = ("model.width=8", "model.blocks=2", "data.patch=8", "trainer.batch_size=2")
RUNS = {
    "edsr": ("recipe=edsr", *SMALL, "trainer.ema=0.5", "trainer.eval_every=6"),
    "edsr_paper": ("recipe=edsr", "preset=edsr_paper", *SMALL, "trainer.workers=0"),
    "compiled": ("recipe=edsr", *SMALL, "trainer.compile=true"),
    "rcan": ("recipe=rcan", *SMALL, "model.groups=1", "model.reduction=2", "precision=bf16"),
    "swinir": ("recipe=swinir", *SMALL, "model.groups=1", "model.heads=2", "trainer.accumulate=2"),
    "dreamer": (*TINY_AGENT, "trainer.eval_every=6"),
    "pendulum": (*TINY_AGENT, "preset=dreamer_pendulum", "precision=fp32"),
    "official": (*TINY_AGENT, *TINY_OFFICIAL),
    "offline": ("recipe=dreamer_offline", *TINY, f"data.train={OLD / 'episodes'}"),
}


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    toy.leave_out_charts(monkeypatch)


@pytest.fixture
def pictures(tmp_path):
    folder = photo_folder(tmp_path / "photos", 2)
    return f"data.train={folder}", f"data.eval={folder}"


def fit(folder, *settings, cls=None):
    config = safetrain.load_config(*settings, *STEPS, f"output_dir={folder}")
    trainer = (cls or import_class("", config.trainer_class, safetrain.Trainer))(config)
    trainer.fit()
    return trainer


def captured_batches(tmp_path, *settings, cls=None, cuda_graph="auto"):
    """Of a run that is the same as one without graphs."""
    eager = fit(tmp_path / "eager", *settings, "trainer.cuda_graph=false", cls=cls)
    found = fit(tmp_path / "found", *settings, f"trainer.cuda_graph={cuda_graph}", cls=cls)
    assert not eager.precision.captured_batches
    if is_simulated():
        toy.assert_same_run(found.output_dir, eager.output_dir)
    elif "recipe=dreamer" not in settings:  # One other sample, and it is another run.
        assert_same(found.model.state_dict(), eager.model.state_dict())
    return found.precision.captured_batches


@pytest.mark.parametrize("name", RUNS)
def test_a_recipe_is_captured_by_default(tmp_path, pictures, name, caplog):
    data = pictures if "data.patch=8" in RUNS[name] else ()
    # Of five. That agent overflows in one or two, by the weights that a version of torch draws.
    least = 3 if name == "official" else 4
    assert captured_batches(tmp_path, *RUNS[name], *data) >= least
    assert "CUDA graph" not in caplog.text


class Squared(SuperResolutionTrainer):
    def compute_loss(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])


def test_a_subclass_or_an_own_network_is_not_captured_by_default(tmp_path, pictures):
    own = "recipe=edsr", "model=own", "data.patch=8", f"model._target_={__name__}.Network"
    assert not fit(tmp_path / "a", *RUNS["edsr"], *pictures, cls=Squared).precision.captured_batches
    assert not fit(tmp_path / "b", *own, *pictures).precision.captured_batches


class Network(torch.nn.Sequential):
    def __init__(self, scale):
        super().__init__(torch.nn.Conv2d(3, 3 * scale**2, 1), torch.nn.PixelShuffle(scale))


class TwoLosses(toy.Toy):
    def build_optimizers(self):
        return [self.optimizer_for(part.parameters()) for part in (self.model[:2], self.model[2:])]

    def training_step(self, batch):
        x, y = batch
        first, second = self.optimizers.values()
        noisy = x + torch.randn_like(x) / 10
        one = self.optimize(lambda: F.mse_loss(self.model(noisy), y), first)
        return {"one": one, "other": self.optimize(lambda: F.l1_loss(self.model(x), y), second)}


class WarmingUp(toy.Toy):
    def compute_loss(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1]) * (1 if self.step < 6 else 0.1)


@pytest.mark.parametrize(("cls", "count"), [(toy.Toy, 5), (TwoLosses, 10), (WarmingUp, 0)])
def test_a_trainer_of_your_own_is_captured_on_request(tmp_path, cls, count, caplog):
    assert captured_batches(tmp_path, *toy.BASE[:-1], cls=cls, cuda_graph=True) == count
    if cls is WarmingUp:
        line = WarmingUp.compute_loss.__code__.co_firstlineno
        assert f"{__file__}:{line}: " in caplog.text and "self.step, from 7 to 8" in caplog.text


def test_a_resumed_run_is_captured_and_ends_as_the_whole_one(tmp_path):
    whole = fit(tmp_path / "whole", *TINY_AGENT, "trainer.checkpoint_every=5")
    copy = toy.killed_after(whole.output_dir, 5, tmp_path / "copy")
    assert toy.resume(type(whole), copy).precision.captured_batches == 2
    if is_simulated():
        toy.assert_same_run(copy, whole.output_dir)


@pytest.mark.parametrize(("name", "expected"), [("edsr", 1), ("dreamer", 3)])
def test_a_healthy_step_waits_once_and_once_more_for_actions(
    tmp_path, pictures, name, expected, monkeypatch
):
    loop, counts = safetrain.training.loop.Loop, []
    take_step = loop._take_step

    def counted(self, batches):
        counts.append(waits(lambda: take_step(self, batches)))
        return True

    monkeypatch.setattr(loop, "_take_step", counted)
    more = pictures if name == "edsr" else ("env.steps_per_update=2",)
    fit(tmp_path / "run", *RUNS[name], *more, "trainer.clip_grad_norm=1")
    assert counts[8:] == [expected] * 2
