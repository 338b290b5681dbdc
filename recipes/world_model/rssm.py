"""The recurrent state-space model: a GRU vector and categorical latents."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .distributions import OneHot, one_hot
from .networks import head, mlp
from .settings import ModelSettings


class State(NamedTuple):
    """The paper's h and z. The latents are one-hot, and flattened into one axis."""

    recurrent: Tensor
    latent: Tensor

    @property
    def features(self) -> Tensor:
        return torch.cat(self, -1)

    @staticmethod
    def stack(states: Sequence["State"]) -> "State":
        return State(*(torch.stack(parts) for parts in zip(*states, strict=True)))


class BlockLinear(nn.Module):
    """A block-diagonal linear layer, on tensors of shape (blocks, batch, width)."""

    def __init__(self, blocks: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(blocks, inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(blocks, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class BlockGRUCell(nn.Module):
    """The published sizes' GRU, whose weights grow with the state's size over ``blocks``.

    The blocks exchange information through one narrow embedding of the whole state.
    """

    def __init__(self, inputs: int, size: int, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks
        width = size // blocks
        self.summary = mlp(size, inputs, 1)
        self.hidden = nn.Sequential(
            BlockLinear(blocks, width + 2 * inputs, width), nn.LayerNorm(width), nn.SiLU()
        )
        self.gates = BlockLinear(blocks, width, 3 * width)

    def forward(self, x: Tensor, recurrent: Tensor) -> Tensor:
        shared = torch.cat([x, self.summary(recurrent)], -1).expand(self.blocks, -1, -1)
        old = recurrent.unflatten(-1, (self.blocks, -1)).transpose(0, 1)
        reset, candidate, update = self.gates(self.hidden(torch.cat([old, shared], -1))).chunk(
            3, -1
        )
        new = torch.lerp(old, torch.tanh(reset.sigmoid() * candidate), torch.sigmoid(update - 1))
        return new.transpose(0, 1).flatten(1)


class RSSM(nn.Module):
    """Tracks the state from observations (the posterior), or predicts it without (the prior)."""

    def __init__(self, embedding: int, actions: int, sizes: ModelSettings) -> None:
        super().__init__()
        self.sizes = sizes
        latent = sizes.latents * sizes.classes
        self.feature_size = sizes.recurrent + latent
        self.input = mlp(latent + actions, sizes.units, 1)
        self.cell = (
            BlockGRUCell(sizes.units, sizes.recurrent, sizes.blocks)
            if sizes.blocks > 1
            else nn.GRUCell(sizes.units, sizes.recurrent)
        )
        self.prior = head(sizes.recurrent, sizes.units, 1, latent)
        self.posterior = head(sizes.recurrent + embedding, sizes.units, 1, latent)

    def initial(self, batch: int, device: torch.device) -> State:
        features = torch.zeros(batch, self.feature_size, device=device)
        return State(*features.tensor_split([self.sizes.recurrent], -1))

    def observe(
        self, state: State, embeddings: Tensor, actions: Tensor, is_first: Tensor
    ) -> tuple[State, Tensor]:
        """The posterior states of a sequence (time first), and their logits."""
        goes_on = ~is_first.unsqueeze(-1)
        states, logits = [], []
        for embedding, action, keep in zip(embeddings, actions * goes_on, goes_on, strict=True):
            recurrent = self._advance(State(state.recurrent * keep, state.latent * keep), action)
            logits.append(self.posterior(torch.cat([recurrent, embedding], -1)))
            state = State(recurrent, self._sample(logits[-1]))
            states.append(state)
        return State.stack(states), torch.stack(logits)

    def imagine(self, state: State, action: Tensor) -> State:
        """The state that the prior expects after ``action``."""
        recurrent = self._advance(state, action)
        return State(recurrent, self._sample(self.prior(recurrent)))

    def divergences(self, states: State, posterior: Tensor) -> tuple[Tensor, Tensor]:
        """KL(posterior, prior) twice: one trains the prior, the other the posterior."""
        prior = self.prior(states.recurrent)
        dynamics = self._latents(posterior.detach()).divergence(self._latents(prior))
        representation = self._latents(posterior).divergence(self._latents(prior.detach()))
        return dynamics.sum(-1), representation.sum(-1)

    def _advance(self, state: State, action: Tensor) -> Tensor:
        return self.cell(self.input(torch.cat([state.latent, action], -1)), state.recurrent)

    def _latents(self, logits: Tensor) -> OneHot:
        return one_hot(logits.unflatten(-1, (-1, self.sizes.classes)))

    def _sample(self, logits: Tensor) -> Tensor:
        return self._latents(logits).rsample().flatten(-2)
