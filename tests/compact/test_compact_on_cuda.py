"""Peak memory, captured steps and CPU offload. With no GPU: ``pytest -p tests.simulated_cuda``."""

import gc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import safetrain
from safetrain.compact import kernels
from tests.capture import twins
from tests.cases.device import is_simulated, waits
from tests.compact.rigs import DOORS, Run, batch, error, masters, network

pytestmark = twins.on_cuda


def peak_for_each_weight(door, batches=1, make=None, **options):
    torch.manual_seed(0)
    layers = [nn.Linear(192, 192, bias=False) for _ in range(24)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)
    model, x = nn.Sequential(*layers).bfloat16(), torch.randn(2, 192, device="cuda")
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run = Run(door, model.cuda(), make, **options)
    for _ in range(3):
        run.optimizer.zero_grad()
        for _ in range(batches):
            run.backward(x, x)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        run.optimizer.step()
    return (torch.cuda.max_memory_allocated() - before) / (24 * 192**2)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("options", [{}, {"fp32_modules": ["?"]}])
def test_adamw_peaks_at_11_bytes_a_weight_with_its_audits(door, options):
    assert 10 <= peak_for_each_weight(door, audit_every=1000, **options) <= 11


@pytest.mark.parametrize("door", DOORS)
def test_other_peaks(door):
    assert peak_for_each_weight(door, batches=3) <= 13.3
    assert peak_for_each_weight(door, make=lambda each: torch.optim.RMSprop(each, 1e-5)) <= 11.5
    growing = {"growth_interval": 1, "init": 2.0**4}  # So that `wrap` keeps each graph for a retry.
    assert peak_for_each_weight(door, dtype="fp16", loss_scale=growing) <= 11
    assert peak_for_each_weight(door, weights="fp32") >= 16


def test_the_compiled_update_is_the_eager_one(monkeypatch):
    def moved():
        run = Run("wrap", network().cuda())
        for index in range(3):
            run.optimizer.zero_grad()
            run.backward(*(each.cuda() for each in batch(index)))
            run.optimizer.step()
        return masters(run.model).cpu() - masters(network())

    expected = moved()
    monkeypatch.setattr(kernels, "_uncompiled", set())
    assert error(moved(), expected) < 0.01 and not kernels._uncompiled


def test_a_fused_adam_goes_on_after_unwrap():
    run = Run("wrap", network().cuda(), lambda each: torch.optim.AdamW(each, fused=True))
    for _ in range(2):
        run.backward(*(each.cuda() for each in batch(0)))
        run.optimizer.step()
        safetrain.unwrap(run.model)
    assert all(x.is_cuda for state in run.optimizer.state.values() for x in state.values())


def test_an_update_does_not_wait_for_the_device():
    run = Run("MixedPrecision", network().cuda())
    for _ in range(2):
        run.backward(*(each.cuda() for each in batch(0)))
        count = waits(run.optimizer.step)
    assert count == 0


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"fp32_modules": ["0"]}])
def test_a_captured_step_follows_updates_edits_and_sums(options):
    found = []

    def script(run):
        run.train(6)
        run.model[0].weight.data.mul_(1.001)
        run.optimizer.load_state_dict(run.optimizer.state_dict())
        run.train(3)
        for index in range(3):
            run.note(run.loss(*twins.batch(index)))
        run.precision.step()
        found.append(masters(run.model))

    run = twins.both(script, weights="compact", **options)
    assert run.precision.captured_batches >= 7
    twins.assert_same(*found)


@pytest.mark.parametrize("door", DOORS)
def test_a_repair_under_fsdps_cpu_offload_draws_from_the_device_once(door, monkeypatch):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x * torch.rand(x.shape, device=x.device))

    if is_simulated():  # It runs everything in order, and lacks what FSDP orders its work with.
        for name in ("Event", "Stream", "current_stream"):
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
        monkeypatch.setattr(torch.UntypedStorage, "resize_", lambda storage, size: storage)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, (x, y) = nn.Sequential(Noisy(16, 4), nn.LayerNorm(4)), batch(0)
        mesh, offload = init_device_mesh("cuda", (1,)), CPUOffloadPolicy(pin_memory=False)
        for unit in (model[0], model):
            fully_shard(unit, mesh=mesh, offload_policy=offload)
        run = Run(door, model, weights="fp32", audit_every=1)
        torch.manual_seed(1)
        expected = [torch.rand(x.shape, device="cuda") for _ in range(2)][1]
        torch.manual_seed(1)
        run.backward(1e6 * x.cuda(), y.cuda())
        assert (run.precision or safetrain.guard_of(model)).promoted == ["0"]
        assert torch.equal(torch.rand(x.shape, device="cuda"), expected)
    finally:
        dist.destroy_process_group()
