"""A kernel that raises on the CPU asserts on CUDA, so none may raise because of an overflow."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils._python_dispatch import TorchDispatchMode

from safetrain import MixedPrecision
from tests.guard.rigs import relative_error

EDGES = torch.tensor([-2.0, -0.5, 0.0, 0.5, 2.0])

# From `v`, in [-1, 1], to an index from 0 to 4.
INTEGERS = [
    "(v + 2).long()", "(v + 2).int().long()", "(v + 2).to(torch.long) - 1",
    "(v + 2).type(torch.int64)", "(v + 2).type_as(torch.tensor(0))", "(v + 2).byte().long() - 1",
    "torch.as_tensor(v + 2, dtype=torch.long)", "torch.zeros(16, dtype=torch.long).copy_(v + 2)",
    "torch.bucketize(v, EDGES)", "torch.searchsorted(EDGES, v)", "(v[:, None] >= EDGES).sum(1) - 1",
]  # fmt: skip
# Of `y`, 16 x 5, and such an index `i`.
INDEXING = [
    "y.gather(1, i[:, None])", "torch.gather(y, dim=-1, index=i[:, None])", "y.index_select(1, i)",
    "y[torch.arange(16), i]", "y[None, ..., i]", "y.T[i]", "y[y[:, 0] != 9, i]", "y[0].take(i)",
    "y.take_along_dim(i[:, None], 1)", "y * F.one_hot(i, 5)", "F.embedding(i, y.T)",
    "F.embedding_bag(i[None], y.T)", "F.cross_entropy(y, i)", "F.nll_loss(y, i)",
    "y.scatter(1, i[:, None], 1.0)", "y.clone().scatter_add_(1, i[:, None], y[:, :1])",
    "y.new_zeros(5, 5).index_add_(0, i, y)", "y.new_zeros(5, 5).index_put_((i,), y, True)",
]  # fmt: skip
SAMPLING = [
    "F.binary_cross_entropy(y.sigmoid(), y.detach().sigmoid().flip(0))",
    "y * torch.empty_like(y).bernoulli_(y.detach().sigmoid())",
    "y * torch.empty_like(y).bernoulli_(p=y.detach().sigmoid())",
    "y * torch.bernoulli(input=y.detach().sigmoid())", "y * torch.poisson(y.detach().exp())",
    "y * torch.normal(y.detach(), y.detach().exp())", "y.gather(1, y.softmax(1).multinomial(1))",
    "y.gather(1, D.Categorical(logits=y).sample()[:, None])",
    "y * D.Bernoulli(logits=y, validate_args=False).sample()",
    "D.Categorical(logits=y, validate_args=False).log_prob((v + 2).long())",
    "autocast_off(F.binary_cross_entropy, y.float().sigmoid(), torch.ones(16, 5))",
]  # fmt: skip


class Raised(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, IndexError):
            self.kernels.append(func)
            raise


def autocast_off(function, *args):
    with torch.autocast(args[0].device.type, enabled=False):
        return function(*args)


def rig(expression, gain, integer=INTEGERS[0]):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 5))
    x = gain * torch.randn(16, 4)

    def loss():
        torch.manual_seed(1)
        y = model(x)
        names = globals() | {"D": distributions, "y": y, "v": y[:, 0].detach().clamp(-1, 1)}
        names["i"] = eval(integer, names) if expression in INDEXING else None
        return eval(expression, names).square().mean()

    return model, loss


@pytest.mark.parametrize("gain", [1e6, math.nan])
@pytest.mark.parametrize(
    ("expression", "integer"),
    [(each, INTEGERS[0]) for each in INDEXING + SAMPLING]
    + [(INDEXING[0], i) for i in INTEGERS[1:]],
)
def test_no_kernel_fails_for_an_overflow_or_a_bad_batch(expression, integer, gain):
    model, loss = rig(expression, gain, integer)
    precision = MixedPrecision(model, audit_every=0)
    with Raised() as raised:
        precision.backward(loss)
    assert not raised.kernels and precision.dropped == math.isnan(gain)
    if not precision.dropped:
        (expected,) = torch.autograd.grad(loss(), model[2].weight)
        assert precision.promoted == ["0"] and relative_error(model[2].weight.grad, expected) < 0.02


@pytest.mark.parametrize("index", [lambda v: (v + 2).long(), lambda v: (v + 2).long().clamp(0, 4)])
def test_an_overflow_that_reaches_only_an_index_is_found(index):
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Linear(4, 8), nn.Embedding(5, 3)])
    precision, x = MixedPrecision(model, audit_every=0), 1e6 * torch.randn(16, 4)
    precision.backward(lambda: model[1](index(F.normalize(model[0](x)))).square().mean())
    assert precision.promoted == ["0"] and not precision.dropped


def test_weights_that_have_underflowed_to_zero_are_not_sampled():
    model, loss = rig("y.gather(1, torch.multinomial(y.abs() / 1024 / 1024 / 1024, 1))", 1)
    precision = MixedPrecision(model, audit_every=0)
    with Raised() as raised:
        precision.backward(loss)
    assert not raised.kernels and precision.promoted and not precision.dropped


def test_an_inf_that_fp32_turns_into_an_integer_and_masks_does_no_harm():
    table, distance = nn.Embedding(8, 2), torch.arange(6)

    def loss():
        far = 2 + distance.float().log().long()
        return F.cross_entropy(table(torch.where(far < 0, distance, far)), labels)

    labels, precision = torch.tensor([0, 1, -100, 1, 0, 1]), MixedPrecision(table)
    assert precision.backward(loss) == loss() and not precision.events


def test_the_users_own_bad_index_fails_as_it_is():
    model, loss = rig("y.gather(1, (v + 20).long()[:, None])", 1)
    with pytest.raises(RuntimeError, match="out of bounds"):
        MixedPrecision(model).backward(loss)
