"""A small regression, and the ways to train it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import safetrain

DOORS = "wrap", "MixedPrecision"


def network(seed=0, width=32):
    torch.manual_seed(seed)
    layers = nn.Linear(16, width), nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, width)
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 4))


def batch(index, size=32):
    x = torch.randn(size, 16, generator=torch.Generator().manual_seed(index))
    return x, x[:, :4].sin()


def loss_of(model, x, y):
    return F.mse_loss(model(x), y)


def masters(model):
    return torch.cat([each.detach().float().flatten() for each in model.parameters()])


def gradients(model):
    return torch.cat([each.grad.float().flatten() for each in model.parameters()])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def pair(seed=0, **options):
    """A compact model, and the fp32 one that it was made of."""
    plain = network(seed)
    return safetrain.wrap(copy.deepcopy(plain), weights="compact", **options), plain


class Run:
    """With no door, it is plain PyTorch."""

    def __init__(self, door, model, make_optimizer=None, **options):
        self.model, self.precision = model, None
        self.optimizer = (make_optimizer or torch.optim.AdamW)(model.parameters())
        options = {"weights": "compact", "audit_every": 0, **options}
        if door == "wrap":
            safetrain.wrap(model, **options)
        elif door:
            self.precision = safetrain.MixedPrecision(model, self.optimizer, **options)

    def backward(self, x, y, weight=1.0):
        if self.precision is not None:
            return self.precision.backward(lambda: weight * loss_of(self.model, x, y))
        return (weight * loss_of(self.model, x, y)).backward()

    def train(self, steps):
        for index in steps:
            self.optimizer.zero_grad()
            self.backward(*batch(index))
            self.optimizer.step()
        return self
