"""The world model: it learns from replayed sequences to predict what an action leads to."""

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli

from .distributions import TwoHot
from .networks import Decoder, Encoder, design_of
from .rssm import RSSM, State
from .scaling import ObservationScale
from .settings import LossSettings, ModelSettings
from .spaces import Spaces, Steps

Metrics = dict[str, Tensor]


class WorldModel(nn.Module):
    """An encoder, the RSSM, and heads for the observation, the reward and continuation.

    The continuation head learns ``discount`` times the chance that the episode goes on.
    """

    def __init__(
        self, spaces: Spaces, sizes: ModelSettings, weights: LossSettings, discount: float = 1.0
    ) -> None:
        super().__init__()
        design = design_of(sizes)
        self.weights, self.discount, self.two_hot = weights, discount, design.two_hot
        self.scale = ObservationScale(spaces, sizes.image_size, running=design.standardises)
        self.encoder = Encoder(spaces, sizes)
        self.rssm = RSSM(self.encoder.size, spaces.action_size, sizes)
        features = self.rssm.feature_size
        self.decoder = Decoder(features, spaces, sizes)
        # A zero output keeps the first, random reward predictions from misleading the critic.
        self.reward = design.head(features, 1, sizes.bins, scale=0.0)
        self.continuation = design.head(features, 1, 1)

    def forward(self, batch: Steps) -> tuple[Tensor, Metrics, State]:
        """The loss on a batch of sequences (time first), its terms, and the posterior states."""
        if self.training:
            self.scale.update(batch)
        start = self.rssm.unpack(batch["state"]) if "state" in batch else None
        states, posterior = self.observe(batch, start)
        features, targets = states.features, self.scale(batch)
        losses = {
            key: (prediction - targets[key]).square().flatten(2).sum(-1)
            for key, prediction in self.decoder(features).items()
        }
        losses["reward"] = -self.predict_reward(features).log_prob(batch["reward"])
        continues = torch.where(batch["is_terminal"], 0.0, self.discount)
        losses["continuation"] = -self.predict_continuation(features).log_prob(continues)
        dynamics, representation = self.rssm.divergences(states, posterior)
        losses["dynamics"] = dynamics.clamp(min=self.weights.free_nats)
        losses["representation"] = representation.clamp(min=self.weights.free_nats)

        means = {name: loss.mean() for name, loss in losses.items()}
        total = torch.stack([getattr(self.weights, name) * mean for name, mean in means.items()])
        return total.sum(), {f"{name}_loss": mean for name, mean in means.items()}, states

    def observe(self, steps: Steps, state: State | None = None) -> tuple[State, Tensor]:
        """The posterior states of sequences that follow ``state``, and their logits."""
        is_first = steps["is_first"]
        if state is None:
            state = self.rssm.initial(is_first.shape[1], is_first.device)
        return self.rssm.observe(state, self.encoder(self.scale(steps)), steps["action"], is_first)

    def open_loop(self, steps: Steps, context: int) -> Steps:
        """The observations after the first ``context``, predicted from the actions alone."""
        seen, _ = self.observe({key: value[:context] for key, value in steps.items()})
        states = [State(seen.recurrent[-1], seen.latent[-1])]
        for action in steps["action"][context:]:
            states.append(self.rssm.imagine(states[-1], action))
        return self.scale.inverse(self.decoder(State.stack(states[1:]).features))

    def predict_reward(self, features: Tensor) -> TwoHot:
        return self.two_hot(self.reward(features))

    def predict_continuation(self, features: Tensor) -> Bernoulli:
        return Bernoulli(logits=self.continuation(features).squeeze(-1), validate_args=False)
