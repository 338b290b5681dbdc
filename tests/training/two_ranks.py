"""Scenarios for ``test_distributed``. Two ranks run them all in one launch, as starting is slow."""

import math
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from safetrain.errors import ConfigError, DivergenceError, Interrupted
from safetrain.training.checkpoints import shards
from tests.training import toy
from tests.training.toy import Points, Toy

COMMON = (
    "trainer.device=cpu",
    "dropout=0",
    "samples=32",
    "optimizer=sgd",
    "trainer.max_steps=6",
    "trainer.clip_grad_norm=0.5",
    "trainer.checkpoint_every=3",
)


class WithOutlier(Points):
    """One sample is special, so in its batch one rank alone has it."""

    def __init__(self, size, factor):
        super().__init__(size, noise=0.05)
        self.factor = factor

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.factor if index == 5 else x, y


class Overflows(Toy):
    def build_model(self):
        model = super().build_model()
        model.insert(1, nn.LayerNorm(self.config.width))
        return model

    def train_data(self):
        return WithOutlier(self.config.samples, 1e6)


class BadSample(Toy):
    def train_data(self):
        return WithOutlier(self.config.samples, math.nan)

    def compute_loss(self, batch):  # A NaN makes this raise, and on one rank only.
        return -torch.distributions.Normal(self.model(batch[0]), 1.0).log_prob(batch[1]).mean()


class BadEnding(Toy):
    """The data's last sample is bad, in the batch that would have completed an accumulation."""

    def train_data(self):
        x = Points(48).inputs
        y = x[:, :1].clone()
        x[-1] = math.nan
        return DataLoader(TensorDataset(x, y), self.config.trainer.batch_size)


class CleanEnding(BadEnding):
    def train_data(self):
        clean = TensorDataset(*super().train_data().dataset[:40])
        return DataLoader(clean, self.config.trainer.batch_size)


class BadEndingOwnStep(BadEnding):
    def training_step(self, batch):
        return super().training_step(batch)


class Parts(Toy):
    """Calls submodules; has a scalar, an unused layer, and a parameter outside the model."""

    def build_model(self):
        model = nn.ModuleDict({"net": super().build_model(), "unused": nn.Linear(1, 1)})
        model.gain = nn.Parameter(torch.ones(()))
        self.shift = torch.zeros(1, requires_grad=True)
        return model

    def build_optimizers(self):
        return torch.optim.SGD([*self.model.parameters(), self.shift], 0.05, 0.9, weight_decay=0.1)

    def compute_loss(self, batch):
        x, y = batch
        for layer in self.model.net:
            x = layer(x)
        return F.mse_loss(self.model.gain * x + self.shift, y)


class TwoOptimizers(Toy):
    """One loss through ``optimize``, and one through ``self.precision`` itself."""

    def build_optimizers(self):
        return [
            torch.optim.SGD(part.parameters(), 0.05) for part in (self.model[:2], self.model[2:])
        ]

    def training_step(self, batch):
        first, second = self.optimizers.values()
        loss, _ = self.optimize(lambda: self.compute_loss(batch), first)
        self.precision.backward(lambda: F.l1_loss(self.model(batch[0]), batch[1]))
        self.precision.step(second)
        self.model.zero_grad()
        return {"loss": loss}


class TwoSets(Toy):
    """Stopped by one rank alone."""

    def eval_data(self):
        return {"all": Points(11), "few": Points(3)}

    def after_update(self, optimizer):
        if (self.rank, self.step) == (self.world_size - 1, 4):
            self.stop()


ENDING = ("trainer.accumulate=3", "trainer.max_epochs=1", "precision=fp32")
# Each is compared with one rank that has twice the batch.
SCENARIOS = {
    "fp32": (Toy, "precision=fp32"),
    "overflow": (Overflows,),
    "overflow-accumulated": (Overflows, "trainer.accumulate=2"),
    "bad-sample": (BadSample, "trainer.accumulate=2"),
    "bad-ending": (BadEnding, *ENDING),
    "bad-ending-own-step": (BadEndingOwnStep, *ENDING),
    "sets-and-stop": (TwoSets, "precision=fp32", "trainer.ema=0.6"),
    "patience": (Toy, "trainer.patience=2", "trainer.eval_every=1", "trainer.monitor_mode=max"),
    "parts": (Parts,),
    "two-optimizers": (TwoOptimizers,),
}
STRATEGIES = ("ddp", "fsdp")


