import math

import lightning
import pytest
import torch

from safetrain.errors import ConfigError
from safetrain.integrations.lightning import FabricPrecision, TrainerPrecision
from tests.inference.models import Loud, inputs, relative_error
from tests.integrations.toy import Task, assert_same_updates, batches, fabric_loop, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def fitted(plugin, data, task=Task, **options):
    module, runner = task(), trainer(plugin, **options)
    runner.fit(module, loader(data))
    return module, runner


# ---- Trainer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 4, "max_epochs": 2},
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    ],
)
def test_an_overflowing_model_trains_and_logs_as_in_fp32(options):
    plugin = TrainerPrecision()
    (module, runner), (expected, reference) = (
        fitted(p, batches(), **options) for p in (plugin, None)
    )
    assert plugin.mixed.promoted == ["net.loud"]
    assert plugin.mixed.summary()["dropped_steps"] == 0
    assert torch.float16 in module.dtypes
    assert_same_updates(module.net, expected.net)
    assert module.losses == pytest.approx(expected.losses, rel=2e-3)
    assert module.seen.compute() == expected.seen.compute()
    torch.testing.assert_close(
        runner.callback_metrics, reference.callback_metrics, rtol=2e-3, atol=0
    )


def test_fp32_gives_lightnings_own_bits():
    plugins = (TrainerPrecision(dtype="fp32"), None)
    found, expected = (fitted(p, batches(), accumulate_grad_batches=3)[0] for p in plugins)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_bad_batch_reaches_no_weight_log_or_metric():
    data, clip = batches(), {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}
    spoilt = [*data[:2], (inputs(math.nan), data[0][1]), *data[2:]]
    module, runner = fitted(TrainerPrecision(), spoilt, **clip)
    expected, reference = fitted(None, data, **clip)
    assert_same_updates(module.net, expected.net)
    assert module.seen.compute() == len(data)
    torch.testing.assert_close(
        runner.callback_metrics, reference.callback_metrics, rtol=2e-3, atol=0
    )


class Skipping(Task):
    def training_step(self, batch, batch_idx):
        return None if batch_idx in (1, 2, 4, 5) else super().training_step(batch)


class QuasiNewton(Task):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.net.last.parameters(), lr=0.1, max_iter=2)


@pytest.mark.parametrize(("task", "accumulate"), [(Skipping, 2), (QuasiNewton, 1)])
def test_skipped_batches_and_closures_behave_as_in_fp32(task, accumulate):
    plugins, options = (TrainerPrecision(), None), {"accumulate_grad_batches": accumulate}
    found, expected = (fitted(p, batches(5), task, **options)[0].net for p in plugins)
    start = Loud().last.weight
    moves = ((net.last.weight - start).detach() for net in (found, expected))
    assert relative_error(*moves) < 0.02


class Manual(Task):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        return {}


class Fetching(Task):
    def training_step(self, dataloader_iter):
        return super().training_step(next(dataloader_iter)[0])


@pytest.mark.parametrize("task", [Manual, Fetching])
def test_a_step_that_cannot_be_replayed_loses_only_the_first_batch(task):
    plugin = TrainerPrecision()
    found = fitted(plugin, batches(), task)[0]
    assert_same_updates(found.net, fitted(None, batches()[1:], task)[0].net)
    assert plugin.mixed.promoted == ["net.loud"]


def test_validation_is_guarded_without_any_training():
    found, expected = (
        trainer(plugin).validate(Task(), loader(batches()), verbose=False)[0]["validation"]
        for plugin in (TrainerPrecision(), None)
    )
    assert found == pytest.approx(expected, rel=2e-3)


def test_a_checkpoint_resumes_exactly_and_a_later_stage_keeps_the_promotions(tmp_path):
    whole, resumed = TrainerPrecision(), TrainerPrecision()
    expected, runner = fitted(whole, batches(), max_epochs=2)
    fitted(TrainerPrecision(), batches())[1].save_checkpoint(tmp_path / "a.ckpt")
    module = Task()
    trainer(resumed, max_epochs=2).fit(module, loader(batches()), ckpt_path=tmp_path / "a.ckpt")
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert resumed.state_dict() == whole.state_dict()
    events = whole.mixed.event_count
    runner.validate(expected, loader(batches()), verbose=False)
    assert (whole.mixed.promoted, whole.mixed.event_count) == (["net.loud"], events)


