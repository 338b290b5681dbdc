"""The actor and the critic, and the returns that they learn from."""

import copy

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from .distributions import OneHot, TwoHot, one_hot
from .networks import design_of
from .settings import ModelSettings
from .spaces import Spaces

MIN_DEVIATION, MAX_DEVIATION = 0.1, 1.0
RETURN_RANGE_RATE = 0.01


class Actor(nn.Module):
    """The policy: one-hot for discrete actions, Gaussian with a mean in [-1, 1] for continuous."""

    def __init__(self, features: int, spaces: Spaces, sizes: ModelSettings) -> None:
        super().__init__()
        self.discrete = spaces.discrete
        outputs = spaces.action_size * (1 if spaces.discrete else 2)
        self.network = design_of(sizes).head(features, sizes.layers, outputs, scale=0.01)

    def policy(self, features: Tensor) -> OneHot | Distribution:
        if self.discrete:
            return one_hot(self.network(features))
        mean, spread = self.network(features).chunk(2, -1)
        deviation = MIN_DEVIATION + (MAX_DEVIATION - MIN_DEVIATION) * torch.sigmoid(spread + 2)
        return Independent(
            Normal(mean.tanh(), deviation, validate_args=False), 1, validate_args=False
        )


class Critic(nn.Module):
    """The distribution of a state's return, held near a slow average of its own weights."""

    def __init__(self, features: int, sizes: ModelSettings) -> None:
        super().__init__()
        design = design_of(sizes)
        self.two_hot = design.two_hot
        self.network = design.head(features, sizes.layers, sizes.bins, scale=0.0)
        self.slow = copy.deepcopy(self.network).requires_grad_(False)

    def value(self, features: Tensor) -> TwoHot:
        return self.two_hot(self.network(features))

    def slow_value(self, features: Tensor) -> TwoHot:
        return self.two_hot(self.slow(features))

    @torch.no_grad()
    def update_slow(self, rate: float) -> None:
        for slow, fast in zip(self.slow.parameters(), self.network.parameters(), strict=True):
            slow.lerp_(fast, rate)


class ReturnRange(nn.Module):
    """A moving average of the returns' 5th to 95th percentile range, and at least 1.

    Dividing by it scales large advantages down without amplifying the noise in small ones.
    """

    range: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("range", torch.zeros(()))

    def forward(self, returns: Tensor) -> Tensor:
        if self.training:
            low, high = returns.quantile(torch.linspace(0.05, 0.95, 2, device=returns.device))
            self.range.lerp_(high - low, RETURN_RANGE_RATE)
        return self.range.clamp(min=1.0)


def lambda_returns(
    rewards: Tensor, discounts: Tensor, values: Tensor, mix: float | Tensor
) -> Tensor:
    """The return of each state, from the reward, discount and value of the state after it."""
    immediate = rewards + discounts * (1 - mix) * values
    returns = [values[-1]]
    for now, carry in zip(immediate.flip(0), (discounts * mix).flip(0), strict=True):
        returns.append(now + carry * returns[-1])
    return torch.stack(returns[:0:-1])
