"""What the docs' examples take for granted. An example that needs another name adds it here."""

import copy
import dataclasses
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import safetrain

IMPORTS = {
    **{module.__name__: module for module in (copy, torch, safetrain)},
    **{each.__name__: each for each in (dataclasses.dataclass, Path, DistributedDataParallel)},
    **{each.__name__: each for each in (MixedPrecisionPolicy, fully_shard)},
    "nn": nn,
}


class Net(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.layers, self.head = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8)), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.layers(x))

    @classmethod
    def from_pretrained(cls, name, dtype):
        return cls().to(dtype)

    def merge_adapter(self, sign=1):
        self.head.weight.data.add_(sign * 1e-3)

    def unmerge_adapter(self):
        self.merge_adapter(-1)


def batches():
    inputs = torch.randn(6, 16, 4, generator=torch.Generator().manual_seed(0))
    return [(x, x.mean(1, keepdim=True)) for x in inputs]


def data():
    return torch.utils.data.TensorDataset(*batches()[0])


class ActorCritic(safetrain.Trainer):
    """The class for an example that shows only a method."""

    def build_model(self):
        model = Net()
        model.actor, model.critic = Net(), Net()
        return model

    def build_optimizers(self):
        parts = {name: getattr(self.model, name) for name in ("actor", "critic")}
        return {name: self.optimizer_for(part.parameters()) for name, part in parts.items()}

    def train_data(self):
        return data()

    def compute_loss(self, batch):
        return self.actor_loss(batch) + self.critic_loss(batch)

    def actor_loss(self, batch):
        return nn.functional.mse_loss(self.model.actor(batch[0]), batch[1])

    def critic_loss(self, batch):
        return nn.functional.mse_loss(self.model.critic(batch[0]), batch[1])


def _each(names, make):
    return dict.fromkeys(names.split(), make)


MAKERS = {
    **_each("model other encoder decoder resnet critic inception", lambda _: Net()),
    **_each("Llama AutoModelForCausalLM", lambda _: Net),
    **_each("x images state samples", lambda _: batches()[0][0]),
    **_each("y labels", lambda _: batches()[0][1]),
    **_each("clean_set noisy_set", lambda _: data()),
    **_each("name config", lambda _: None),
    "device": lambda _: "cpu",
    "loader": lambda _: batches(),
    "criterion": lambda _: nn.MSELoss(),
    "read": lambda _: torch.load,
    "examples": lambda g: [g["x"]],
    "validate": lambda g: lambda model: model(g["x"]),
    "hidden": lambda g: g["model"].layers(g["x"]),
    "loss": lambda g: g["criterion"](g["model"](g["x"]), g["y"]),
    "optimizer": lambda g: torch.optim.SGD(g["model"].parameters(), 0.05),
    "scheduler": lambda g: torch.optim.lr_scheduler.StepLR(g["optimizer"], 100),
    "scaler": lambda _: safetrain.GradScaler("cpu"),
    "precision": lambda g: safetrain.MixedPrecision(g["model"], g["optimizer"]),
    "half_model": lambda g: g["model"].half(),
    "half": lambda g: safetrain.to_half(g["model"], g["examples"]),
}


class Given(dict):
    """An example's globals. Each object is made when the example first uses it."""

    def __init__(self):
        super().__init__(IMPORTS, __name__=__name__)

    def __missing__(self, name):
        self[name] = MAKERS[name](self)
        return self[name]
