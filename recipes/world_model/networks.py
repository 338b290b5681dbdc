"""The encoder and the decoder, and the default design of all networks' layers."""

import torch
from torch import Tensor, nn

from .distributions import TwoHot
from .layers import BlockLinear
from .official_networks import OfficialDesign
from .settings import ModelSettings
from .spaces import Spaces, Steps

# The side of the feature map at which the image encoder ends and the decoder starts.
SMALLEST_SIDE = 4


def mlp(inputs: int, units: int, layers: int) -> nn.Sequential:
    """Hidden layers, each linear, normalised and activated."""
    stack = nn.Sequential()
    for width in [inputs] + [units] * (layers - 1):
        stack.extend([nn.Linear(width, units), nn.LayerNorm(units), nn.SiLU()])
    return stack


def head(inputs: int, units: int, layers: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
    """An `mlp` and a linear output, whose initial weights are multiplied by ``scale``."""
    output = nn.Linear(units, outputs)
    nn.init.xavier_uniform_(output.weight, gain=scale)
    nn.init.zeros_(output.bias)
    return mlp(inputs, units, layers).append(output)


class ImageEncoder(nn.Module):
    """Strided convolutions over images with channels last and any leading axes."""

    def __init__(self, colours: int, sizes: ModelSettings) -> None:
        super().__init__()
        widths = _widths(sizes)
        self.size = widths[-1] * SMALLEST_SIDE**2
        self.layers = nn.Sequential()
        for narrow, wide in zip([colours, *widths], widths, strict=False):
            convolution = nn.Conv2d(narrow, wide, 4, stride=2, padding=1)
            self.layers.extend([convolution, nn.GroupNorm(1, wide), nn.SiLU()])

    def forward(self, images: Tensor) -> Tensor:
        maps = self.layers(images.flatten(0, -4).movedim(-1, 1))
        return maps.reshape(*images.shape[:-3], self.size)


class ImageDecoder(nn.Module):
    """The mirror image of `ImageEncoder`."""

    def __init__(self, features: int, colours: int, sizes: ModelSettings) -> None:
        super().__init__()
        widths = _widths(sizes)[::-1]
        self.layers = nn.Sequential(
            nn.Linear(features, widths[0] * SMALLEST_SIDE**2),
            nn.Unflatten(-1, (widths[0], SMALLEST_SIDE, SMALLEST_SIDE)),
        )
        for wide, narrow in zip(widths, [*widths[1:], colours], strict=True):
            convolution = nn.ConvTranspose2d(wide, narrow, 4, stride=2, padding=1)
            self.layers.extend([nn.GroupNorm(1, wide), nn.SiLU(), convolution])
        # Start near the mean image, so that the first updates are not spent on removing noise.
        nn.init.normal_(convolution.weight, std=0.01)
        nn.init.zeros_(convolution.get_parameter("bias"))

    def forward(self, features: Tensor) -> Tensor:
        images = self.layers(features.flatten(0, -2)).movedim(1, -1)
        return images.unflatten(0, features.shape[:-1])


class CompactDesign:
    """Layer norms, strided convolutions and standardised observations: small and quick."""

    prior_layers = 1
    standardises = True
    two_hot = TwoHot

    def __init__(self, sizes: ModelSettings) -> None:
        self.sizes = sizes

    def mlp(self, inputs: int, layers: int) -> nn.Sequential:
        return mlp(inputs, self.sizes.units, layers)

    def head(self, inputs: int, layers: int, outputs: int, scale: float = 1.0) -> nn.Sequential:
        return head(inputs, self.sizes.units, layers, outputs, scale)

    def step_input(self, latent: int, actions: int) -> tuple[nn.Module, int]:
        """What embeds the latents and the action for the GRU, and the width that it gives."""
        return self.mlp(latent + actions, 1), self.sizes.units

    def block_linear(self, inputs: int, outputs: int) -> BlockLinear:
        return BlockLinear(self.sizes.blocks, inputs, outputs)

    def block_norm(self, width: int) -> nn.Module:
        return nn.LayerNorm(width)

    def image_encoder(self, colours: int) -> ImageEncoder:
        return ImageEncoder(colours, self.sizes)

    def image_decoder(self, colours: int) -> nn.Module:
        sizes = self.sizes
        return ImageDecoder(sizes.recurrent + sizes.latents * sizes.classes, colours, sizes)


Design = CompactDesign | OfficialDesign


def design_of(sizes: ModelSettings) -> Design:
    """What builds the layers of ``model.design``."""
    return OfficialDesign(sizes) if sizes.design == "official" else CompactDesign(sizes)


class Encoder(nn.Module):
    """Embeds the image and the vector of an observation, whichever the task has."""

    def __init__(self, spaces: Spaces, sizes: ModelSettings) -> None:
        super().__init__()
        design, self.size = design_of(sizes), 0
        self.parts = nn.ModuleDict()
        if spaces.image_channels:
            self.parts["image"] = image = design.image_encoder(spaces.image_channels)
            self.size += image.size
        if spaces.vector_size:
            self.parts["vector"] = design.mlp(spaces.vector_size, sizes.layers)
            self.size += sizes.units

    def forward(self, observation: Steps) -> Tensor:
        return torch.cat([part(observation[key]) for key, part in self.parts.items()], -1)


class Decoder(nn.Module):
    """Predicts what `Encoder` reads."""

    def __init__(self, features: int, spaces: Spaces, sizes: ModelSettings) -> None:
        super().__init__()
        design = design_of(sizes)
        self.parts = nn.ModuleDict()
        if spaces.image_channels:
            self.parts["image"] = design.image_decoder(spaces.image_channels)
        if spaces.vector_size:
            self.parts["vector"] = design.head(features, sizes.layers, spaces.vector_size)

    def forward(self, features: Tensor) -> Steps:
        return {key: part(features) for key, part in self.parts.items()}


def _widths(sizes: ModelSettings) -> list[int]:
    """Channels after each halving of the image."""
    halvings = (sizes.image_size // SMALLEST_SIDE).bit_length() - 1
    return [sizes.channels * 2**stage for stage in range(halvings)]
