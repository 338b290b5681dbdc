"""The models that are timed. At full size the first two fill a large GPU, and the third cannot."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from networks import BasicBlock, Supervised, Workload, conv_norm
from torch import Tensor, nn


class Block(nn.Module):
    """GPT-2's."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        query, key, value = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, words: int, tokens: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words, bias=False))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(text) + self.positions)).flatten(0, 1)


def gpt(layers: int, width: int, heads: int, words: int, sequences: int, tokens: int) -> Workload:
    text = torch.randint(words, (sequences, tokens))
    model = Supervised(GPT(layers, width, heads, words, tokens), F.cross_entropy)
    return Workload(model, (text, text.roll(-1, 1).flatten()))


def resnet(repeats: int, width: int, images: int, side: int) -> Workload:
    """With two repeats, ResNet-18."""
    widths = [width] + [width * factor for factor in (1, 2, 4, 8) for _ in range(repeats)]
    stem = [*conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
    network = nn.Sequential(*stem, *map(BasicBlock, widths, widths[1:]), *head)
    network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    pixels = torch.randn(images, 3, side, side).contiguous(memory_format=torch.channels_last)
    return Workload(Supervised(network, F.cross_entropy), (pixels, torch.randint(1000, (images,))))


MODELS: dict[tuple[str, str], Callable[[], Workload]] = {
    ("gpt", "full"): lambda: gpt(8, 1536, 12, 16384, sequences=8, tokens=1024),
    ("resnet", "full"): lambda: resnet(2, 64, images=256, side=224),
    ("small", "full"): lambda: gpt(4, 128, 4, 256, sequences=8, tokens=64),
    ("gpt", "tiny"): lambda: gpt(2, 16, 2, 32, sequences=2, tokens=8),
    ("resnet", "tiny"): lambda: resnet(1, 2, images=8, side=32),
    ("small", "tiny"): lambda: gpt(1, 8, 1, 16, sequences=2, tokens=4),
}


def build(name: str, size: str) -> Workload:
    """The same weights and batch at every call."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        return MODELS[name, size]()
