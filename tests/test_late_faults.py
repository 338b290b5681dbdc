"""Each failure case, with its fault first appearing when the guard has stopped watching."""

import copy

import pytest
import torch
from torch import nn

from tests.cases import judge
from tests.cases.doors import DOORS
from tests.cases.suites import MODELS

HEALTHY_STEPS = 40
DEVICE = "cuda"  # On a CPU, far less can be trusted.
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Switched(nn.Module):
    """Runs the case only once its buffer says so, which no attribute gives away."""

    def __init__(self, model):
        super().__init__()
        self.model, self.healthy = model, nn.Linear(4, 4)
        self.register_buffer("is_on", torch.tensor(True))

    def forward(self, *batch):
        loss = self.healthy(self.healthy.weight.new_ones(2, 4)).float().square().mean()
        return self.model(*batch) + 0 * loss if self.is_on else loss


def by_a_branch(model, batch):
    model.is_on.fill_(False)
    return batch


def by_values(model, batch):
    """The same code, on small weights and inputs."""
    for each in model.parameters():
        each.data.div_(each.data.abs().max().clamp(min=1))
    return [x / x.abs().max().clamp(min=1) if x.is_floating_point() else x for x in batch]


def late_gradient(build, arrival, door):
    """The case's first, and the guard. An audit is due then, as only that finds finite errors."""
    case = build()
    model, batch = Switched(case.model).to(DEVICE), [each.to(DEVICE) for each in case.batch]
    state = copy.deepcopy(model.state_dict())
    guard = door and door(model, audit_every=HEALTHY_STEPS + 1)

    def step(batch):
        model.zero_grad()
        guard.backward(lambda: model(*batch)) if guard else model(*batch).backward()

    healthy = arrival(model, batch)
    for _ in range(HEALTHY_STEPS if guard else 0):
        step(healthy)
    model.load_state_dict(state)
    step(batch)
    return judge.flat_gradient(model.model), guard


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("arrival", [by_a_branch, by_values])
@pytest.mark.parametrize("name", MODELS)
def test_a_late_fault_on_cuda_gets_fp32s_gradient(name, arrival, door):
    build, _ = MODELS[name]
    with judge.without_tf32():
        expected, _ = late_gradient(build, arrival, None)
    found, guard = late_gradient(build, arrival, DOORS[door])
    assert torch.cosine_similarity(found, expected, 0, 1e-30) >= judge.MIN_COSINE
    assert 0.85 < found.norm() / expected.norm() < 1.15
    assert not guard.summary()["dropped_steps"]
