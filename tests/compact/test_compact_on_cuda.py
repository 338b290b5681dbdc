"""Peak memory, and captured steps. Without a GPU: ``pytest -p tests.simulated_cuda``."""

import gc

import pytest
import torch
from torch import nn

from tests.capture import twins
from tests.cases.device import waits
from tests.compact.rigs import DOORS, Run, batch, masters, network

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
    assert peak_for_each_weight(door, batches=3) <= 15
    assert peak_for_each_weight(door, make=lambda each: torch.optim.RMSprop(each, 1e-5)) <= 11.5
    assert peak_for_each_weight(door, dtype="fp16") <= (12.5 if door == "wrap" else 11)
    assert peak_for_each_weight(door, weights="fp32") >= 16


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
