"""The models that the benchmarks train, each with a batch. Calling one gives its loss."""

from typing import Literal

import torch
import torch.nn.functional as F
from networks import BasicBlock, Supervised, Workload, conv_norm
from torch import Tensor, nn

from safetrain.recipes.super_resolution.models.edsr import EDSR
from safetrain.recipes.world_model.rssm import RSSM
from safetrain.recipes.world_model.settings import ModelSettings

# "tiny" leaves so little arithmetic that only the host's overhead counts.
Size = Literal["full", "tiny"]


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x.add(super().forward(x), alpha=0.01)


class ToFloat(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.float()


class Dynamics(nn.Module):
    """The RSSM's share of a Dreamer update: filter a sequence, and match prior to posterior."""

    def __init__(self, embedding: int, actions: int, sizes: ModelSettings) -> None:
        super().__init__()
        self.rssm = RSSM(embedding, actions, sizes)
        # Without these casts torch.amp on the CPU would compute the latents' KL in 16 bits.
        self.rssm.prior.append(ToFloat())
        self.rssm.posterior.append(ToFloat())
        self.decoder = nn.Linear(self.rssm.feature_size, embedding)

    def forward(self, embeddings: Tensor, actions: Tensor, is_first: Tensor) -> Tensor:
        start = self.rssm.initial(embeddings.shape[1], embeddings.device)
        states, logits = self.rssm.observe(start, embeddings, actions, is_first)
        dynamics, representation = self.rssm.divergences(states, logits)
        error = F.mse_loss(self.decoder(states.features), embeddings)
        return error + (dynamics + 0.1 * representation).mean()


def edsr(size: Size, depth: int) -> Workload:
    width, patches, side = (64, 4, 48) if size == "full" else (3, 1, 2)
    model = Supervised(EDSR(scale=2, width=width, blocks=8 * depth), F.l1_loss)
    return Workload(model, tuple(torch.rand(patches, 3, n * side, n * side) for n in (1, 2)))


def transformer(size: Size, depth: int) -> Workload:
    width, heads, sequences, tokens, words = (
        (384, 6, 8, 128, 1000) if size == "full" else (4, 1, 1, 2, 4)
    )
    layers = [
        nn.TransformerEncoderLayer(
            width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(3 * depth)
    ]
    head = [nn.LayerNorm(width), nn.Linear(width, words), nn.Flatten(0, 1)]
    model = Supervised(nn.Sequential(nn.Embedding(words, width), *layers, *head), F.cross_entropy)
    text = torch.randint(words, (sequences, tokens))
    return Workload(model, (text, text.roll(-1, 1).flatten()))


def resnet(size: Size, depth: int) -> Workload:
    width, images, side = (32, 32, 32) if size == "full" else (1, 2, 4)
    widths = [width] + [width * factor for factor in (1, 2, 4) for _ in range(2 * depth)]
    blocks = map(BasicBlock, widths, widths[1:])
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    network = nn.Sequential(*conv_norm(3, width, 3, 1), nn.ReLU(), *blocks, *head)
    batch = torch.randn(images, 3, side, side), torch.randint(10, (images,))
    return Workload(Supervised(network, F.cross_entropy), batch)


def rssm(size: Size, depth: int) -> Workload:
    """Its depth is the length of its sequences."""
    width, classes, sequences = (256, 16, 16) if size == "full" else (4, 2, 1)
    # One block makes the cell an nn.GRUCell. torch.amp cannot run the recipe's block GRU.
    sizes = ModelSettings(recurrent=width, blocks=1, latents=classes, classes=classes, units=width)
    steps = (16 if size == "full" else 4) * depth
    batch = torch.randn(steps, sequences, width), torch.randn(steps, sequences, 4)
    return Workload(Dynamics(width, 4, sizes), (*batch, torch.rand(steps, sequences) < 0.02))


WORKLOADS = {build.__name__: build for build in (edsr, transformer, resnet, rssm)}


def build(name: str, size: Size = "full", depth: int = 1, device: str = "cpu") -> Workload:
    """The same weights and batch at every call."""
    torch.manual_seed(0)
    return WORKLOADS[name](size, depth).to(device)


def linear_layers(count: int = 12) -> Workload:
    """Its weights outweigh its activations."""
    torch.manual_seed(0)
    layers = [nn.Linear(256, 256, bias=False) for _ in range(count)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight)  # So that the gradient neither fades nor grows.
    return Workload(Supervised(nn.Sequential(*layers), F.mse_loss), tuple(torch.randn(2, 4, 256)))


def small_modules(count: int) -> Workload:
    torch.manual_seed(0)
    blocks = (Residual(nn.Linear(8, 8), nn.Tanh()) for _ in range(count // 3))
    return Workload(Supervised(nn.Sequential(*blocks), F.mse_loss), tuple(torch.randn(2, 4, 8)))
