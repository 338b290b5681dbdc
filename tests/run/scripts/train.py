"""An endless fp32 loop that keeps checkpoints. fp16 overflows in it with --overflow."""

import itertools
import os
import sys
from pathlib import Path

import torch
from torch import nn


def train(rank=None):
    senses = nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32))
    model = nn.Sequential()
    model.add_module("senses", senses)
    model.add_module("body", nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1)))
    if Path("last.pt").exists():
        model.load_state_dict(torch.load("last.pt"))
    if rank is not None:
        store = f"file://{Path('store').absolute()}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        model = nn.parallel.DistributedDataParallel(model)
    with torch.autocast("cpu", enabled=False):
        nn.Linear(64, 64)(torch.ones(64, 64))  # A probe, which counts in no run's share.
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    gain = 1e6 if "--overflow" in sys.argv else 1
    for _ in range(8) if "--ends" in sys.argv else itertools.count():
        optimizer.zero_grad()
        for x in torch.randn(2, 32, 4):
            output = model(gain * x)
            if "--crash" in sys.argv and not output.isfinite().all():
                raise ValueError("<b>NaN</b>")
            ((output - x[:, :1]).square().mean() / 2).backward()
        optimizer.step()
        if rank is None:
            torch.save(model.state_dict(), "best.pt")
            torch.save(model.state_dict(), "partial.pt")
            os.replace("partial.pt", "last.pt")
    if rank is not None:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2) if "--spawn" in sys.argv else train()
