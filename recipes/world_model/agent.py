"""The whole agent: one forward pass gives the loss of the world model, actor and critic."""

import torch
from torch import Tensor, nn

from .actor_critic import Actor, Critic, ReturnRange, lambda_returns
from .rssm import State
from .settings import AgentSettings, LossSettings, ModelSettings
from .spaces import Spaces, Steps
from .world_model import Metrics, WorldModel


class Agent(nn.Module):
    """DreamerV3. No gradient crosses between its three parts, so their losses can be added."""

    def __init__(
        self, spaces: Spaces, sizes: ModelSettings, weights: LossSettings, settings: AgentSettings
    ) -> None:
        super().__init__()
        self.settings = settings
        self.world_model = WorldModel(spaces, sizes, weights)
        features = self.world_model.rssm.feature_size
        self.actor = Actor(features, spaces, sizes)
        self.critic = Critic(features, sizes)
        self.return_range = ReturnRange()

    def forward(self, batch: Steps) -> tuple[Tensor, Metrics]:
        """The loss on a batch of sequences (time first), and its terms."""
        model_loss, model_metrics, states = self.world_model(batch)
        last = slice(-self.settings.imagine_last, None)
        starts = State(*(part[last].detach().flatten(0, 1) for part in states))
        behaviour_loss, metrics = self.behaviour_loss(starts, batch["is_terminal"][last].flatten())
        return model_loss + behaviour_loss, model_metrics | metrics

    @torch.no_grad()
    def act(self, step: Steps, state: State | None, *, explore: bool) -> tuple[Tensor, State]:
        """The action for one step of each environment, and the state to pass in next time."""
        states, _ = self.world_model.observe({key: row[None] for key, row in step.items()}, state)
        state = State(states.recurrent[0], states.latent[0])
        policy = self.actor.policy(state.features)
        return (policy.rsample() if explore else policy.mode).clamp(-1, 1), state

    @torch.no_grad()
    def imagine(self, state: State) -> tuple[Tensor, Tensor]:
        """The features of ``horizon + 1`` states, and the actions sampled between them."""
        features, actions = [state.features], []
        for _ in range(self.settings.horizon):
            actions.append(self.actor.policy(features[-1]).rsample())
            state = self.world_model.rssm.imagine(state, actions[-1].clamp(-1, 1))
            features.append(state.features)
        return torch.stack(features), torch.stack(actions)

    def behaviour_loss(self, starts: State, is_terminal: Tensor) -> tuple[Tensor, Metrics]:
        """The actor's and the critic's loss on trajectories imagined from ``starts``."""
        features, actions = self.imagine(starts)
        before, after = features[:-1], features[1:]
        value = self.critic.value(before)
        with torch.no_grad():
            values = torch.cat([value.mean, self.critic.value(features[-1:]).mean])
            rewards = self.world_model.predict_reward(after).mean
            discounts = self.settings.discount * self.world_model.predict_continuation(after).mean
            returns = lambda_returns(rewards, discounts, values[1:], self.settings.return_lambda)
            advantages = (returns - values[:-1]) / self.return_range(returns)
            # A step counts by the discounted chance that the episode lasts until it.
            alive = torch.where(is_terminal, 0.0, 1.0)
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
        return actor_loss + critic_loss, metrics
