"""The whole agent: one forward pass gives the loss of the world model, actor and critic."""

import torch
from torch import Tensor, nn

from .actor_critic import Actor, Critic, ReturnRange, lambda_returns
from .rssm import State
from .settings import AgentSettings, LossSettings, ModelSettings
from .spaces import Spaces, Steps
from .world_model import Metrics, WorldModel


class Agent(nn.Module):
    """DreamerV3. The losses of its three parts are added.

    Each trains its own part alone, but for the critic's on replayed steps, which also teaches the
    world model what matters for the return.
    """

    def __init__(
        self, spaces: Spaces, sizes: ModelSettings, weights: LossSettings, settings: AgentSettings
    ) -> None:
        super().__init__()
        self.settings = settings
        discount = settings.discount if settings.predict_discount else 1.0
        self.world_model = WorldModel(spaces, sizes, weights, discount)
        features = self.world_model.rssm.feature_size
        self.actor = Actor(features, spaces, sizes)
        self.critic = Critic(features, sizes)
        self.return_range = ReturnRange()
        self.acting = Acting()

    def forward(self, batch: Steps) -> tuple[Tensor, Metrics]:
        """The loss on a batch of sequences (time first), and its terms.

        If the batch starts from a ``state``, the terms hold each step's under the same key.
        """
        model_loss, metrics, states = self.world_model(batch)
        last = slice(-self.settings.imagine_last, None)
        starts = State(*(part[last].detach().flatten(0, 1) for part in states))
        behaviour_loss, terms, returns = self._behaviour(
            starts, batch["is_terminal"][last].flatten()
        )
        loss, metrics = model_loss + behaviour_loss, metrics | terms
        if self.settings.replay_critic:
            steps = {key: batch[key][last] for key in ("reward", "is_first", "is_terminal")}
            imagined = returns[0].view_as(steps["reward"])
            replayed = self.replay_critic_loss(states.features[last], steps, imagined)
            metrics["replay_critic_loss"] = replayed
            loss = loss + self.settings.replay_critic * replayed
        if "state" in batch:
            metrics["state"] = self.world_model.rssm.pack(states)
        return loss, metrics

    @torch.no_grad()
    def act(self, step: Steps, state: State | None, *, explore: bool) -> tuple[Tensor, State]:
        """The action for one step of each environment, and the state to pass in next time."""
        return self.acting(self, step, state, explore=explore)

    @torch.no_grad()
    def imagine(self, state: State) -> tuple[Tensor, Tensor]:
        """The features of ``horizon + 1`` states, and the actions sampled between them."""
        features, actions = [state.features], []
        for _ in range(self.settings.horizon):
            actions.append(self.actor.policy(features[-1]).rsample())
            state = self.world_model.rssm.imagine(state, actions[-1].clamp(-1, 1))
            features.append(state.features)
        return torch.stack(features), torch.stack(actions)

    def replay_critic_loss(self, features: Tensor, steps: Steps, imagined: Tensor) -> Tensor:
        """The critic's loss on real rewards, continued by the return ``imagined`` at each step."""
        # The step before a first one ends an episode. No return reaches across to the next.
        goes_on = torch.where(steps["is_first"][1:], 0.0, 1.0)
        with torch.no_grad():
            discounts = torch.where(steps["is_terminal"][1:], 0.0, self.settings.discount)
            # The last row's mix wraps around, and is of no account: both of its sides are equal.
            mix = self.settings.return_lambda * goes_on.roll(-1, 0)
            returns = lambda_returns(steps["reward"][1:], discounts, imagined[1:], mix)
            slow_values = self.critic.slow_value(features[:-1]).mean
        value = self.critic.value(features[:-1])
        return -(goes_on * (value.log_prob(returns) + value.log_prob(slow_values))).mean()

    def behaviour_loss(self, starts: State, is_terminal: Tensor) -> tuple[Tensor, Metrics]:
        """The actor's and the critic's loss on trajectories imagined from ``starts``."""
        return self._behaviour(starts, is_terminal)[:2]

    def _behaviour(self, starts: State, is_terminal: Tensor) -> tuple[Tensor, Metrics, Tensor]:
        features, actions = self.imagine(starts)
        before, after = features[:-1], features[1:]
        value = self.critic.value(before)
        with torch.no_grad():
            values = torch.cat([value.mean, self.critic.value(features[-1:]).mean])
            rewards = self.world_model.predict_reward(after).mean
            alive, discounts = self._continuation(features, is_terminal)
            returns = lambda_returns(rewards, discounts, values[1:], self.settings.return_lambda)
            advantages = (returns - values[:-1]) / self.return_range(returns)
            # A step counts by the discounted chance that the episode lasts until it.
            weights = torch.cat([alive[None], discounts[:-1]]).cumprod(0)
            slow_values = self.critic.slow_value(before).mean

        policy = self.actor.policy(before)
        entropy = policy.entropy()
        objective = policy.log_prob(actions) * advantages + self.settings.entropy * entropy
        actor_loss = -(weights * objective).mean()
        critic_loss = -(weights * (value.log_prob(returns) + value.log_prob(slow_values))).mean()
        metrics = {
            "actor_loss": actor_loss,
            "critic_loss": critic_loss,
            "entropy": entropy.mean(),
            "imagined_return": returns.mean(),
        }
        return actor_loss + critic_loss, metrics, returns

    def _continuation(self, features: Tensor, is_terminal: Tensor) -> tuple[Tensor, Tensor]:
        """The weight of each trajectory's start, and the discount of each later state."""
        if self.settings.predict_discount:
            discounts = self.world_model.predict_continuation(features).mean
            return discounts[0], discounts[1:]
        chances = self.world_model.predict_continuation(features[1:]).mean
        return torch.where(is_terminal, 0.0, 1.0), self.settings.discount * chances


class Acting(nn.Module):
    """A step of play as one module's call, so that evaluation checks it with one wait."""

    def forward(
        self, agent: Agent, step: Steps, state: State | None, *, explore: bool
    ) -> tuple[Tensor, State]:
        states, _ = agent.world_model.observe({key: row[None] for key, row in step.items()}, state)
        state = State(states.recurrent[0], states.latent[0])
        policy = agent.actor.policy(state.features)
        return (policy.rsample() if explore else policy.mode).clamp(-1, 1), state
