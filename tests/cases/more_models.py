"""More models that break in fp16, each with the places that it may take to repair it."""

import math

import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cases.models import Case, adam, enlarge, linear_target, mlp, seeded, sgd

MORE_CASES = {}  # By name: the builder, and the most places that may be promoted.


def case(most_promoted):
    def register(build):
        MORE_CASES[build.__name__] = seeded(build), most_promoted
        return build

    return register


class Net(nn.Module):
    """Named layers, with a function of the module and the batch as its forward."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *batch):
        return self.function(self, *batch)


def regression(function, optimizer=None, *, gain=1.0, **layers):
    """Fit ``function(module, x)``, from 8 features to 2."""
    x = torch.randn(16, 8)
    model = Net(lambda m, x, y: F.mse_loss(function(m, x), y), **layers)
    return Case(model, (gain * x, linear_target(x, 2)), optimizer or sgd(0.1))


def normed(h):
    return F.layer_norm(h, h.shape[-1:])


# ---- In-place operators


@case(1)
def in_place_sum_overflow():
    def forward(m, x):
        h = m.first(x)
        for _ in range(7):
            h += m.second(x)
        return m.head(normed(h))

    layers = {"first": nn.Linear(8, 8), "second": nn.Linear(8, 8), "head": nn.Linear(8, 2)}
    return regression(forward, gain=1.2e4, **layers)


@case(1)
def in_place_on_an_input():
    """The module edits its argument and returns it."""
    grow = Net(lambda m, h: h.mul_(3e4).mul_(10))
    layers = {"first": nn.Linear(8, 8), "grow": grow, "head": nn.Linear(8, 2)}
    return regression(lambda m, x: m.head(normed(m.grow(m.first(x)))), **layers)


@case(1)
def in_place_exp():
    def forward(m, x):
        scores = (m.first(x) + 12).exp_()
        return m.head(scores / scores.sum(-1, keepdim=True))

    return regression(forward, first=nn.Linear(8, 8), head=nn.Linear(8, 2))


@case(1)
def slice_assignment_overflow():
    def forward(m, x):
        h = m.first(x).clone()
        h[:, :4] = 1e5 * x[:, :4]
        return m.head(normed(h))

    return regression(forward, first=nn.Linear(8, 8), head=nn.Linear(8, 2))


@case(1)
def half_accumulator_stalls():
    """A sum built in an fp16 tensor stops growing at 2048."""

    def forward(m, x):
        ones = m.first(x).sigmoid()
        total = ones.new_full(ones.shape, 4096.0)
        for _ in range(20):
            total += ones
        return m.head((total - 4096) / 10)

    return regression(forward, first=nn.Linear(8, 8), head=nn.Linear(8, 2))


@case(0)
def in_place_mask_constant():
    def forward(m, x):
        scores = m.first(x)
        scores.masked_fill_(x > 1, -1e30)
        return m.head(scores.softmax(-1))

    return regression(forward, first=nn.Linear(8, 8), head=nn.Linear(8, 2))


@case(1)
def full_with_a_large_constant():
    def forward(m, x):
        scores = m.first(x)
        return m.head(torch.where(x > 1, torch.full_like(scores, -1e9), scores).softmax(-1))

    return regression(forward, first=nn.Linear(8, 8), head=nn.Linear(8, 2))


# ---- Backward


class Boost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


@case(2)
def backward_overflow_at_every_scale():
    """The gradient is huge only between two points, so no loss scale fits both sides."""
    middle = Net(lambda m, h: Boost.apply(Boost.apply(h, 1e-15).tanh(), 1e15))
    layers = {"first": nn.Linear(8, 8), "middle": middle, "head": nn.Linear(8, 2)}
    return regression(lambda m, x: m.head(m.middle(m.first(x))), **layers)


@case(2)
def tiny_activations_into_a_norm():
    """Activations near 1e-8 are zero in fp16, and their gradient is near 1e8."""
    first = nn.Linear(8, 8)
    enlarge(first, 1e-8)

    def forward(m, x):
        return m.head(F.normalize(m.first(x), eps=1e-20))

    return regression(forward, sgd(1e-17), first=first, head=nn.Linear(8, 2))


@case(0)
def huge_loss():
    x = torch.randn(16, 8)
    model = Net(lambda m, x, y: 1e9 * F.mse_loss(m.net(x), y), net=mlp(8, 2))
    return Case(model, (x, linear_target(x, 2)), sgd(1e-10))


@case(0)
def minute_loss():
    x = torch.randn(16, 8)
    model = Net(lambda m, x, y: 1e-13 * F.mse_loss(m.net(x), y), net=mlp(8, 2))
    return Case(model, (x, linear_target(x, 2)), sgd(1e12))


# ---- Other places


@case(1)
def overflow_in_a_checkpointed_function():
    def forward(m, x):
        def inner(h):
            return normed(m.first(h) * 3e3 * 100)

        return m.head(checkpoint(inner, x, use_reentrant=False))

    return regression(forward, first=nn.Linear(8, 8), head=nn.Linear(8, 2))


@case(2)
def overflow_in_torchs_attention_layer():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    with torch.no_grad():
        attention.in_proj_weight[16:] *= 2e5

    def forward(m, x):
        h = x[None]
        return m.head(normed(m.attention(h, h, h)[0][0]))

    return regression(forward, attention=attention, head=nn.Linear(8, 2))


@case(1)
def weights_beyond_the_range():
    first = nn.Linear(8, 8)
    enlarge(first, 1e6)
    layers = {"first": first, "head": nn.Linear(8, 2)}
    return regression(lambda m, x: m.head(normed(m.first(x))), gain=1e-4, **layers)


@case(1)
def recurrent_input_overflow():
    def forward(m, x):
        return m.head(m.rnn(x[:, None])[0][:, 0])

    return regression(forward, gain=1e5, rnn=nn.GRU(8, 8), head=nn.Linear(8, 2))


@case(1)
def scripted_module_overflow():
    first = nn.Linear(8, 8)
    layers = {"first": torch.jit.script(first), "head": nn.Linear(8, 2)}
    return regression(lambda m, x: m.head(normed(m.first(x))), gain=1e6, **layers)


if not hasattr(torch.jit, "script"):
    del MORE_CASES["scripted_module_overflow"]


@case(1)
def swallowed_overflow():
    """A division turns the inf into zero, so nothing downstream is ever non-finite."""

    def forward(m, x):
        h = m.first(x)
        return m.head(h / (h * h.clone()).mean(-1, keepdim=True).sqrt())

    return regression(forward, gain=1e3, first=nn.Linear(8, 8), head=nn.Linear(8, 2))


@case(1)
def log_of_one_minus_sigmoid():
    def forward(m, x, y):
        p = (m.head(x) + 10).sigmoid()
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    x = torch.randn(32, 8)
    return Case(Net(forward, head=nn.Linear(8, 1)), (x, (x[:, :1] > 0).float()), sgd(0.5))


@case(1)
def scale_that_rounds_to_zero():
    """exp of a very negative number, in place, is zero in fp16, which Normal refuses."""

    def forward(m, x, y):
        spread = (m.spread(x) - 19).exp_()
        return -D.Normal(0 * spread, spread).log_prob(1e-8 * y).mean()

    x = torch.randn(32, 8)
    return Case(Net(forward, spread=nn.Linear(8, 2)), (x, linear_target(x, 2)), adam(1e-2))


# ---- More than 11 significant bits


@case(1)
def fourier_features_by_a_linear_layer():
    """A learned frequency's rounding shifts phases, and any shake scrambles them altogether."""
    frequency = nn.Linear(1, 8, bias=False)
    enlarge(frequency, 2.0)

    def forward(m, time, target):
        return F.mse_loss(m.head(m.frequency(time).sin()), target)

    time = torch.arange(1800.0, 2040.0, 7.5)[:, None]
    model = Net(forward, frequency=frequency, head=nn.Linear(8, 1))
    return Case(model, (time, torch.randn(32, 1)), sgd(1e-6))


