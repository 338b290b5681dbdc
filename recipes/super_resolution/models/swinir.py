"""The lightweight SwinIR (Liang et al., 2021). Modules are named as in the authors' checkpoints.

Features are (batch, height, width, channels) everywhere but in the convolutions.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import DIV2K_MEAN, Upscaler, conv3x3, interpolating, pad_to_multiple, silenced, subpixel

_MASKED = -100.0  # The authors' value, which published weights were trained with.
# CUDA's fused attention takes a bias only if its rows are contiguous, and the head size is a
# multiple of this. The published size is 10. A CPU takes any size, and would only be slowed.
_HEAD_MULTIPLE = {"cuda": 8}


def _to_windows(x: Tensor, size: int) -> Tensor:
    """(batch, height, width, channels) to (batch * windows, size * size, channels)."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // size, size, width // size, size, channels)
    return x.transpose(2, 3).reshape(-1, size * size, channels)


def _from_windows(windows: Tensor, shape: torch.Size, size: int) -> Tensor:
    batch, height, width, channels = shape
    x = windows.reshape(batch, height // size, width // size, size, size, channels)
    return x.transpose(2, 3).reshape(shape)


def _wrapped_pairs(x: Tensor, size: int, shift: int) -> Tensor:
    """Marks, in each window of ``x``, the pixel pairs that the roll brought from opposite edges."""
    batch, height, width, _ = x.shape
    rows = torch.arange(height, device=x.device) >= height - shift
    columns = torch.arange(width, device=x.device) >= width - shift
    region = (2 * rows[:, None] + columns).expand(batch, height, width)
    windows = _to_windows(region[..., None], size)
    return (windows != windows.transpose(1, 2))[:, None]


class WindowAttention(nn.Module):
    """Self-attention inside square windows, moved by ``shift``, with a relative position bias."""

    offsets: Tensor

    def __init__(self, width: int, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.heads, self.window, self.shift = heads, window, shift
        span = 2 * window - 1
        self.relative_position_bias_table = nn.Parameter(torch.empty(span**2, heads))
        nn.init.trunc_normal_(self.relative_position_bias_table, std=0.02)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        position = (torch.arange(window)[:, None] * span + torch.arange(window)).flatten()
        offsets = position[:, None] - position + span**2 // 2
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        bias = F.embedding(self.offsets, self.relative_position_bias_table)
        bias = bias.permute(2, 0, 1).contiguous()[None]
        if not self.shift:
            return self._attend(x, bias)
        bias = torch.where(_wrapped_pairs(x, self.window, self.shift), bias + _MASKED, bias)
        x = self._attend(x.roll((-self.shift, -self.shift), (1, 2)), bias)
        return x.roll((self.shift, self.shift), (1, 2))

    def _attend(self, x: Tensor, bias: Tensor) -> Tensor:
        qkv = self.qkv(_to_windows(x, self.window)).unflatten(-1, (3, self.heads, -1))
        size = qkv.shape[-1]
        if zeros := -size % _HEAD_MULTIPLE.get(x.device.type, 1):  # They add nothing to a score.
            qkv = F.pad(qkv, (0, zeros))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, bias, scale=1 / math.sqrt(size))
        mixed = mixed[..., :size].transpose(1, 2).flatten(2)
        return _from_windows(self.proj(mixed), x.shape, self.window)


class SwinLayer(nn.Module):
    def __init__(self, width: int, heads: int, window: int, shift: int, mlp_ratio: int) -> None:
        super().__init__()
        hidden = width * mlp_ratio
        self.norm1 = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, window, shift)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = _named(fc1=nn.Linear(width, hidden), act=nn.GELU(), fc2=nn.Linear(hidden, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class SwinGroup(nn.Module):
    """Swin layers and one convolution, with a skip around them."""

    def __init__(self, layers: Sequence[SwinLayer], width: int) -> None:
        super().__init__()
        self.residual_group = _named(blocks=nn.Sequential(*layers))
        self.conv = conv3x3(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(self.residual_group(x).movedim(-1, 1)).movedim(1, -1)


class SwinIR(Upscaler):
    def __init__(
        self,
        scale: int = 2,
        width: int = 60,
        groups: int = 4,
        blocks: int = 6,
        heads: int = 6,
        window: int = 8,
        mlp_ratio: int = 2,
        pixel_range: float = 1.0,
        mean: Sequence[float] = DIV2K_MEAN,
    ) -> None:
        super().__init__(scale, pixel_range, mean)
        self.alignment = window
        shifts = [window // 2 * (index % 2) for index in range(blocks)]

        def group() -> SwinGroup:
            return SwinGroup([SwinLayer(width, heads, window, s, mlp_ratio) for s in shifts], width)

        self.conv_first = interpolating(conv3x3(3, width), 3)
        self.patch_embed = _named(norm=nn.LayerNorm(width))
        self.layers = nn.Sequential(*(group() for _ in range(groups)))
        self.norm = nn.LayerNorm(width)
        self.conv_after_body = silenced(conv3x3(width, width), 3)
        self.upsample = nn.Sequential(*subpixel(width, 3, scale))
        self.apply(_initialise_linear)

    def enlarge(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        x = self.conv_first(pad_to_multiple(x, self.alignment))
        deep = self.norm(self.layers(self.patch_embed(x.movedim(1, -1))))
        x = self.upsample(x + self.conv_after_body(deep.movedim(-1, 1)))
        return x[..., : height * self.scale, : width * self.scale]

    def constants(self) -> dict[str, Tensor]:
        """The authors' index, and their mask for a picture of two windows by two."""
        picture = self.mean.new_empty(1, 2 * self.alignment, 2 * self.alignment, 0)
        entries = {}
        for name, layer in self.named_modules():
            if isinstance(layer, SwinLayer):
                entries[f"{name}.attn.relative_position_index"] = layer.attn.offsets.clone()
                if layer.attn.shift:
                    wrapped = _wrapped_pairs(picture, layer.attn.window, layer.attn.shift)
                    entries[f"{name}.attn_mask"] = torch.where(wrapped[:, 0], _MASKED, 0.0)
        return entries


def _named(**modules: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(modules))


def _initialise_linear(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        nn.init.zeros_(module.bias)
