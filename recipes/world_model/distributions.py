"""The transformations and distributions that make one set of hyperparameters fit many tasks."""

import torch
from torch import Tensor
from torch.distributions import Distribution, OneHotCategoricalStraightThrough, constraints

UNIFORM_MIX = 0.01
# symexp(20) is 4.85e8, the largest reward or value that the bins can express.
BIN_LIMIT = 20.0


def symlog(x: Tensor) -> Tensor:
    """A logarithm for both signs that is the identity near zero."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    return x.sign() * x.abs().expm1()


def one_hot(logits: Tensor) -> OneHotCategoricalStraightThrough:
    """A categorical mixed with 1% of the uniform one, which bounds log-probabilities and KLs."""
    probs = logits.softmax(-1) * (1 - UNIFORM_MIX) + UNIFORM_MIX / logits.shape[-1]
    return OneHotCategoricalStraightThrough(probs=probs)


class TwoHot(Distribution):
    """A scalar as a softmax over bins that are evenly spaced in symlog space.

    A target is shared between its two nearest bins, so the size of the gradient does not depend on
    the size of the target.
    """

    arg_constraints = {"logits": constraints.real_vector}  # noqa: RUF012
    support = constraints.real

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.log_softmax(-1)
        super().__init__(batch_shape=logits.shape[:-1])

    @property
    def mean(self) -> Tensor:
        count = self.logits.shape[-1]
        bins = torch.linspace(-BIN_LIMIT, BIN_LIMIT, count, device=self.logits.device)
        return symexp((self.logits.exp() * bins).sum(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        last = self.logits.shape[-1] - 1
        position = ((symlog(value) / BIN_LIMIT + 1) * (last / 2)).clamp(0, last).unsqueeze(-1)
        # A NaN target must give a NaN loss, not an index that is out of range.
        below = position.nan_to_num().long().clamp(max=last - 1)
        lower, upper = self.logits.gather(-1, torch.cat([below, below + 1], -1)).chunk(2, -1)
        return (lower + (position - below) * (upper - lower)).squeeze(-1)
