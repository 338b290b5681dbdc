"""Whatever a program does to its model between steps, trusted calls give what watched ones do."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from safetrain import emulation
from safetrain.precision.engine import Engine
from tests.cases.doors import DOORS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(WIDTH), nn.GELU()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.repeats, self.gain, self.checkpoints = 1, 1.0, False

    def branch(self, x):
        return self.down(self.activation(self.up(self.norm(x.float())))) * self.gain

    def forward(self, x):
        for _ in range(self.repeats):
            recomputes = self.checkpoints and torch.is_grad_enabled()
            x = x + (
                checkpoint(self.branch, x, use_reentrant=False) if recomputes else self.branch(x)
            )
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(4, WIDTH, 3, padding=1), nn.BatchNorm1d(WIDTH))
        self.blocks, self.dropout = nn.Sequential(Block(), Block()), nn.Dropout(0.1)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, task=0):
        return self.heads[task](self.dropout(self.blocks(self.stem(x).mT)))


def some_layer(model, draws):
    return draws.choice([each for each in model.modules() if type(each) is nn.Linear])


def some_weight(model, draws):
    return draws.choice(list(model.parameters()))


def setting(name, values):
    return lambda model, draws: setattr(draws.choice(model.blocks), name, draws.choice(values))


def tie(model, draws):
    first, second = some_layer(model, draws), some_layer(model, draws)
    if not (prune.is_pruned(first) or prune.is_pruned(second)):
        first.weight = second.weight


def replace_weight(model, draws):
    weight = some_weight(model, draws)
    weight.data = weight.data.flip(0)


def normalise(model, draws):
    if not prune.is_pruned(layer := some_layer(model, draws)):
        parametrizations.weight_norm(layer)


def constrain(model, draws):
    def clamp(layer, args):
        layer.bias.data.clamp_(-0.05, 0.05)

    some_layer(model, draws).register_forward_pre_hook(clamp)


EDITS = [
    *(tie, replace_weight, normalise, constrain),
    *(setting("repeats", [0, 1, 3]), setting("gain", [0.5, 1e-5]), setting("checkpoints", [0, 1])),
    lambda m, draws: some_weight(m, draws).data.mul_(-1),
    lambda m, draws: some_weight(m, draws).requires_grad_(draws.random() < 0.3),
    lambda m, draws: some_weight(m, draws).register_hook(lambda x: x.clamp(-1e-3, 1e-3)),
    lambda m, draws: some_layer(m, draws).register_forward_hook(lambda _, x, y: y * y.sigmoid()),
    lambda m, draws: some_layer(m, draws).reset_parameters(),
    lambda m, draws: prune.l1_unstructured(some_layer(m, draws), "weight", 0.3),
    lambda m, draws: m.blocks.append(Block().to(DEVICE)),
    lambda m, draws: setattr(draws.choice(m.blocks), "activation", nn.Tanh()),
    lambda m, draws: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    lambda m, draws: m.stem.train(draws.random() < 0.5),
]


def penalised(model, x, task):
    output = model(x := x.clone().requires_grad_(), task).float()
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return output.square().mean() + slope.square().mean()


def distilled(model, x, task):
    with torch.no_grad():
        target = model(x.flip(0), task)
    return F.mse_loss(model(x, task).float(), target.float())


LOSSES = [
    *(penalised, distilled),
    lambda model, x, task: model(x, task).float().square().mean(),
    lambda model, x, task: (model(x, task).float() * model(-x, task)).mean(),
    lambda model, x, task: model.blocks[0](x.repeat(1, 8, 1).mT).float().square().mean(),
]


def history(seed, door):
    """The outputs and gradients of a random program, which keeps each habit for a while."""
    torch.manual_seed(seed)
    draws, model, found = random.Random(seed), Model().to(DEVICE), []
    guard = DOORS[door](model, audit_every=0, dtype=draws.choice(["fp16", "bf16"]))
    loss, task, length = draws.choice(LOSSES), 0, 5
    for _ in range(6):
        for _ in range(8):
            x = torch.randn(3, 4, length, device=DEVICE)
            model.zero_grad()
            guard.backward(lambda: loss(model, x, task) + 0 * model.heads[0].bias.sum())
            for each in (each for each in model.parameters() if each.grad is not None):
                found.append(each.grad)
                each.data.sub_(each.grad.sign(), alpha=1e-3)
            with torch.no_grad(), guard.autocast():
                found.append(model(x, task))
        if draws.random() < 0.7:
            draws.choice(EDITS)(model, draws)
        else:
            loss, task, length = draws.choice(LOSSES), draws.randrange(3), draws.choice([1, 5, 9])
    return found


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("seed", range(2))
def test_a_random_program_gets_the_same_bits_on_cuda_or_the_cpu(seed, door, monkeypatch):
    with emulation.forced(native=True):
        found = history(seed, door)
        monkeypatch.setattr(Engine, "can_trust", lambda self: False)
        torch.testing.assert_close(found, history(seed, door), rtol=0, atol=0)
