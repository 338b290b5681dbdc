"""A 16-bit model with no option loads the fp32 checkpoint of an earlier run."""

import copy
import io

import pytest
import torch
from torch import nn

import safetrain
from safetrain.compact import resuming
from tests.compact.rigs import Run, masters, network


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


@pytest.mark.parametrize("weights", ["fp32", "compact"])
@pytest.mark.parametrize("last", [torch.float32, torch.bfloat16])
def test_a_scripts_model_keeps_what_it_loads_before_its_first_call(weights, last, monkeypatch):
    resuming.install()  # Or the end of this test would undo it.
    monkeypatch.setattr(nn.Module, "_load_from_state_dict", nn.Module._load_from_state_dict)
    resuming.expect_models.__wrapped__()
    model, saved = network().bfloat16(), network(2).to(last)
    model.load_state_dict(network(1).state_dict())
    model.load_state_dict(saved.state_dict())
    assert model[0].weight.dtype is torch.bfloat16
    Run("wrap", model, lambda each: torch.optim.SGD(each, 0.0), weights=weights).train(range(1))
    assert torch.equal(masters(model), masters(saved))


@pytest.mark.parametrize("assign", [False, True])
def test_an_average_that_is_still_plain_loads_its_low_bits(assign):
    saved, file = Run("wrap", network()).train(range(2)).model, io.BytesIO()
    torch.save(saved.state_dict(), file)
    average = network(1).bfloat16()
    average.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
    Run("wrap", network().bfloat16(), weights="fp32").train(range(1))
    assert torch.equal(masters(average), masters(saved))
