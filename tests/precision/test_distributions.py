import pytest
import torch
from torch import distributions as D
from torch import nn

from safetrain import MixedPrecision


def autocast(**policy):
    return MixedPrecision(nn.Identity(), **policy).autocast()


class Unimix(D.OneHotCategorical):
    """Defined before any MixedPrecision exists, as a user's class is."""

    def __init__(self, logits):
        super().__init__(probs=0.99 * logits.sigmoid() / logits.sigmoid().sum(-1, True) + 0.01 / 16)

    def sample(self, sample_shape=()):
        return super().sample(sample_shape) + (self.probs - self.probs.detach())


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_users_subclass_passes_its_simplex_check(dtype):
    torch.manual_seed(0)
    logits = (5 * torch.randn(16, 16, 16, 16)).to(
        torch.float16 if dtype == "fp16" else torch.bfloat16
    )
    with autocast(dtype=dtype):
        head = Unimix(logits)
        assert head.log_prob(head.sample()).dtype is torch.float32
    assert torch.equal(head.probs, Unimix(logits.float()).probs)
    with pytest.raises(ValueError, match="Simplex"):
        D.OneHotCategorical(logits=logits)


def test_a_class_defined_later_is_covered_too():
    with autocast():

        class Mixed(D.Normal):
            def __init__(self, features, weights):
                super().__init__(features @ weights, 1e-8)

        head = Mixed(torch.ones(1, 2).half(), torch.full((2, 1), 1 + 2.0**-12))
    assert head.loc.item() == 2 + 2.0**-11 and head.scale.item() == pytest.approx(1e-8)


@pytest.mark.parametrize("validate", [True, False])
def test_matmuls_inside_a_distribution_keep_fp32s_bits(validate):
    torch.manual_seed(0)
    mean, factor = torch.randn(3).half(), torch.randn(3, 2)

    def evaluate(mean):
        torch.manual_seed(1)
        p = D.LowRankMultivariateNormal(mean, factor, torch.ones(3), validate_args=validate)
        q = D.MultivariateNormal(mean + 0, p.covariance_matrix, validate_args=validate)
        return [p.rsample(), q.rsample(), q.precision_matrix, D.kl_divergence(q, p)]

    with autocast():
        actual = evaluate(mean)
    assert all(map(torch.equal, actual, evaluate(mean.float())))


def test_distributions_are_untouched_outside_a_block_or_when_asked():
    h = torch.ones(2).half()
    with autocast(fp32_distributions=False):
        assert D.Normal(h, 1.0).loc.dtype is torch.float16
    with autocast():
        assert D.Normal(h, 1.0).loc.dtype is torch.float32
    assert D.Normal(h, 1.0).loc.dtype is torch.float16
