"""Trains two copies of a model alike, one through ``capture`` and one through ``backward``."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from safetrain import MixedPrecision
from tests.cases.device import is_simulated

on_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def network():
    norm, dropout = nn.BatchNorm1d(16), nn.Dropout(0.25)
    return nn.Sequential(nn.Linear(4, 16), norm, nn.Tanh(), dropout, nn.Linear(16, 1))


def batch(index, rows=16, gain=1.0, device="cuda"):
    data = torch.randn(rows, 5, generator=torch.Generator().manual_seed(index))
    return (gain * data[:, :4]).to(device), (data[:, 4:] / 4).to(device)


def squared_error(model, x, y):
    output = model(x)
    return F.mse_loss(output, y), {"output": output, "rows": len(x)}


class Run:
    """Keeps all that a caller could see after each batch."""

    def __init__(self, loss, captured, build=network, device="cuda", **policy):
        torch.manual_seed(0)
        self.model, self.captured, self.device = build().to(device), captured, device
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.precision = MixedPrecision(self.model, self.optimizer, **policy)
        self.loss, self.seen = self.stepper(loss), []

    def stepper(self, loss):
        model = self.model

        def function(*args, **kwargs):
            return loss(model, *args, **kwargs)

        if self.captured:
            return self.precision.capture(function)
        return lambda *args, **kwargs: self.precision.backward(lambda: function(*args, **kwargs))

    def note(self, result):
        state = copy.deepcopy(self.model.state_dict())
        gradients = [p.grad if p.grad is None else p.grad.clone() for p in self.model.parameters()]
        draws = torch.rand(2, device=self.device), torch.rand(2)
        self.seen.append((result, state, gradients, draws, self.precision.loss_scale))

    def step(self, *args, **kwargs):
        self.optimizer.zero_grad()
        self.note(self.loss(*args, **kwargs))
        self.precision.step()

    def train(self, count, **options):
        for _ in range(count):
            self.step(*batch(len(self.seen), device=self.device, **options))

    def counters(self):
        """A loss is named after its code, which differs."""
        state = self.precision.state_dict()
        losses = [{**each, "name": ""} for each in state["losses"]]
        return {**state, "losses": losses}


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        found, expected = list(found.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        # A GPU's kernels may add in any order.
        bound = 0 if not expected.is_cuda or is_simulated() else 2e-3
        torch.testing.assert_close(found, expected, rtol=bound, atol=bound, equal_nan=True)
    else:
        assert found == expected


def both(script, loss=squared_error, **options):
    """The captured run, which has given all that the eager one has."""
    runs = []
    for captured in (False, True):
        runs.append(Run(loss, captured, **options))
        script(runs[-1])
    eager, found = runs
    assert_same(found.seen, eager.seen)
    if found.device == "cpu" or is_simulated():
        assert found.counters() == eager.counters()
        events = ([dataclasses.astuple(e) for e in run.precision.events] for run in runs)
        assert next(events) == next(events)
    return found
