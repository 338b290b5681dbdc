"""A model loads a checkpoint before its weights have masters, or before it is wrapped."""

import copy
import io

import pytest
import torch
from torch import nn

import safetrain
from safetrain.compact import optimizers, resuming
from tests.compact.rigs import DOORS, Run, batch, masters, network


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", [1, -1])
def test_it_resumes_bit_for_bit_in_either_order(dtype, order):
    first, second = (Run("wrap", network(seed).to(dtype), weights="fp32") for seed in (0, 1))
    first.train(range(2))
    for name in ["model", "optimizer"][::order]:
        getattr(second, name).load_state_dict(copy.deepcopy(getattr(first, name).state_dict()))
    assert torch.equal(masters(second.model), masters(first.model))
    states = (each.optimizer.state_dict()["state"] for each in (first, second))
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_nothing_else_grows():
    same, frozen, unwrapped = (safetrain.wrap(network().bfloat16()) for _ in range(3))
    same.load_state_dict(network(1).bfloat16().state_dict())
    frozen.requires_grad_(False).load_state_dict(network(1).state_dict())
    safetrain.unwrap(unwrapped).load_state_dict(network(1).state_dict())
    for model in (same, frozen, unwrapped):
        assert {each.dtype for each in model.parameters()} == {torch.bfloat16}


def from_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def resumed_before_wrap(first, dtype, weights, make=None, order=1, saved=from_a_file):
    second = Run(None, network(1).to(dtype), make)
    for name in ["model", "optimizer"][::order]:
        keep = saved if name == "model" else from_a_file
        getattr(second, name).load_state_dict(keep(getattr(first, name).state_dict()))
    assert second.model[0].weight.dtype is dtype
    assert type(second.model[0].weight) is nn.Parameter or resuming.expects_models.is_set()
    for each in second.model.parameters():
        each.data = each.data.clone()  # As a move to another device does.
    safetrain.wrap(second.model, weights=weights, audit_every=0)
    return second


def as_safetensors(state):
    return {key: x.view(torch.int16).clone().view(x.dtype) for key, x in state.items()}


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop])
@pytest.mark.parametrize(
    ("dtype", "order", "saved"),
    [
        (torch.bfloat16, 1, from_a_file),
        (torch.bfloat16, -1, as_safetensors),
        (torch.float32, -1, from_a_file),
        (torch.float32, 1, as_safetensors),
        (torch.bfloat16, 1, copy.deepcopy),
    ],
)
def test_a_compact_run_that_is_loaded_before_wrap_resumes(make, dtype, order, saved, caplog):
    first = Run("wrap", network(), make).train(range(2))
    second = resumed_before_wrap(first, dtype, "compact", make, order, saved)
    assert torch.equal(*(masters(run.train(range(2, 4)).model) for run in (first, second)))
    assert not caplog.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp32_weights_that_are_rounded_before_wrap_are_reported_at_that_line(dtype, caplog):
    first = Run(None, network()).train(range(2))
    second = resumed_before_wrap(first, dtype, "fp32")
    assert not caplog.text
    second.train(range(1))
    (message,) = (each for each in caplog.messages if "wrap a model before you load" in each)
    assert message.startswith(__file__)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_script_resumes_before_its_first_call(dtype, monkeypatch, caplog):
    monkeypatch.setattr(resuming.expects_models, "is_set", lambda: True)
    first = Run("wrap", network().to(dtype), weights="fp32").train(range(2))
    second = resumed_before_wrap(first, dtype, "fp32")
    found = [masters(run.train([2]).model) for run in (first, second)]
    torch.testing.assert_close(*found, rtol=0, atol=0 if dtype is torch.bfloat16 else 1e-7)
    assert "rounded" not in caplog.text


