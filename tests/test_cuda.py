"""The guard on a GPU. The kernels, the scaler and the optimizers have CUDA tests of their own.

Without one: ``pytest -p tests.simulated_cuda -k cuda``.
"""

import math

import pytest
import torch
from torch import nn

from tests.cases.device import is_simulated, waits
from tests.cases.marks import marked
from tests.cases.suites import ALL_CASES
from tests.guard.rigs import BEYOND_HALF, Rig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("name", [marked(name) for name in ALL_CASES])
def test_a_case_holds(name):
    if "users_own_bad_label" in name and not is_simulated():
        pytest.skip("it leaves a real device unusable; scripts/gpu-check gives it a process")
    ALL_CASES[name]("cuda")


def test_a_repair_advances_the_devices_random_stream_once():
    rig = Rig(device="cuda")
    torch.manual_seed(1)
    expected = [torch.rand(8, device="cuda") for _ in range(2)][1]
    torch.manual_seed(1)
    rig.precision.backward(lambda: torch.rand(8, device="cuda").mean() * rig.loss(BEYOND_HALF))
    assert rig.precision.promoted == ["0"] and torch.equal(torch.rand(8, device="cuda"), expected)


def test_a_healthy_step_synchronises_once():
    rig = Rig(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), device="cuda")
    counts = [waits(lambda: rig.step(weight=0.1)) for _ in range(3)]
    assert counts[-1] == 1  # The first two are audited.


@pytest.mark.parametrize("compiled", [False, True])
def test_a_transformer_is_repaired_once_its_batches_are_no_longer_counted(compiled):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    layers = nn.Linear(4, 8), nn.LayerNorm(8), layer, nn.BatchNorm1d(8), nn.Linear(8, 1)
    rig = Rig(nn.Sequential(*layers), device="cuda")
    model = torch.compile(rig.model, fullgraph=True) if compiled else rig.model
    for gain in [1] * 19 + [BEYOND_HALF]:
        rig.optimizer.zero_grad()
        rig.precision.backward(lambda gain=gain: rig.loss(gain, model=model))
        assert rig.gradient_error(gain) < 0.05
    assert rig.precision.promoted == ["0"] and rig.model[3].num_batches_tracked == 20


def test_a_nan_probability_does_not_trip_a_device_assert():
    rig = Rig(device="cuda")
    target = torch.ones_like(rig.y)
    loss = rig.precision.backward(
        lambda: nn.BCELoss()(rig.model(math.nan * rig.x).sigmoid(), target)
    )
    assert loss.isnan() and rig.step()
