import copy
import io
import math

import pytest
import torch
from torch import nn

import safetrain
from safetrain.optim import Adam, AdamW, raise_eps

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
PAIRS = [(Adam, torch.optim.Adam), (AdamW, torch.optim.AdamW)]
OPTIONS = [
    {},
    {"amsgrad": True, "weight_decay": 0.1, "maximize": True},
    {"foreach": True, "betas": (0.5, 0.9), "eps": 1e-3},
    {"fused": True, "lr": torch.tensor(0.01)},
]


def parameters(*dtypes, device="cpu"):
    return [nn.Parameter((torch.arange(8) / 8).to(device, dtype)) for dtype in dtypes]


def train(optimizer, steps):
    """Steps on gradients that are exact in every dtype."""
    for step in steps:
        values = torch.randint(-8, 9, (8,), generator=torch.Generator().manual_seed(step)) / 1024
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = values.to(param, copy=True)
        optimizer.step()
    return [param for group in optimizer.param_groups for param in group["params"]]


@every_device
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("ours", "torchs"), PAIRS)
def test_each_dtype_in_a_group_gets_torchs_fp32_result_rounded(ours, torchs, options, device):
    mixed = parameters(torch.float32, torch.float16, torch.bfloat16, device=device)
    (expected,) = train(torchs(parameters(torch.float32, device=device), **options), range(20))
    for param in train(ours(mixed, **options), range(20)):
        assert torch.equal(param, expected.to(param.dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_wider_parameters_get_torchs_bits(dtype):
    ours, theirs = (train(kind(parameters(dtype)), range(5)) for kind in PAIRS[0])
    assert torch.equal(ours[0], theirs[0])


def test_a_zero_initialised_half_model_trains():
    def final_loss(kind):
        torch.manual_seed(0)
        model, x = nn.Linear(4, 1).half(), torch.randn(16, 4).half()
        x[:, 0] = 0  # No gradient for one weight: 0 / (0 + eps).
        for param in model.parameters():
            nn.init.zeros_(param)
        optimizer = kind(model.parameters(), lr=0.05)
        for _ in range(100):
            optimizer.zero_grad()
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    assert math.isnan(final_loss(torch.optim.Adam))
    assert final_loss(Adam) < 1e-2


def test_small_updates_add_up():
    weight = torch.ones(1, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = Adam([weight], lr=1e-5)
    for _ in range(1000):
        optimizer.step()
    assert weight.item() == pytest.approx(0.99, abs=3e-4)


def reloaded(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    fresh = AdamW(copy.deepcopy(optimizer.param_groups[0]["params"]))
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return fresh


@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy])
def test_a_copy_continues_bit_for_bit(duplicate):
    optimizer = AdamW(parameters(torch.float16, torch.float32), lr=1e-4, amsgrad=True)
    train(optimizer, range(5))
    twin = duplicate(optimizer)
    for ours, theirs in zip(train(twin, range(5, 9)), train(optimizer, range(5, 9)), strict=True):
        torch.testing.assert_close(twin.state[ours], optimizer.state[theirs], rtol=0, atol=0)
        assert torch.equal(ours, theirs)


def test_it_continues_from_torchs_state_on_a_halved_model():
    theirs = torch.optim.Adam(parameters(torch.float32), lr=0.01)
    (weight,) = train(theirs, range(5))
    ours = Adam([nn.Parameter(weight.detach().half())])
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    (half,), (full,) = train(ours, range(5, 9)), train(theirs, range(5, 9))
    torch.testing.assert_close(half, full.half())


def test_an_edit_is_kept_and_so_are_the_other_entries_small_updates():
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = Adam([weight], lr=1e-4)
    for _ in range(100):
        weight.data[0] = 0.5
        optimizer.step()
    assert weight.tolist() == pytest.approx([0.5, 0.99], abs=3e-4)


@every_device
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("kind", [safetrain.GradScaler, torch.amp.GradScaler])
def test_with_a_scaler_gradients_below_fp16s_range_count_and_overflow_is_skipped(
    kind, fused, device
):
    def run(optimizer, scaler, gains):
        params = optimizer.param_groups[0]["params"]
        for gain in gains:
            optimizer.zero_grad()
            scaler.scale(sum(param.float().sum() for param in params) * gain).backward()
            scaler.step(optimizer)
            scaler.update()
        return params

    ours = Adam(parameters(torch.float16, torch.float32, device=device), lr=0.1, fused=fused)
    theirs = torch.optim.Adam(parameters(torch.float32, device=device), lr=0.1)
    (expected,) = run(theirs, kind(device, enabled=False), [2**-27, 2**-26])
    for param in run(copy.deepcopy(ours), kind(device), [2**-27, math.inf, 2**-26]):
        torch.testing.assert_close(param, expected.to(param.dtype))


def test_hooks_and_closures_run_once_a_step():
    (weight,), calls = parameters(torch.float16), []
    optimizer = AdamW([weight])
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))

    def closure():
        calls.append("closure")
        weight.sum().backward()
        return 7

    assert optimizer.step(closure) == 7
    assert calls == ["closure", "hook"] and weight[0] < 0


def test_raise_eps_lifts_only_what_is_below_the_floor_and_says_so(caplog):
    low, high, later = parameters(*[torch.float32] * 3)
    optimizer = torch.optim.AdamW([{"params": [low]}, {"params": [high], "eps": 1e-3}])
    assert raise_eps(optimizer, 1e-7)
    assert not raise_eps(optimizer, 1e-7) and not raise_eps(torch.optim.SGD([low]), 1e-7)
    optimizer.add_param_group({"params": [later]})
    assert [group["eps"] for group in optimizer.param_groups] == [1e-7, 1e-3, 1e-7]
    assert caplog.messages == ["AdamW's eps raised from 1e-08 to 1e-07 (adam_eps)"]
