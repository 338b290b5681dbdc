"""Models that are called only inside compiled functions. fp16 overflows in them."""

import contextlib
import json

import torch
from torch import nn


def train(block, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    criterion, x = nn.MSELoss(), torch.randn(16, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.02)

    @torch.compile(backend="aot_eager", **options)
    def loss_of(x):
        with block():
            return criterion(model(1e6 * x), x[:, :1].sin())

    for _ in range(5):
        optimizer.zero_grad()
        (loss := loss_of(x)).backward()
        optimizer.step()
    torch.compiler.reset()
    return loss.item()


plain, amp = contextlib.nullcontext, lambda: torch.autocast("cpu", torch.float16)
print(json.dumps([train(plain, fullgraph=True), train(plain), train(amp)]))
