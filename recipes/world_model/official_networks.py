"""``model.design=official``: the layers of the authors' current code."""

import itertools
import math

import torch
from torch import Tensor, nn

from .distributions import LinearTwoHot
from .layers import BlockLinear
from .settings import ModelSettings

NORM_EPS = 1e-4
KERNEL = 5
# Multiples of ``model.channels`` after each halving of the image.
WIDTHS = (2, 3, 4, 4)
# The standard deviation of a unit normal that is cut off at two.
TRUNCATED_DEVIATION = 0.87963


class OfficialDesign:
    """RMS norms, pooled 5 x 5 convolutions, and observations that are not standardised."""

    prior_layers = 2
    standardises = False
    two_hot = LinearTwoHot

    def __init__(self, sizes: ModelSettings) -> None:
        self.sizes = sizes

    def mlp(self, inputs: int, layers: int) -> nn.Sequential:
        return _mlp(inputs, self.sizes.units, layers)

    def head(self, inputs: int, layers: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
        return self.mlp(inputs, layers).append(_linear(self.sizes.units, outputs, scale))

    def step_input(self, latent: int, actions: int) -> tuple[nn.Module, int]:
        """What embeds the latents and the action for the GRU, and the width that it gives."""
        return SideBySide((latent, actions), self.sizes.units), 2 * self.sizes.units

    def block_linear(self, inputs: int, outputs: int) -> BlockLinear:
        return _block_linear(self.sizes.blocks, inputs, outputs)

    def block_norm(self, width: int) -> nn.Module:
        return BlockNorm(self.sizes.blocks * width, NORM_EPS)

    def image_encoder(self, colours: int) -> "PoolingEncoder":
        return PoolingEncoder(colours, self.sizes)

    def image_decoder(self, colours: int) -> nn.Module:
        return UpsamplingDecoder(colours, self.sizes)


class SideBySide(nn.Module):
    """Embeds each part of its input on its own, so that a short part is not drowned out."""

    def __init__(self, widths: tuple[int, ...], units: int) -> None:
        super().__init__()
        self.widths = widths
        self.parts = nn.ModuleList(_mlp(width, units, 1) for width in widths)

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self.parts, x.split(self.widths, -1), strict=True)
        return torch.cat([embed(part) for embed, part in pairs], -1)


class BlockNorm(nn.RMSNorm):
    """One norm across all blocks of a tensor of shape (blocks, batch, width)."""

    def forward(self, x: Tensor) -> Tensor:
        whole = super().forward(x.transpose(0, 1).flatten(1))
        return whole.unflatten(1, (len(x), -1)).transpose(0, 1)


class ChannelNorm(nn.RMSNorm):
    """A norm across the channels of each pixel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class PoolingEncoder(nn.Module):
    """Convolutions and max pooling, over images with channels last and any leading axes."""

    def __init__(self, colours: int, sizes: ModelSettings) -> None:
        super().__init__()
        widths = [sizes.channels * multiple for multiple in WIDTHS]
        self.size = widths[-1] * _smallest_side(sizes) ** 2
        self.layers = nn.Sequential()
        for narrow, wide in itertools.pairwise([colours, *widths]):
            halving = [_convolution(narrow, wide), nn.MaxPool2d(2)]
            self.layers.extend([*halving, ChannelNorm(wide, NORM_EPS), nn.SiLU()])

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layers(images.flatten(0, -4).movedim(-1, 1))
        return maps.reshape(*images.shape[:-3], self.size)


class UpsamplingDecoder(nn.Module):
    """Each block of the GRU draws some channels of a small map, which convolutions enlarge."""

    def __init__(self, colours: int, sizes: ModelSettings) -> None:
        super().__init__()
        self.sizes = sizes
        widths, side = [sizes.channels * multiple for multiple in WIDTHS], _smallest_side(sizes)
        self.map_shape = (widths[-1], side, side)
        cells, blocks = math.prod(self.map_shape), sizes.blocks
        self.from_recurrent = _block_linear(blocks, sizes.recurrent // blocks, cells // blocks)
        self.from_latent = _mlp(sizes.latents * sizes.classes, 2 * sizes.units, 1)
        self.from_latent.append(_linear(2 * sizes.units, cells))
        self.layers = nn.Sequential()
        for wide, narrow in itertools.pairwise([*widths[::-1], colours]):
            doubling = [nn.Upsample(scale_factor=2), _convolution(wide, narrow)]
            self.layers.extend([ChannelNorm(wide, NORM_EPS), nn.SiLU(), *doubling])

    def forward(self, features: Tensor) -> Tensor:
        recurrent, latent = features.flatten(0, -2).tensor_split([self.sizes.recurrent], -1)
        blocks = recurrent.unflatten(-1, (self.sizes.blocks, -1)).transpose(0, 1)
        maps = self.from_recurrent(blocks).transpose(0, 1).flatten(1) + self.from_latent(latent)
        images = self.layers(maps.unflatten(-1, self.map_shape)).sigmoid() - 0.5
        return images.movedim(1, -1).unflatten(0, features.shape[:-1])


def _smallest_side(sizes: ModelSettings) -> int:
    return sizes.image_size // 2 ** len(WIDTHS)


def _mlp(inputs: int, units: int, layers: int) -> nn.Sequential:
    stack = nn.Sequential()
    for width in [inputs] + [units] * (layers - 1):
        stack.extend([_linear(width, units), nn.RMSNorm(units, NORM_EPS), nn.SiLU()])
    return stack


def _linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    _initialise(layer, inputs, scale)
    return layer


def _block_linear(blocks: int, inputs: int, outputs: int) -> BlockLinear:
    layer = BlockLinear(blocks, inputs, outputs)
    _initialise(layer, blocks * inputs)  # As the authors count it: the inputs of all blocks.
    return layer


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, KERNEL, padding=KERNEL // 2)
    _initialise(layer, inputs * KERNEL**2)
    return layer


@torch.no_grad()
def _initialise(layer: nn.Module, fan_in: int, scale: float = 1.0) -> None:
    weight = nn.init.trunc_normal_(layer.get_parameter("weight"), a=-2, b=2)
    weight.mul_(scale / (TRUNCATED_DEVIATION * fan_in**0.5))
    layer.get_parameter("bias").zero_()