@case(1)
def distances_by_expansion():
    """|a|^2 - 2ab + |b|^2 cancels when the points lie far from the origin."""

    def forward(m, x, labels):
        codes = m.codes + 40
        distances = x.square().sum(1, keepdim=True) - 2 * x @ codes.T + codes.square().sum(1)
        return F.cross_entropy(-distances, labels)

    x = torch.randn(32, 8)
    model = Net(forward, codes=nn.Parameter(0.3 * torch.randn(4, 8)))
    return Case(model, (x + 40, linear_target(x, 4).argmax(-1)), sgd(0.1))


@case(1)
def offset_drowns_the_signal():
    first = nn.Linear(8, 8)
    nn.init.constant_(first.bias, 4000.0)
    layers = {"first": first, "norm": nn.BatchNorm1d(8), "head": nn.Linear(8, 2)}
    return regression(lambda m, x: m.head(m.norm(m.first(x))), **layers)


@case(1)
def rounded_angles_beside_dropout():
    def forward(m, positions, target):
        angle = positions @ m.frequency
        features = torch.cat([angle.sin(), angle.cos()], -1)
        with torch.random.fork_rng(devices=[angle.device] * angle.is_cuda):
            torch.manual_seed(1)
            return F.mse_loss(m.head(F.dropout(features, 0.1)), target)

    model = Net(forward, head=nn.Linear(8, 1))
    model.register_buffer("frequency", 1 / math.e ** torch.arange(4.0)[None])
    positions = torch.arange(9000.0, 9032.0)[:, None]
    return Case(model, (positions, positions.sin()), sgd(0.2))


@case(1)
def one_small_branch_is_wrong():
    """The wrong gradient is a thousandth of the whole, but Adam gives it a full step."""
    branch = Net(lambda m, x: (m.layer(x) + 5).tanh(), layer=nn.Linear(8, 2))
    enlarge(branch, 0.3)
    layers = {"branch": branch, "head": nn.Linear(8, 2)}
    return regression(lambda m, x: m.head(x) + m.branch(x), adam(3e-2), **layers)


# ---- Edits that forward code makes


@case(0)
def masked_convolution_edits_its_weight():
    def forward(m, x):
        m.head(x)
        m.head.weight.data *= m.mask
        return m.head(x)

    spec = regression(forward, head=nn.Linear(8, 2))
    spec.model.register_buffer("mask", (torch.arange(8) % 2).float())
    return spec


@case(0)
def region_with_autocast_disabled():
    def forward(m, x):
        h = m.first(x)
        with torch.autocast(x.device.type, enabled=False):
            h = normed(m.second(1e6 * h.float()))
        return m.head(h)

    layers = {"first": nn.Linear(8, 8), "second": nn.Linear(8, 8), "head": nn.Linear(8, 2)}
    return regression(forward, **layers)
