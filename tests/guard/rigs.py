"""Small models and measurements that the guard's tests share."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from safetrain import MixedPrecision
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net

BEYOND_HALF = 1e6


class Rig:
    """A model whose first layer overflows on a large input, and a plain fp32 twin of it."""

    def __init__(self, model=None, device="cpu", **policy):
        torch.manual_seed(0)
        layers = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)
        self.model = (model or nn.Sequential(*layers)).to(device)
        self.twin = copy.deepcopy(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.precision = MixedPrecision(self.model, self.optimizer, **policy)
        self.x, self.y = torch.randn(16, 4, device=device), torch.randn(16, 1, device=device) / 4

    def loss(self, gain=1.0, weight=1.0, model=None):
        model = self.model if model is None else model
        return weight * F.mse_loss(model(gain * self.x), self.y)

    def backward(self, gain=1.0, weight=1.0):
        self.optimizer.zero_grad()
        return self.precision.backward(lambda: self.loss(gain, weight))

    def step(self, gain=1.0, weight=1.0):
        self.backward(gain, weight)
        return self.precision.step()

    def pass_early_audits(self, **options):
        """The next three steps have none."""
        for _ in range(4):
            self.step(**options)

    def gradient_error(self, gain=1.0, weight=1.0):
        """Of the present ``.grad``, against fp32's at the present weights."""
        self.twin.load_state_dict(self.model.state_dict())
        self.twin.zero_grad()
        self.loss(gain, weight, self.twin).backward()
        return relative_error(flat_gradient(self.model), flat_gradient(self.twin))

    def events(self, kind):
        return [event for event in self.precision.events if event.kind == kind]


def with_codes(update):
    """A model that can overflow, whose forward calls ``update`` on it to edit its ``codes``."""

    def forward(m, x):
        update(m)
        return m.head(F.normalize(m.first(x)))

    codes = nn.Parameter(torch.zeros(2), requires_grad=False)
    return Net(forward, first=nn.Linear(4, 4), head=nn.Linear(4, 1), codes=codes)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    NAMES = frozenset({"item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"})

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **(kwargs or {}))