class Noisy(Toy):
    """Dropout and running statistics, which differ between ranks. It has SIGTERM on one of them."""

    def build_model(self):
        return nn.Sequential(nn.BatchNorm1d(4), *super().build_model())

    def training_step(self, batch):
        if (self.config.note, self.rank, self.step) == ("stop", 1, 2):
            signal.raise_signal(signal.SIGTERM)
        return super().training_step(batch)


class Shard:
    """Data with a state of its own, which runs the model as an agent does."""

    def __init__(self, model, length):
        self.model, self.length, self.position = model, length, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            x = torch.full((2, 4), self.position / self.length)
            yield x, self.model(x).detach() + 1
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Uneven(Toy):
    def train_data(self):
        return Shard(self.model, length=(7, 3)[self.rank])

    def after_update(self, optimizer):
        if (self.config.note, self.step) == ("stop", 1):
            signal.raise_signal(signal.SIGTERM)


def assert_ranks_agree(trainer):
    state = {name: shards.whole(value) for name, value in trainer.model.state_dict().items()}
    both = [None, None]
    dist.all_gather_object(both, (state, trainer.precision.promoted, trainer.precision.loss_scale))
    torch.testing.assert_close(both[0][0], both[1][0], rtol=0, atol=0)
    assert both[0][1:] == both[1][1:]


def run_all(root, strategy):
    choice = f"trainer.strategy={strategy}"
    for name, (cls, *settings) in SCENARIOS.items():
        assert_ranks_agree(toy.fit(cls, root / name, *COMMON, *settings, choice))

    settings = ("trainer.max_steps=7", "trainer.ema=0.6", choice)
    settings += ("optimizer._target_=torch.optim.RMSprop",)
    assert_ranks_agree(toy.fit(Noisy, root / "whole", *settings))
    with pytest.raises(ConfigError, match=r"gives loss, mae\. Step 1 is saved"):
        toy.fit(Noisy, root / "stopped", *settings, "trainer.monitor=val_loss", "note=stop")
    with pytest.raises(Interrupted, match="saved step 3"):
        toy.resume(Noisy, root / "stopped", "trainer.monitor=loss")
    toy.resume(Noisy, root / "stopped")

    uneven = ("trainer.max_epochs=2", "trainer.accumulate=2", "scheduler=linear", choice)
    assert_ranks_agree(toy.fit(Uneven, root / "uneven", *uneven))
    with pytest.raises(Interrupted, match="saved step 2"):
        toy.fit(Uneven, root / "uneven-stopped", *uneven, "note=stop")
    toy.resume(Uneven, root / "uneven-stopped", "note=''")

    toy.resume(Toy, root.parent / f"from-one-rank-{strategy}", choice, "trainer.batch_size=4")
    with pytest.raises(DivergenceError):
        toy.fit(BadSample, root / "diverged", *COMMON, choice, "precision.max_bad_steps=1")


class Dies(Toy):
    def compute_loss(self, batch):
        if (self.rank, self.step) == (1, 4):
            signal.raise_signal(signal.SIGKILL)
        return super().compute_loss(batch)


class Unaveraged(Toy):
    def training_step(self, batch):
        self.compute_loss(batch)[0].backward()
        self.optimizers["main"].step()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    toy.leave_out_charts(pytest.MonkeyPatch())
    for each in STRATEGIES:
        run_all(folder / each, each)
    with pytest.raises(ConfigError, match="this rank's gradient alone"):
        toy.fit(Unaveraged, folder / "unaveraged")
    # Last, as it ends the job.
    dist.barrier()
    sys.argv[1:] = [*toy.BASE, *COMMON, "precision=fp32", f"output_dir={folder / 'dies'}"]
    sys.argv.append("trainer_class=tests.training.two_ranks.Dies")
    runpy.run_module("safetrain", run_name="__main__")
