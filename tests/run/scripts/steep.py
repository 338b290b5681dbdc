"""A healthy model whose first gradients overflow at GradScaler's first scale."""

import contextlib
import sys

import torch
from torch import nn

AMP = sys.argv[1] == "amp"
model, x = nn.Linear(4, 1), torch.randn(8, 4)
optimizer, scaler = (
    torch.optim.SGD(model.parameters(), 0.05),
    torch.amp.GradScaler("cpu", enabled=AMP),
)
while True:
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16) if AMP else contextlib.nullcontext():
        loss = (model(x).float() - 6).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
