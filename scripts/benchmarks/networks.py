"""The parts, in plain torch, from which the benchmarks build their models."""

from collections.abc import Callable
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    """A model that returns its loss, and a batch."""

    model: nn.Module
    batch: tuple[Tensor, ...]

    def to(self, device: str) -> "Workload":
        return Workload(self.model.to(device), tuple(each.to(device) for each in self.batch))


class Supervised(nn.Module):
    def __init__(self, network: nn.Module, criterion: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.network, self.criterion = network, criterion

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return self.criterion(self.network(x), target)


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *conv_norm(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            *conv_norm(outputs, outputs, 3, 1),
        )
        self.skip = nn.Sequential(*(conv_norm(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]
