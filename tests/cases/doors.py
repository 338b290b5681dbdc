"""The two ways into the guard, with one shape, so that a case serves both."""

import contextlib

from torch import nn
from torch.optim import Optimizer

import safetrain


class Wrapped:
    """``safetrain.wrap`` and the fp32 loop, behind ``MixedPrecision``'s method names.

    Only calls of the modules are guarded. The rest of a loss function is the caller's fp32 code.
    """

    def __init__(self, modules, optimizers=(), **policy):
        model = modules if isinstance(modules, nn.Module) else nn.ModuleList(modules)
        self.model = safetrain.wrap(model, **policy)
        self.guard = safetrain.guard_of(self.model)
        self.optimizers = [optimizers] if isinstance(optimizers, Optimizer) else optimizers
        self.dropped = False

    def autocast(self):
        return contextlib.nullcontext()

    def backward(self, source):
        before = self.summary()["dropped_steps"]
        loss = source() if callable(source) else source
        loss.backward()
        self.dropped = self.summary()["dropped_steps"] > before
        return loss.detach()

    def step(self, *optimizers):
        for optimizer in optimizers or self.optimizers:
            optimizer.step()
        return not self.dropped

    def summary(self):
        return self.guard.summary()

    @property
    def promoted(self):
        return self.guard.promoted

    @property
    def events(self):
        return self.guard.events


DOORS = {"MixedPrecision": safetrain.MixedPrecision, "wrap": Wrapped}
