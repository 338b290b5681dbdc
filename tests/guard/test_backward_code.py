"""Hooks and custom functions see true gradients, and a hook's effects happen once for a batch."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from safetrain import MixedPrecision
from tests.cases.doors import DOORS
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.cases.usage import Plain
from tests.guard.rigs import relative_error


class FromABlock(MixedPrecision):
    def backward(self, function):
        with self.autocast():
            loss = function()
        return super().backward(loss)


WAYS = {**DOORS, "autocast": FromABlock}
TOO_HIGH = {"init": 2.0**30, "dynamic": False}  # Each batch's first backward pass overflows.
POLICIES = [{"loss_scale": {"init": 2.0**12}}, {"loss_scale": TOO_HIGH}, {"dtype": "bf16"}]


def train(way, policy, between, prepare=lambda model, seen: None):
    """Five batches, of which three are audited. Returns what was seen, and the gradients."""
    torch.manual_seed(0)
    seen, found = [], []

    def forward(m, x):
        return m.head(between(m.body(x).tanh(), seen))

    model = Net(forward, body=nn.Linear(8, 16), head=nn.Linear(16, 4))
    prepare(model, seen)
    precision = way(model, **policy)
    for x, y in zip(torch.randn(5, 32, 8), torch.randn(5, 32, 4), strict=True):
        model.zero_grad()
        precision.backward(lambda x=x, y=y: F.mse_loss(model(x), y))
        found.append(flat_gradient(model))
    assert way is Plain or {event.kind for event in precision.events} <= {"rescaled"}
    return seen, torch.stack(found)


def assert_as_in_fp32(way, policy, *args):
    (seen, found), (wanted, expected) = train(WAYS[way], policy, *args), train(Plain, {}, *args)
    assert relative_error(found, expected) < 0.03
    assert len(seen) == len(wanted)
    for one, other in zip(seen, wanted, strict=True):
        assert relative_error(one, other) < 0.03


def observed(h, seen):
    h.register_hook(seen.append)
    return h


def clamped(h, seen):
    h.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return h


def clamped_in_place(h, seen):
    h.register_hook(lambda gradient: (gradient.clamp_(-1e-3, 1e-3), None)[1])
    return h


def in_a_checkpoint(h, seen):
    def block(x):
        return clamped(observed(2 * x, seen), seen) if torch.is_grad_enabled() else 2 * x

    return checkpoint(block, h, use_reentrant=True)


@pytest.mark.parametrize("between", [observed, clamped, clamped_in_place, in_a_checkpoint])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("way", WAYS)
def test_a_hook_on_an_activation(way, policy, between):
    assert_as_in_fp32(way, policy, between)


HOOKS = {
    "full": lambda m, seen: m.head.register_full_backward_hook(lambda _, i, o: seen.append(o[0])),
    "changing": lambda m, seen: m.head.register_full_backward_hook(
        lambda _, inputs, outputs: (inputs[0].clamp(-1e-3, 1e-3),)
    ),
    "pre": lambda m, seen: m.head.register_full_backward_pre_hook(
        lambda _, o: (o[0].clamp(min=-0.01),)
    ),
    "parameter": lambda m, seen: m.head.weight.register_hook(seen.append),
    "accumulated": lambda m, seen: m.head.weight.register_post_accumulate_grad_hook(
        lambda weight: seen.append(weight.grad.clone())
    ),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("policy", POLICIES[:2])
@pytest.mark.parametrize("way", WAYS)
def test_a_hook_on_a_module_or_a_parameter(way, policy, hook):
    assert_as_in_fp32(way, policy, lambda h, seen: h, HOOKS[hook])


@pytest.mark.parametrize("way", WAYS)
def test_an_audit_does_not_call_a_hook_that_only_looks(way):
    calls = itertools.count()  # Nothing can put it back.

    def prepare(model, seen):
        model.head.register_full_backward_hook(lambda *_: (next(calls), None)[1])

    train(WAYS[way], POLICIES[0], lambda h, seen: h, prepare)
    assert next(calls) == 5


@pytest.mark.parametrize("policy", POLICIES[:2])
@pytest.mark.parametrize("way", ["MixedPrecision", "autocast"])
def test_a_retained_gradient_is_the_true_one(way, policy):
    def retained(h, seen):
        h.retain_grad()
        h.retain_grad()
        seen.append(h)
        return h

    found, expected = (train(each, policy, retained)[0] for each in (WAYS[way], Plain))
    assert (
        relative_error(*(torch.stack([h.grad for h in each]) for each in (found, expected))) < 0.01
    )


def function(rule):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return rule(gradient, *ctx.saved_tensors)

    return lambda h, seen: Custom.apply(h)


NOT_LINEAR = {
    "clamp": lambda g, x: g.clamp(-1e-3, 1e-3),
    "safety clamp": lambda g, x: g.clamp(-100, 100),
    "penalty": lambda g, x: g + 1e-3 * x,
    "normalise": lambda g, x: g / g.norm(),
}


@pytest.mark.parametrize("rule", NOT_LINEAR)
@pytest.mark.parametrize("way", WAYS)
def test_a_function_that_is_not_linear(way, rule):
    assert_as_in_fp32(way, POLICIES[0], function(NOT_LINEAR[rule]))


@pytest.mark.parametrize("way", DOORS)
def test_an_audit_finds_a_function_that_is_linear_only_at_first(way):
    weight = [0.0]
    between = function(lambda g, x: g + weight[0] * x)
    torch.manual_seed(0)
    model = Net(lambda m, x: between(m.layer(x), []), layer=nn.Linear(8, 8))
    twin, precision, x = copy.deepcopy(model), WAYS[way](model), torch.randn(32, 8)
    for weight[0] in (0.0, 0.01):
        model.zero_grad()
        precision.backward(lambda: model(x).square().mean())
    twin(x).square().mean().backward()
    assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01
    assert not precision.promoted and precision.summary()["dtype"] == "fp16"


@pytest.mark.parametrize("way", WAYS)
def test_a_linear_function_keeps_its_16_bit_gradients(way):
    dtypes = []
    train(WAYS[way], POLICIES[0], function(lambda g, x: dtypes.append(g.dtype) or g * x))
    assert dtypes[-1] is torch.float16


@pytest.mark.parametrize("way", DOORS)
def test_a_buffer_that_backward_writes_holds_the_true_gradient(way):
    def run(way):
        size = torch.zeros(())
        between = function(lambda g, x: (size.add_(g.float().norm()), g)[1])
        train(way, POLICIES[0], between, lambda model, _: model.register_buffer("size", size))
        return size

    assert relative_error(run(WAYS[way]), run(Plain)) < 0.01


def test_an_optimizer_can_step_from_a_hook():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 4), torch.randn(8, 4)
    twin, precision = copy.deepcopy(model), MixedPrecision(model)
    for each in (model, twin):
        optimizer = torch.optim.SGD([each.weight], 0.5)
        each.weight.register_post_accumulate_grad_hook(
            lambda _, optimizer=optimizer: optimizer.step() or optimizer.zero_grad()
        )
    for _ in range(3):
        precision.backward(lambda: model(x).square().mean())
        twin(x).square().mean().backward()
    assert model.weight.grad is None and relative_error(model.weight.data, twin.weight.data) < 0.01


@pytest.mark.parametrize("door", DOORS)
def test_a_hook_in_compiled_code_gets_the_true_gradient(door):
    def forward(m, x):
        hidden = m.body(x).tanh()
        hidden.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        return m.head(hidden)

    torch._dynamo.reset()
    torch.manual_seed(0)
    model = Net(forward, body=nn.Linear(8, 16), head=nn.Linear(16, 4))
    twin, precision = copy.deepcopy(model), DOORS[door](model)
    compiled, x = torch.compile(model, backend="aot_eager"), torch.randn(32, 8)
    for _ in range(3):
        precision.backward(lambda: compiled(x).square().mean())
        twin(x).square().mean().backward()
    assert relative_error(model.body.weight.grad, twin.body.weight.grad) < 0.01
    assert precision.summary()["dtype"] == "fp16"
