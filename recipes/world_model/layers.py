"""The layer that both designs need and torch lacks."""

import torch
from torch import Tensor, nn


class BlockLinear(nn.Module):
    """A block-diagonal linear layer, on tensors of shape (blocks, batch, width)."""

    def __init__(self, blocks: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(blocks, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(blocks, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)
