"""A Trainer of your own: a 3-D U-Net in the manner of I2I-3D, with four supervised outputs.

python scripts/examples/unet3d.py trainer.max_steps=200 trainer.batch_size=2 width=8
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import safetrain


def stage(inputs: int, outputs: int) -> nn.Module:
    first, second = nn.Conv3d(inputs, outputs, 3, padding=1), nn.Conv3d(outputs, outputs, 3, 1, 1)
    return nn.Sequential(first, nn.GroupNorm(1, outputs), nn.ReLU(), second, nn.ReLU())


class UNet3d(nn.Module):
    """Fine to coarse, then coarse to fine, with a prediction at each of four resolutions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(4)]
        self.down = nn.ModuleList(stage(a, b) for a, b in pairwise([1, *widths]))
        self.up = nn.ModuleList(stage(a + b, b) for a, b in pairwise(widths[::-1]))
        self.heads = nn.ModuleList(nn.Conv3d(channels, 1, 1) for channels in widths[::-1])

    def forward(self, volume: Tensor) -> list[Tensor]:
        skips: list[Tensor] = []
        for down in self.down:
            skips.append(down(F.avg_pool3d(skips[-1], 2) if skips else volume))
        levels = [skips.pop()]
        for up in self.up:
            coarse = F.interpolate(levels[-1], scale_factor=2, mode="trilinear")
            levels.append(up(torch.cat([coarse, skips.pop()], dim=1)))
        return [head(level) for head, level in zip(self.heads, levels, strict=True)]


class Blobs(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Noisy volumes and their masks. The Trainer seeds each sample, so plain randn will do."""

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        field = F.interpolate(torch.randn(1, 1, 3, 3, 3), size=16, mode="trilinear")[0]
        mask = (field > 0.3).float()
        return mask + torch.randn_like(mask), mask


@dataclass
class UNetConfig(safetrain.Config):
    width: int = 8


class UNetTrainer(safetrain.Trainer):
    config: UNetConfig

    def build_model(self) -> nn.Module:
        return UNet3d(self.config.width)

    def train_data(self) -> Blobs:
        return Blobs()

    def eval_data(self) -> Blobs:
        return Blobs()

    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        volume, mask = batch
        outputs = self.model(volume)
        targets = [F.adaptive_avg_pool3d(mask, output.shape[2:]) for output in outputs]
        losses = torch.stack(list(map(F.binary_cross_entropy_with_logits, outputs, targets)))
        found, truth = outputs[-1] > 0, mask > 0
        return losses.sum(), {"dice": 2 * (found & truth).sum() / (found.sum() + truth.sum())}


if __name__ == "__main__":
    UNetTrainer.main()
