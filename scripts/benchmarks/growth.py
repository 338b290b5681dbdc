"""How the host's time for a step grows with depth, with parts, and with what a model holds."""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

import safetrain

WARM_UP, ROUNDS = 12, 7


class Stack(nn.Module):
    def __init__(self, depth: int, pictures: object = ()) -> None:
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(depth))
        self.blocks, self.pictures = nn.ModuleList(blocks), pictures

    def encode(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return x

    def side_by_side(self, x: Tensor) -> Tensor:
        return torch.stack([block(x) for block in self.blocks])

    def forward(self, x: Tensor) -> Tensor:
        return self.encode(x)


def stepper(door: str, model: Stack, method: str) -> Callable[[], object]:
    x = torch.randn(4, 8)

    def loss() -> Tensor:
        return getattr(model, method)(x).square().mean()

    if door == "wrap":
        safetrain.wrap(model, audit_every=0)
        return lambda: loss().backward()
    precision = safetrain.MixedPrecision(model, audit_every=0)
    return lambda: precision.backward(loss)


def seconds(step: Callable[[], object]) -> float:
    times = []
    for _ in range(WARM_UP + ROUNDS):
        start = time.process_time()
        step()
        times.append(time.process_time() - start)
    return min(times[WARM_UP:])


def growth(door: str) -> dict[str, float]:
    """Each larger case's CPU time over the smaller one's. The work grows by 10, 10, 1 and 1."""
    tensors = [torch.zeros(3, 64, 64) for _ in range(1000)]
    arrays = [np.zeros((64, 64, 3), np.float32) for _ in range(1000)]
    cases = {
        "120 blocks behind a method, over 12": (Stack(120), Stack(12), "encode"),
        "400 parts one by one, over 40": (Stack(400), Stack(40), "side_by_side"),
        "1,000 tensors held, over none": (Stack(3, tensors), Stack(3), "__call__"),
        "1,000 arrays held, over none": (Stack(3, arrays), Stack(3), "__call__"),
    }
    return {
        name: seconds(stepper(door, large, method)) / seconds(stepper(door, small, method))
        for name, (large, small, method) in cases.items()
    }


if __name__ == "__main__":
    for each in ("wrap", "MixedPrecision"):
        for case, ratio in growth(each).items():
            print(f"{each}, {case}: {ratio:.1f}")