@pytest.mark.parametrize("weights", ["fp32", "compact"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_script_may_swap_its_resumed_weights_before_the_first_call(weights, order, monkeypatch):
    """Lightning's weight averaging does so to validate."""
    monkeypatch.setattr(resuming.expects_models, "is_set", lambda: True)
    monkeypatch.setattr("safetrain.compact.copies._searched", set())
    first = Run("wrap", network().bfloat16(), weights=weights).train(range(1))
    saved = from_a_file(first.model.state_dict())
    first.train([1])
    second, average = Run(None, network(1).bfloat16()), network(1).bfloat16()
    average.load_state_dict(saved)
    for name in ["model", "optimizer"][::order]:
        getattr(second, name).load_state_dict(from_a_file(getattr(first, name).state_dict()))
    for mean, weight in [*zip(average.parameters(), second.model.parameters(), strict=True)] * 2:
        kept = mean.data.clone()
        mean.data.copy_(weight.data)
        weight.data.copy_(kept)
    safetrain.wrap(second.model, weights=weights, audit_every=0)
    assert torch.equal(*(masters(run.train([2]).model) for run in (first, second)))


@pytest.mark.parametrize("weights", ["fp32", "compact"])
@pytest.mark.parametrize("last", [torch.float32, torch.bfloat16])
def test_a_scripts_model_keeps_what_it_loads_last(weights, last, monkeypatch):
    monkeypatch.setattr(resuming.expects_models, "is_set", lambda: True)
    model, saved = network().bfloat16(), network(2).to(last)
    model.load_state_dict(network(1).state_dict())
    model.load_state_dict(saved.state_dict())
    Run("wrap", model, lambda each: torch.optim.SGD(each, 0.0), weights=weights).train(range(1))
    assert torch.equal(masters(model), masters(saved))


class NarrowMomentum(torch.optim.Optimizer):
    """It keeps its momentum in bf16, as timm's Adafactor does."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def __setstate__(self, state):
        super().__setstate__(state)
        for each in self.state.values():
            each["mean"] = each["mean"].bfloat16()

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            zeros = torch.zeros(weight.shape, dtype=torch.bfloat16)
            mean = self.state[weight].setdefault("mean", zeros)
            weight.sub_(mean.lerp_(weight.grad.bfloat16(), 0.1), alpha=0.01)


@pytest.mark.parametrize("weights", ["fp32", "compact"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_that_an_optimizer_keeps_in_16_bits_resumes_so(weights, dtype):
    runs = [Run("wrap", network().to(dtype), NarrowMomentum, weights=weights) for _ in range(2)]
    first, second = runs[0].train(range(2)), runs[1]
    for name in ("model", "optimizer"):
        getattr(second, name).load_state_dict(from_a_file(getattr(first, name).state_dict()))
    assert torch.equal(*(masters(run.train([2]).model) for run in runs))


def test_wrapping_an_fp32_model_leaves_its_optimizers_state_alone():
    run, plain = (Run(None, network(), NarrowMomentum).train([0]) for _ in range(2))
    safetrain.wrap(run.model)
    found, expected = (masters(each.train([1]).model) for each in (run, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


def test_a_model_that_is_never_wrapped_trains_as_in_plain_pytorch():
    first, second = Run(None, network()).train(range(1)), Run(None, network().bfloat16())
    second.optimizer.load_state_dict(from_a_file(first.optimizer.state_dict()))
    second.backward(*(each.bfloat16() for each in batch(0)))
    second.optimizer.step()
    assert {x["exp_avg"].dtype for x in second.optimizer.state.values()} == {torch.bfloat16}
    assert second.optimizer not in optimizers._unrounded


@pytest.mark.parametrize("assign", [False, True])
def test_an_average_that_is_still_plain_loads_its_low_bits(assign):
    saved, file = Run("wrap", network()).train(range(2)).model, io.BytesIO()
    torch.save(saved.state_dict(), file)
    average = network(1).bfloat16().requires_grad_(False)
    average.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    Run("wrap", network().bfloat16(), weights="fp32").train(range(1))
    assert torch.equal(masters(average), masters(saved))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_saved_weights_keep_their_bits_through_the_users_cast(dtype):
    model = Run("wrap", network()).train(range(2)).model
    loaded = from_a_file([each.detach().clone() for each in model.parameters()])
    cast = [each.to("cpu", dtype, copy=True) for each in loaded]
    assert torch.equal(torch.cat([each.float().flatten() for each in cast]), masters(model))


@pytest.mark.parametrize("assign", [False, True])
def test_a_plain_model_computes_in_bf16_with_a_compact_ones_file(assign):
    state = Run("wrap", network()).train(range(2)).model.state_dict()
    model, expected, x = network(1).bfloat16(), network(1).bfloat16(), batch(0)[0].bfloat16()
    model.load_state_dict(from_a_file(state), assign=assign)
    expected.load_state_dict(as_safetensors(state))
    assert model(x).dtype is torch.bfloat16 and torch.equal(model(x), expected(x))


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_that_is_cast_again_trains_on_from_its_masters(door, dtype):
    """Lightning's ``precision="bf16-true"`` casts after it has loaded a checkpoint."""
    runs = [Run(door, network().to(dtype), weights="fp32").train(range(2)) for _ in range(2)]
    assert runs[0].model.to(dtype)[0].weight.dtype is dtype
    found = [masters(run.train([2]).model) for run in runs]
    torch.testing.assert_close(*found, rtol=0, atol=0 if dtype is torch.bfloat16 else 1e-7)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_weights_that_were_loaded_can_still_be_swapped(is_wrapped):
    model = network().bfloat16()
    if is_wrapped:
        Run("wrap", model, weights="fp32").train(range(1)).optimizer.zero_grad()
    model.load_state_dict(network(1).state_dict())
    before = masters(model)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert torch.equal(masters(model), before)


def test_a_plain_program_may_list_its_weights_and_lay_out_its_files_as_it_likes():
    class Listed(nn.Linear):
        def named_parameters(self):
            return [("weight", self.weight)]

    model, saved = Listed(2, 2), nn.Linear(2, 2)
    model.load_state_dict(saved.state_dict())
    assert torch.equal(model.bias, saved.bias)
    optimizer = torch.optim.SGD([model.weight], 1.0)
    optimizer.register_load_state_dict_pre_hook(lambda _, state: state["inner"])
    optimizer.load_state_dict({"inner": torch.optim.SGD([saved.weight], 0.5).state_dict()})
    assert optimizer.param_groups[0]["lr"] == 0.5
