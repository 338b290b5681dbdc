"""What a snapshot tells about a call: whether the model is as it was, and what was edited."""

import pytest
import torch
from torch import nn

from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.state.walks import reach_of
from safetrain.precision.tree import ModelTree

SETTINGS = {"gain": 1}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)
        self.register_buffer("table", torch.zeros(2**17))
        self.map, self.state, self.dim = torch.zeros(2), (torch.zeros(2), torch.zeros(2)), -1

    def forward(self, x):
        return self.norm(self.layer(x)) * SETTINGS["gain"]


def snapshots_of(model):
    """Makes snapshots, of a walk that has been kept."""
    tree = ModelTree(model)

    def snapshot(*arguments):
        return Snapshot(reach_of(tree, [model], arguments), torch.device("cpu"))

    for _ in range(3):
        snapshot()
    return snapshot


CHANGES = {
    "mode": lambda model, patch: model.norm.eval(),
    "number": lambda model, patch: setattr(model, "dim", -2),
    "new attribute": lambda model, patch: setattr(model.layer, "flag", True),
    "hook": lambda model, patch: model.layer.register_forward_hook(print),
    "child": lambda model, patch: setattr(model, "layer", nn.Linear(2, 2)),
    "parameter": lambda model, patch: setattr(model.layer, "bias", nn.Parameter(torch.ones(2))),
    "frozen": lambda model, patch: model.layer.bias.requires_grad_(False),
    "cast": lambda model, patch: model.layer.double(),
    "dtype of an attribute": lambda model, patch: setattr(model, "map", model.map.half()),
    "global": lambda model, patch: patch.setitem(SETTINGS, "gain", 2),
}
NO_CHANGES = {
    "attribute": lambda model: setattr(model, "map", torch.ones(3)),
    "tuple": lambda model: setattr(model, "state", (torch.ones(2), torch.ones(2))),
    "buffer": lambda model: setattr(model.norm, "running_mean", torch.ones(2)),
    "call": lambda model: model(torch.randn(4, 2)),
    "forward": lambda model: vars(model.layer).update(forward=print),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_version_follows_the_models_python_state(name, monkeypatch):
    snapshot = snapshots_of(model := Model())
    before = snapshot().version
    CHANGES[name](model, monkeypatch)
    assert snapshot().version != before


@pytest.mark.parametrize("name", NO_CHANGES)
def test_the_version_ignores_values_of_tensors_and_arguments(name):
    snapshot = snapshots_of(model := Model())
    before = snapshot().version
    NO_CHANGES[name](model)
    assert snapshot([torch.ones(1)], nn.Linear(1, 1)).version == before


def test_the_version_comes_back_with_the_mode():
    snapshot = snapshots_of(model := Model())
    versions = [(model.train(step % 2 == 0), snapshot().version)[1] for step in range(6)]
    assert versions == versions[:2] * 3
    assert versions[0] != versions[1]


TARGETS = {
    "parameter": lambda model, x: model.layer.weight,
    "argument": lambda model, x: x[1:],
    "attribute": lambda model, x: model.map,
    "in a tuple": lambda model, x: model.state[1],
    "large buffer": lambda model, x: model.table,
}


@pytest.mark.parametrize("is_announced", [False, True])
@pytest.mark.parametrize("name", TARGETS)
@torch.no_grad()
def test_a_write_is_unsaved_unless_it_was_announced(name, is_announced):
    model, x = Model(), torch.randn(4, 2)
    snapshot = snapshots_of(model)({"x": x})
    model(x)  # The norm's statistics are small, so they have been copied.
    assert not snapshot.has_unsaved_writes()
    target = TARGETS[name](model, x)
    if is_announced:
        snapshot.before_write(target)
    target.add_(1)
    assert snapshot.has_unsaved_writes() != is_announced
