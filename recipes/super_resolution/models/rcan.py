"""RCAN (Zhang et al., 2018). Modules are named as in the authors' checkpoints."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .base import DIV2K_MEAN, conv3x3
from .edsr import Residual, ResidualUpscaler, conv_relu_conv


class ChannelAttention(nn.Module):
    """Gates each channel on the channel means of the whole picture."""

    def __init__(self, width: int, reduction: int) -> None:
        super().__init__()
        self.avg_pool = nn.AdaptiveAvgPool2d(1)
        self.conv_du = nn.Sequential(
            nn.Conv2d(width, width // reduction, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width // reduction, width, 1),
            nn.Sigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.conv_du(self.avg_pool(x))


class RCAN(ResidualUpscaler):
    """Groups of residual blocks with channel attention; each group has its own skip."""

    def __init__(
        self,
        scale: int = 2,
        width: int = 64,
        groups: int = 10,
        blocks: int = 20,
        reduction: int = 16,
        pixel_range: float = 255.0,
        mean: Sequence[float] = DIV2K_MEAN,
    ) -> None:
        def block() -> Residual:
            return Residual(*conv_relu_conv(width), ChannelAttention(width, reduction))

        def group() -> Residual:
            return Residual(*(block() for _ in range(blocks)), conv3x3(width, width))

        super().__init__([group() for _ in range(groups)], width, scale, pixel_range, mean)

    def constants(self) -> dict[str, Tensor]:
        """The authors' mean shifts, which take and give RGB in 0-255."""
        identity, mean = torch.eye(3).to(self.mean)[..., None, None], self.mean.flatten()
        return {
            "sub_mean.weight": identity * (self.pixel_range / 255),
            "sub_mean.bias": -mean * self.pixel_range,
            "add_mean.weight": identity * (255 / self.pixel_range),
            "add_mean.bias": mean * 255,
        }
