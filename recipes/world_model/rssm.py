"""The recurrent state-space model: a GRU vector and categorical latents."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .distributions import OneHot, one_hot
from .layers import BlockLinear
from .networks import Design, design_of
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


class BlockGRUCell(nn.Module):
    """The published sizes' GRU, whose weights grow with the state's size over ``blocks``.

    The blocks exchange information through one narrow embedding of the whole state.
    """

    def __init__(self, inputs: int, size: int, blocks: int, design: Design | None = None) -> None:
        super().__init__()
        design = design or design_of(ModelSettings(recurrent=size, blocks=blocks, units=inputs))
        self.blocks, width = blocks, size // blocks
        self.summary = design.mlp(size, 1)
        mixing = design.block_linear(width + inputs + design.sizes.units, width)
        self.hidden = nn.Sequential(mixing, design.block_norm(width), nn.SiLU())
        self.gates: BlockLinear = design.block_linear(width, 3 * width)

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
        design = design_of(sizes)
        self.input, width = design.step_input(latent, actions)
        self.cell = (
            BlockGRUCell(width, sizes.recurrent, sizes.blocks, design)
            if sizes.blocks > 1
            else nn.GRUCell(width, sizes.recurrent)
        )
        self.prior = design.head(sizes.recurrent, design.prior_layers, latent)
        self.posterior = design.head(sizes.recurrent + embedding, 1, latent)

    def initial(self, batch: int, device: torch.device) -> State:
        features = torch.zeros(batch, self.feature_size, device=device)
        return State(*features.tensor_split([self.sizes.recurrent], -1))

    def pack(self, state: State) -> Tensor:
        """A state in one short vector for the replay buffer, with each latent as its class."""
        classes = state.latent.unflatten(-1, (-1, self.sizes.classes)).argmax(-1)
        # Times 1.0 they are fp32, and so is the result, whatever the precision of the state.
        return torch.cat([state.recurrent.detach(), classes * 1.0], -1)

    def unpack(self, packed: Tensor) -> State:
        recurrent, classes = packed.tensor_split([self.sizes.recurrent], -1)
        return State(recurrent, F.one_hot(classes.long(), self.sizes.classes).flatten(-2) * 1.0)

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