def test_mistakes_are_named():
    class OwnBackward(Task):
        def backward(self, loss):
            loss.backward()

    with pytest.raises(ConfigError, match="overrides backward"):
        fitted(TrainerPrecision(), batches(), OwnBackward)
    with pytest.raises(ConfigError, match="did you mean dtype"):
        TrainerPrecision(dtyp="bf16")
    with pytest.raises(ConfigError, match="FabricPrecision to Fabric"):
        fabric(TrainerPrecision()).setup(Loud())(inputs())


# ---- Fabric


def fabric(plugin=None, **options):
    return lightning.Fabric(accelerator="cpu", plugins=plugin, **options)


@pytest.mark.parametrize(("fp32_modules", "replay"), [((), True), (["loud"], False)])
def test_fabric_accumulates_and_clips_as_in_fp32(fp32_modules, replay):
    plugin = FabricPrecision(fp32_modules=fp32_modules)
    found = fabric_loop(fabric(plugin), batches(), replay=replay)
    assert_same_updates(found, fabric_loop(fabric(), batches(), replay=False))
    assert 0 < plugin.mixed.summary()["half_fraction"] < 1
    assert plugin.result.isfinite()


def test_fabric_repairs_a_plain_loss_for_the_next_batch_and_saves_that(tmp_path):
    plugin, later = FabricPrecision(), FabricPrecision()
    first, second = fabric(plugin), fabric(later)
    fabric_loop(first, batches(), replay=False)
    assert plugin.mixed.summary()["dropped_steps"] == 1
    first.save(tmp_path / "a.ckpt", {"precision": plugin})
    second.setup(Loud())
    second.load(tmp_path / "a.ckpt", {"precision": later})
    assert later.mixed.promoted == ["loud"]


@torch.no_grad()
def test_fabric_guards_the_evaluation_of_several_models():
    plugin = FabricPrecision()
    runner = fabric(plugin)
    for model in [runner.setup(Loud(1e3)), runner.setup(Loud())]:
        assert relative_error(model(inputs()), model.module(inputs())) < 2e-3
    assert plugin.mixed.promoted == ["1.loud"]


def test_a_bad_last_micro_batch_does_not_cost_the_good_one():
    data = batches(4)
    spoilt = [*data[:3], (inputs(math.nan), data[3][1])]
    found = fitted(TrainerPrecision(), spoilt, accumulate_grad_batches=2)[0].net
    assert_same_updates(found, fitted(None, data[:3], accumulate_grad_batches=2)[0].net)
    found = fabric_loop(fabric(FabricPrecision()), spoilt[2:], replay=True)
    assert not torch.equal(found.last.weight, Loud().last.weight)
    assert found.last.weight.isfinite().all()


class Weighted(Manual):
    def training_step(self, batch):
        output = self.net.last(batch[0].new_ones(4, self.net.last.in_features).cumsum(0) / 9)
        self.manual_backward(output, torch.arange(output.numel()).view_as(output) * 1e-8)
        self.found = self.net.last.weight.grad


class SecondOrder(Manual):
    def training_step(self, batch):
        weight = self.net.last.weight
        output = self.net.last(batch[0].new_ones(4, self.net.last.in_features).cumsum(0) / 9)
        self.manual_backward(output.square().mean(), create_graph=True)
        (product,) = torch.autograd.grad(weight.grad, weight, torch.ones_like(weight))
        self.found = torch.cat([weight.grad.detach(), product])


@pytest.mark.parametrize("task", [Weighted, SecondOrder])
def test_manual_backward_takes_the_arguments_of_backward(task):
    found, expected = (fitted(p, batches(1), task)[0].found for p in (TrainerPrecision(), None))
    assert 0 < relative_error(found, expected) < 0.01
