"""The model of the committed export and precision state."""

import torch
from torch import nn


def loud():
    """Its first layer overflows fp16 on ``inputs``."""
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))


def inputs():
    return 3e5 * torch.arange(24.0).reshape(6, 4).sin()
