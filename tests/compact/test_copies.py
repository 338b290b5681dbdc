"""16-bit copies that share nothing with the weights."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import safetrain
from safetrain.compact import copies
from tests.compact.rigs import DOORS, Run, batch, error, masters, network

WEIGHTS = "compact", "fp32"


def slowly(parameters):
    return torch.optim.AdamW(parameters, 1e-5)


def assigned(mean, new):
    mean.data = mean.data * 0.9 + new.data * 0.1


UPDATES = {
    "lerp_": lambda mean, new: mean.lerp_(new, 0.1),
    "add_": lambda mean, new: mean.data.mul_(0.9).add_(new.data, alpha=0.1),
    "copy_": lambda mean, new: mean.copy_(0.9 * mean + 0.1 * new),
    "out": lambda mean, new: torch.lerp(mean, new, 0.1, out=mean),
    "assigned": assigned,
    "a cast": lambda mean, new: mean.copy_((0.9 * mean.float() + 0.1 * new).to(mean.dtype)),
}
COPIES = {
    "a deep copy": lambda model: list(copy.deepcopy(model).parameters()),
    "clones": lambda model: [each.detach().clone() for each in model.parameters()],
    "zeros": lambda model: [torch.zeros_like(model[0].weight)],
    "unset buffers": lambda model: [torch.full_like(each, 7) for each in model.parameters()],
    "a resumed one": lambda model: [(1.1 * each).detach() for each in model.parameters()],
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_average_in_an_earlier_copy_is_fp32s(door, weights, dtype):
    model = network().to(dtype)
    averages = [(update, made(model)) for update in UPDATES.values() for made in COPIES.values()]
    expected = [[each.detach().float() for each in means] for _, means in averages]
    run = Run(door, model, slowly, weights=weights)
    for index in range(3):
        run.train([index])
        with torch.no_grad():
            for (update, means), wide in zip(averages, expected, strict=True):
                list(map(update, means, model.parameters()))
                list(map(update, wide, (each.float() for each in model.parameters())))
    for (_, means), wide in zip(averages, expected, strict=True):
        slack = 0 if dtype is torch.bfloat16 else 1e-7  # fp16 has no numbers below 6e-8.
        torch.testing.assert_close([each.float() for each in means], wide, rtol=0, atol=slack)


@pytest.mark.parametrize("update", UPDATES)
def test_an_average_in_a_model_that_is_built_later_moves_as_fp32s(update, caplog):
    run = Run("wrap", network(), slowly).train(range(1))
    average = network(1).bfloat16().requires_grad_(False)
    average.load_state_dict(run.model.state_dict())
    wide = copy.deepcopy(average).float()
    for index in range(1, 4):
        weights = [each.detach() for each in run.train([index]).model.parameters()]
        for model in (average, wide):
            list(map(UPDATES[update], model.parameters(), weights))
    # The first tensor's first `0.9 * mean` is made before any operator has shown it a weight.
    assert torch.equal(masters(average)[512:], masters(wide)[512:]) and not caplog.text
    assert error(masters(average), masters(wide)) < 2e-3


def test_a_copy_that_is_only_refreshed_stays_plain_and_a_line_searches_once(monkeypatch, caplog):
    run, searches = Run("wrap", network()).train(range(1)), []
    rollouts = network().bfloat16().requires_grad_(False)
    monkeypatch.setattr(copies, "find", lambda w, real=copies.find: searches.append(1) or real(w))
    rollouts.load_state_dict(run.model.state_dict())
    assert not searches and type(rollouts[0].weight) is nn.Parameter
    for each in run.model.parameters():
        each.grad.add_(each.detach(), alpha=0.1)
    assert len(searches) <= 2 and type(each.grad) is torch.Tensor and not caplog.text


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("wrapped_first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"avg_fn": get_ema_avg_fn(0.9)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.9)}]
)
def test_torchs_averaged_model_follows_fp32s(weights, wrapped_first, options):
    def moved(door, model):
        average = None if wrapped_first else AveragedModel(model, **options)
        run = Run(door, model, slowly, weights=weights)
        average = average or AveragedModel(model, **options)
        for index in range(4):
            average.update_parameters(run.train([index]).model)
        assert average(batch(0)[0].to(average.module[0].weight.dtype)).isfinite().all()
        return masters(safetrain.unwrap(average.module)) - masters(network().bfloat16())

    expected = moved(None, network().bfloat16().float())
    assert error(moved("wrap", network().bfloat16()), expected) < 0.15


@pytest.mark.parametrize("door", DOORS)
def test_a_frozen_copy_inside_the_model_follows_it(door):
    class Momentum(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.key = network(), network().requires_grad_(False)

        def forward(self, x):
            list(map(assigned, self.key.parameters(), self.query.parameters()))
            return self.query(x) + self.key(x)

    def moved(door, model):
        Run(door, model, slowly, weights="fp32", audit_every=2).train(range(4))
        return masters(model.key) - masters(network().bfloat16())

    expected = moved(None, Momentum().bfloat16().float())
    assert error(moved(door, Momentum().bfloat16()), expected) < 0.15


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_reference_model_computes_and_trains_as_before(weights, dtype):
    def trained(model):
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4)
        model(x).sum().backward()
        optimizer.step()
        return masters(model)

    x = batch(0)[0].to(dtype)
    expected, after_a_step = network().to(dtype)(x).detach(), trained(network().to(dtype))
    reference = network().to(dtype)
    Run("wrap", network().to(dtype), weights=weights).train(range(1))
    torch.compiler.reset()  # Or earlier tests have used up the limit on recompiling.
    for call in (reference, torch.compile(reference, backend="aot_eager", fullgraph=True)):
        assert call(x).dtype is dtype and torch.equal(call(x), expected)
    assert torch.equal(trained(reference), after_a_step)
    assert all(type(each) is nn.Parameter for each in reference.parameters())


def test_unrelated_weights_are_left_alone():
    others = [network(seed).bfloat16() for seed in range(1, 50)]
    Run("wrap", network().bfloat16()).train(range(1))
    layers = (model[index] for model in others for index in (0, 3, 5))
    assert all(type(each.weight) is nn.Parameter for each in layers)


def test_the_copy_of_a_layer_that_is_unfrozen_later_is_found():
    model, average = network().bfloat16(), network().bfloat16()
    model[0].requires_grad_(False)
    run = Run("wrap", model, slowly, weights="fp32").train(range(1))
    model[0].requires_grad_(True)
    run.train(range(1, 3))
    average[0].weight.data.copy_(model[0].weight.data)
    assert torch.equal(masters(average[0])[:512], masters(model[0])[:512])
