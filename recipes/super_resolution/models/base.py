"""What the three networks share: the pixel convention, the upsampler and the initialisation.

A new network starts as a plain interpolator: its first three channels carry the picture from input
to output, and the rest adds nothing yet. Training then spends no steps on learning to copy, which
is most of a short run. The layers are the published ones.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DIV2K_MEAN = (0.4488, 0.4371, 0.4040)


class Upscaler(nn.Module):
    """Maps RGB in 0-1 to RGB in 0-1, ``scale`` times as high and wide.

    The layers see ``(rgb - mean) * pixel_range``, the values that published weights expect.
    """

    mean: Tensor
    #: A crop is treated like the whole picture only if it starts at a multiple of this.
    alignment = 1

    def __init__(self, scale: int, pixel_range: float, mean: Sequence[float]) -> None:
        super().__init__()
        self.scale = scale
        self.pixel_range = pixel_range
        self.register_buffer("mean", torch.tensor(list(mean)).view(3, 1, 1), persistent=False)
        self.register_state_dict_post_hook(_add_constants)
        self.register_load_state_dict_pre_hook(_drop_constants)

    def forward(self, rgb: Tensor) -> Tensor:
        x = (rgb - self.mean) * self.pixel_range
        # Convolutions keep their input's layout, and this is the faster one.
        x = self.enlarge(x.contiguous(memory_format=torch.channels_last))
        return x / self.pixel_range + self.mean

    def enlarge(self, x: Tensor) -> Tensor:
        """The network itself, on centred pixels."""
        raise NotImplementedError

    def constants(self) -> dict[str, Tensor]:
        """Entries that spandrel needs in a state dict. Here they are saved, but never loaded."""
        return {}


def _add_constants(model: Upscaler, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    state.update({prefix + key: tensor for key, tensor in model.constants().items()})


def _drop_constants(model: Upscaler, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for key in model.constants():
        state.pop(prefix + key, None)


def conv3x3(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def interpolating(conv: nn.Conv2d, channels: int, factor: int = 1) -> nn.Conv2d:
    """Makes ``conv``, before PixelShuffle by ``factor``, interpolate its first ``channels``."""
    offset = (torch.arange(factor) + 0.5) / factor - 0.5
    # The parabola through three neighbours; at factor 1 it is the identity.
    taps = torch.stack([offset * (offset - 1) / 2, 1 - offset**2, offset * (offset + 1) / 2], dim=1)
    kernels = torch.einsum("ay,bx->abyx", taps, taps).flatten(0, 1)
    weight = silenced(conv, channels * factor**2).weight.detach().unflatten(0, (-1, factor**2))
    for channel in range(channels):
        weight[channel, :, channel] = kernels
    return conv


def silenced(conv: nn.Conv2d, channels: int) -> nn.Conv2d:
    """Makes ``conv`` write zeros to its first ``channels``."""
    for parameter in conv.parameters():
        nn.init.zeros_(parameter[:channels])
    return conv


def subpixel(inputs: int, outputs: int, factor: int) -> list[nn.Module]:
    """A convolution and PixelShuffle that make features ``factor`` times as high and wide."""
    conv = interpolating(conv3x3(inputs, outputs * factor**2), outputs, factor)
    return [conv, nn.PixelShuffle(factor)]


def pad_to_multiple(x: Tensor, size: int) -> Tensor:
    """Mirrors the bottom and right edges until both sides are multiples of ``size``."""
    height, width = x.shape[-2:]
    bottom, right = -height % size, -width % size
    can_mirror = bottom < height and right < width
    return F.pad(x, (0, right, 0, bottom), mode="reflect" if can_mirror else "replicate")
