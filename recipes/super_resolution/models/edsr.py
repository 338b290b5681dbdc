"""EDSR (Lim et al., 2017). Modules are named as in the authors' checkpoints."""

from collections.abc import Sequence

from torch import Tensor, nn

from .base import DIV2K_MEAN, Upscaler, conv3x3, interpolating, silenced, subpixel

# The factors of the upsampler's stages, where there is not just one.
_STAGES = {1: (), 4: (2, 2), 8: (2, 2, 2)}


class Residual(nn.Module):
    """Adds ``res_scale`` times its layers' result to its input."""

    def __init__(self, *layers: nn.Module, res_scale: float = 1.0) -> None:
        super().__init__()
        self.body = nn.Sequential(*layers)
        self.res_scale = res_scale

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.body(x), alpha=self.res_scale)


class ResidualUpscaler(Upscaler):
    """EDSR's head, long skip and tail around any blocks."""

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        width: int,
        scale: int,
        pixel_range: float,
        mean: Sequence[float],
    ) -> None:
        super().__init__(scale, pixel_range, mean)
        factors = _STAGES.get(scale, (scale,))
        upsampler = [layer for factor in factors for layer in subpixel(width, width, factor)]
        self.head = nn.Sequential(interpolating(conv3x3(3, width), 3))
        self.body = nn.Sequential(*blocks, silenced(conv3x3(width, width), 3))
        self.tail = nn.Sequential(nn.Sequential(*upsampler), interpolating(conv3x3(width, 3), 3))

    def enlarge(self, x: Tensor) -> Tensor:
        x = self.head(x)
        return self.tail(x + self.body(x))


def conv_relu_conv(width: int) -> list[nn.Module]:
    return [conv3x3(width, width), nn.ReLU(inplace=True), conv3x3(width, width)]


class EDSR(ResidualUpscaler):
    """Residual blocks with no normalisation, which is why its activations can outgrow fp16."""

    def __init__(
        self,
        scale: int = 2,
        width: int = 64,
        blocks: int = 16,
        res_scale: float = 1.0,
        pixel_range: float = 255.0,
        mean: Sequence[float] = DIV2K_MEAN,
    ) -> None:
        body = [Residual(*conv_relu_conv(width), res_scale=res_scale) for _ in range(blocks)]
        super().__init__(body, width, scale, pixel_range, mean)
