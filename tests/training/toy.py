"""Small Trainers, and helpers, that the tests share. The version-1 fixture is a run of ``Toy``."""

import json
import os
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import safetrain


class Points(torch.utils.data.Dataset):
    """A regression task. Its augmentation draws from all three global random streams."""

    def __init__(self, size, noise=0.0):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        x = self.inputs[index]
        jitter = torch.randn(4) + np.random.rand() + random.random()
        return x + self.noise * jitter, x[:2].sum(0, keepdim=True).sin()


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.linear, self.dropout = nn.Linear(width, width), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(x).tanh())


@dataclass
class ToyConfig(safetrain.Config):
    width: int = 8
    samples: int = 20
    dropout: float = 0.1
    note: str = ""


class Toy(safetrain.Trainer):
    config: ToyConfig
    resumable_keys = ("note",)

    def build_model(self):
        width, dropout = self.config.width, self.config.dropout
        blocks = (Block(width, dropout) for _ in range(2))
        return nn.Sequential(nn.Linear(4, width), *blocks, nn.Linear(width, 1))

    def train_data(self):
        return Points(self.config.samples, noise=0.05)

    def eval_data(self):
        return Points(11)

    def compute_loss(self, batch):
        x, y = batch
        prediction = self.model(x)
        return F.mse_loss(prediction, y), {"mae": F.l1_loss(prediction, y)}


# On the CPU even where there is a GPU, since the tests compare with plain loops there.
# A task that is compared with such a run needs it too: `checkpoint=` takes this machine's device.
CPU = "trainer.device=cpu"
BASE = ("trainer.batch_size=4", "trainer.progress=false", "optimizer.lr=0.01", CPU)


def make(cls, folder, *overrides):
    return cls(safetrain.load_config(*BASE, f"output_dir={folder}", *overrides))


def fit(cls, folder, *overrides):
    trainer = make(cls, folder, *overrides)
    trainer.fit()
    return trainer


def resume(cls, folder, *overrides):
    trainer = cls(safetrain.load_config(f"resume={folder}", *overrides))
    trainer.fit()
    return trainer


def leave_out_charts(monkeypatch):
    """Drawing them is most of a tiny run's time. The rest of the report is still made."""
    for name in ("lines", "timeline"):
        monkeypatch.setattr(f"safetrain.report.charts.{name}", lambda *_, **__: None)
    blank = Image.new("RGB", (1, 1))
    monkeypatch.setattr("safetrain.recipes.world_model.pictures._vector_charts", lambda *_: blank)


def torchrun(*arguments):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.run(
        [*command, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "GLOO_SOCKET_IFNAME": interface, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )


def rows(folder, kind=None):
    every = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [row for row in every if kind in (None, row["kind"])]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob("step-*"))


def checkpoint(folder, step):
    return folder / "checkpoints" / f"step-{step:08d}"


def killed_after(run, step, copy):
    """A copy of a finished run, as if it had been killed some time after saving ``step``."""
    shutil.copytree(run, copy)
    for later in saved_steps(copy):
        if later > step:
            shutil.rmtree(checkpoint(copy, later))
    for name in ("model.safetensors", "summary.json"):
        (copy / name).unlink()
    return copy


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_run(folder, reference):
    torch.testing.assert_close(weights(folder), weights(reference), rtol=0, atol=0)
    assert rows(folder) == rows(reference)
    assert summary(folder) == summary(reference)
