"""Models that build a rotary table in their own dtype. Those whose names say so spoil it."""

import json

import torch
from torch import nn

POSITIONS, FREQUENCIES = torch.arange(4096.0), 1000 ** -(torch.arange(8) / 8)


class SpoiltFrequencies(nn.Linear):
    def __init__(self, dtype):
        super().__init__(8, 1, dtype=dtype)
        self.inv_freq = FREQUENCIES.to(dtype)

    def forward(self):
        angles = torch.outer(POSITIONS, self.inv_freq.float())
        return super().forward(angles.sin().to(self.weight.dtype))


class Cached(nn.Linear):
    def forward(self):
        return super().forward(self.table)


class SpoiltCache(Cached):
    def __init__(self, dtype):
        super().__init__(8, 1, dtype=dtype)
        self.table = torch.outer(POSITIONS.to(dtype), FREQUENCIES.to(dtype)).sin()


class RoundedAfterwards(Cached):
    def __init__(self, dtype):
        super().__init__(8, 1, dtype=dtype)
        self.register_buffer("mask", torch.ones(5, dtype=dtype))
        self.table = torch.outer(POSITIONS, FREQUENCIES).sin().to(dtype)


class Short(Cached):
    def __init__(self, dtype):
        super().__init__(8, 1, dtype=dtype)
        self.table = torch.outer(POSITIONS[:8].to(dtype), FREQUENCIES.to(dtype)).sin()


torch.manual_seed(0)
errors = {}
for kind in (SpoiltFrequencies, SpoiltCache, RoundedAfterwards, Short):
    exact, rounded = kind(torch.float32), kind(torch.bfloat16)
    exact.load_state_dict(rounded.state_dict())
    errors[kind.__name__] = ((rounded() - exact()).norm() / exact().norm()).item()
torch.ones(2).half().to_sparse().sin(), torch.ones(2, device="meta").half().cos()
torch.optim.SGD(exact.parameters()).step()
assert "BackendSelect" not in torch._C._dispatch_dump("aten::sin")  # It costs nothing any more.
print(json.dumps(errors))
