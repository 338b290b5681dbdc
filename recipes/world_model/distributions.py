"""The transformations and distributions that make one set of hyperparameters fit many tasks.

None of them validates its arguments, since each check waits for the device. A NaN in their
parameters comes out as a NaN in their results, and never reaches a kernel that asserts.
"""

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn import functional as F

UNIFORM_MIX = 0.01
# symexp(20) is 4.85e8, the largest reward or value that the bins can express.
BIN_LIMIT = 20.0


def symlog(x: Tensor) -> Tensor:
    """A logarithm for both signs that is the identity near zero."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    return x.sign() * x.abs().expm1()


class OneHot:
    """torch's ``OneHotCategoricalStraightThrough``, draw for draw, for probabilities above zero.

    That class validates even when told not to, and its KL waits for the device too.
    """

    def __init__(self, probs: Tensor) -> None:
        self.probs = probs / probs.sum(-1, keepdim=True)

    @property
    def logits(self) -> Tensor:
        return self.probs.log()

    @property
    def mode(self) -> Tensor:
        return self._largest(self.probs)

    def rsample(self) -> Tensor:
        """A sample with the gradient of ``probs``: the class that wins an exponential race."""
        return self._largest(self.probs.detach() / torch.empty_like(self.probs).exponential_())

    def sample(self) -> Tensor:
        return self.rsample().detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return self.logits.gather(-1, value.argmax(-1, keepdim=True)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.logits * self.probs).sum(-1)

    def divergence(self, other: "OneHot") -> Tensor:
        """KL(self, other)."""
        return (self.probs * (self.logits - other.logits)).sum(-1)

    def _largest(self, scores: Tensor) -> Tensor:
        return F.one_hot(scores.argmax(-1), scores.shape[-1]) + (self.probs - self.probs.detach())


def one_hot(logits: Tensor) -> OneHot:
    """A categorical mixed with 1% of the uniform one, which bounds log-probabilities and KLs."""
    return OneHot(logits.softmax(-1) * (1 - UNIFORM_MIX) + UNIFORM_MIX / logits.shape[-1])


class TwoHot(Distribution):
    """A scalar as a softmax over bins that are evenly spaced in symlog space.

    A target is shared between its two nearest bins, so the size of the gradient does not depend on
    the size of the target.
    """

    arg_constraints = {"logits": constraints.real_vector}  # noqa: RUF012
    support = constraints.real

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits.log_softmax(-1)
        super().__init__(batch_shape=logits.shape[:-1], validate_args=False)

    @property
    def mean(self) -> Tensor:
        return symexp((self.logits.exp() * self._symlog_bins()).sum(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        last = self.logits.shape[-1] - 1
        position = ((symlog(value) / BIN_LIMIT + 1) * (last / 2)).clamp(0, last).unsqueeze(-1)
        # A NaN target must give a NaN loss, not an index that is out of range.
        below = position.nan_to_num().long().clamp(max=last - 1)
        lower, upper = self.logits.gather(-1, torch.cat([below, below + 1], -1)).chunk(2, -1)
        share = self._upper_share(value.unsqueeze(-1), position, below)
        return (lower + share * (upper - lower)).squeeze(-1)

    def _symlog_bins(self) -> Tensor:
        count = self.logits.shape[-1]
        return torch.linspace(-BIN_LIMIT, BIN_LIMIT, count, device=self.logits.device)

    def _upper_share(self, value: Tensor, position: Tensor, below: Tensor) -> Tensor:
        return position - below


class LinearTwoHot(TwoHot):
    """The same bins, weighed by their values and not their symlogs, so the mean is the true one."""

    @property
    def mean(self) -> Tensor:
        # Opposite bins cancel first. Summed in turn, their 4.85e8 would leave rounding errors of 1.
        probs, half = self.logits.exp(), self.logits.shape[-1] // 2
        excess = probs[..., :half] - probs.flip(-1)[..., :half]
        return (excess * symexp(self._symlog_bins()[:half])).sum(-1)

    def _upper_share(self, value: Tensor, position: Tensor, below: Tensor) -> Tensor:
        bins = symexp(self._symlog_bins())
        low, high = bins[below], bins[below + 1]
        return ((value - low) / (high - low)).clamp(0, 1)
