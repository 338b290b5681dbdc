"""What a wrapped call's backward pass does when its first attempt has failed."""

import copy
import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from safetrain import guard_of, wrap
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.guard.rigs import relative_error
from tests.wrapping.test_wrap import batch, net, passes_of


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def settled(model, **policy):
    """A wrapped model whose scale has been proven, and too high for ``one_element``; its twin."""
    twin = copy.deepcopy(model)
    wrap(model, audit_every=0, **policy)
    for each in (model, twin):
        for _ in range(2):
            each(torch.ones(16, 4)).mean().backward()
        each.zero_grad()
    assert not guard_of(model).events
    return model, twin


def one_element(output):
    """All of the loss scale falls on it, and overflows."""
    return output[0, 0]


def assert_same_gradient(model, twin):
    assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01


def test_a_new_scale_is_lowered_on_the_graph_with_no_replay():
    model, x = net(), batch()
    twin, passes = copy.deepcopy(model), passes_of(wrap(model, audit_every=0)[0])
    for each in (model, twin):
        one_element(each(x)).backward()
    assert_same_gradient(model, twin)
    assert passes() == 1 and guard_of(model).loss_scale < 2**16


def test_a_replay_has_the_calls_random_numbers_and_leaves_the_callers_state():
    layers = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.Dropout(0.5), nn.Linear(64, 64)
    (model, twin), x, drawn = settled(nn.Sequential(*layers)), batch(), []
    for each in (model, twin):
        torch.manual_seed(1)
        loss = one_element(each(x))
        each[1].running_mean = torch.rand(64)
        loss.backward()
        drawn.append(torch.cat([torch.rand(4), each[1].running_mean]))
    assert_same_gradient(model, twin)
    assert torch.equal(*drawn) and model[1].num_batches_tracked == 3
    assert [each.kind for each in guard_of(model).events] == ["rescaled"]


def test_a_replay_reads_the_calls_small_buffers_and_leaves_the_callers():
    model = Net(lambda m, x: m.net(x) * m.gains.add_(1).clone(), net=net(64))
    model.register_buffer("gains", torch.ones(64))
    (model, twin), x = settled(model), batch()
    for each in (model, twin):
        loss = one_element(each(x))
        each.gains.mul_(-1)
        loss.backward()
    assert_same_gradient(model, twin)
    assert torch.equal(model.gains, twin.gains) and not guard_of(model).summary()["dropped_steps"]


def reverse_through_numpy(model, x):
    x.numpy()[:] = x.numpy()[::-1].copy()


CHANGES = {
    "an input, with no trace": reverse_through_numpy,
    "one number of a tensor": lambda model, x: model.gains.data[-1:, -1:].add_(0.5),
    "an attribute": lambda model, x: setattr(model, "shift", 0.01),
    "an attribute, so that a replay raises": lambda model, x: delattr(model, "shift"),
    "the graph alone": lambda model, x: model.net[0].register_forward_hook(
        lambda m, args, y: y.detach() + (y.detach() - y)
    ),
    "a hook": lambda model, x: model.net.register_forward_hook(lambda m, args, y: y[:8]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_batch_is_dropped_if_its_replay_meets_a_change_and_the_next_is_not(change):
    model = Net(lambda m, x: m.net(x * 1) * m.gains.clone()[:1] + m.shift, net=net(64), shift=0.0)
    model.gains = torch.ones(1, 64)
    (model, twin), x = settled(model), batch()
    loss = one_element(model(x))
    CHANGES[change](model, x)
    loss.backward()
    assert model.net[0].weight.grad is None and guard_of(model).summary()["dropped_steps"] == 1
    model.shift = 0.0
    for each in model.modules():
        each._forward_hooks.clear()
    for each in (model, twin):
        one_element(each(x)).backward()
    assert_same_gradient(model, twin)


def test_a_dropped_batch_leaves_no_other_calls_share():
    model, _ = settled(Net(lambda m, x: m.net(x) + m.shift, net=net(64), shift=0.0))
    loss = one_element(model(batch()))
    model.shift = 1.0
    (loss + model(batch()).mean()).backward()
    assert guard_of(model).summary()["dropped_steps"] == 1 and not flat_gradient(model).any()


def test_a_hook_on_a_feature_that_retains_its_gradient_runs_once():
    def capture(module, args, output):
        features.append(output)
        output.retain_grad()
        output.register_hook(lambda gradient: seen.append(gradient.numpy()))

    model, features, seen = wrap(net()), [], []
    model[2].register_forward_hook(capture)
    model(batch()).square().mean().backward()
    assert len(seen) == 1 and relative_error(torch.tensor(seen[0]), features[0].grad) < 0.01


def test_an_edited_input_costs_no_batch_since_it_is_seen_in_time():
    (model, twin), x = settled(Net(lambda m, x: m.net(x * 1), net=net(64))), batch()
    losses = [one_element(each(x)) for each in (model, twin)]
    x.add_(1)
    torch.autograd.backward(losses)
    assert_same_gradient(model, twin)


class ScalesWhatItSaved(torch.autograd.Function):
    """As fused losses do. A second backward pass through it would be wrong."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x.float()
        return x.float().square()

    @staticmethod
    def backward(ctx, gradient):
        ctx.slope.numpy()[:] *= gradient.numpy()
        return ctx.slope


def test_a_custom_function_is_never_differentiated_twice():
    model, x = Net(lambda m, x: ScalesWhatItSaved.apply(m.net(x) + 3), net=net()), batch()
    twin = copy.deepcopy(model)
    for each in (wrap(model), twin):
        one_element(each(x)).backward()
    assert_same_gradient(model, twin)
    assert "rescaled" in {each.kind for each in guard_of(model).events}


@pytest.mark.parametrize("keeps_a_graph", [False, True])
def test_a_fault_that_begins_in_backward_between_audits_is_cured(keeps_a_graph):
    """At once by a replay, or else by an audit of the next call."""

    def forward(m, x):
        hidden = m.first(x)
        y = m.last(hidden + (hidden - hidden.detach()) * m.gain * m.gain * m.gain)
        m.kept[:] = [y] if keeps_a_graph else []
        return y

    model = Net(forward, first=nn.Linear(4, 8), last=net(), gain=1.0, kept=[])
    model.last[0] = nn.Linear(8, 8)
    twin, x = copy.deepcopy(model), batch()
    wrap(model)
    for _ in range(40):
        model(x).mean().backward()
    for each in (model, twin):
        each.gain = 2.0**15  # The same outputs, and a gradient beyond fp16 at any scale.
        for _ in range(2):
            each.zero_grad()
            each(x).square().mean().backward()
    assert_same_gradient(model, twin)
    assert guard_of(model).promoted and guard_of(model).summary()["dropped_steps"] == keeps_a_graph


def jittered():
    """No two calls give the same bits, as with a GPU's atomic sums."""
    calls = itertools.count()
    return Net(lambda m, x: m.net(x) + 1e-3 * (next(calls) % 7), net=net(8))


def test_a_second_derivative_needs_no_replay():
    model, x, found = jittered(), batch().requires_grad_(), []
    for each in (copy.deepcopy(model), wrap(model)):
        for _ in range(3):
            (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
        found.append(flat_gradient(each))
    assert relative_error(*found) < 0.01 and not guard_of(model).summary()["dropped_steps"]


def _steep(x):
    """Its gradient is a million times as large on the way."""
    for factor in (1e-3, 1e-3, 1e3, 1e3):
        x = x.detach() + (x - x.detach()) * factor
    return x


def _critic(fault, normalised=nn.utils.spectral_norm, *, repeats=True):
    def forward(m, x):
        m.calls += not repeats
        return m.last(fault(m, m.first(x)).tanh()) + m.calls

    torch.manual_seed(0)
    layers = {"first": normalised(nn.Linear(8, 8)), "last": nn.Linear(8, 8)}
    return Net(forward, norm=nn.BatchNorm1d(8), calls=0, **layers)


def _penalise(model, x, *, weight=1.0, cotangent=1.0):
    model.zero_grad()
    (slope,) = torch.autograd.grad(cotangent * model(x).sum(), x, create_graph=True)
    (weight * slope.square().mean()).backward()


PENALTY_FAULTS = {
    "in the slope": lambda m, x: _steep(x),
    "in its gradient": lambda m, x: m.norm(x / 100),
    "an underflow": lambda m, x: x.detach() + (x - x.detach()) * 1e-3 * 1e-3 * 1e-3,
}


def _events_of_penalties(fault, *args, **kwargs):
    twin, model = (_critic(PENALTY_FAULTS[fault], *args, **kwargs) for _ in range(2))
    x = torch.randn(16, 8, requires_grad=True)
    wrap(model)
    for _ in range(3):
        twin.load_state_dict(model.state_dict())
        _penalise(model, x)
        _penalise(twin, x)
    assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01
    buffers = [dict(each.first.named_buffers()) for each in (model, twin)]
    torch.testing.assert_close(*buffers, rtol=0, atol=2e-3)
    return [each.kind for each in guard_of(model).events]


@pytest.mark.parametrize("fault", PENALTY_FAULTS)
@pytest.mark.parametrize(
    "normalised",
    [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, nn.utils.weight_norm],
)
def test_a_penalty_on_a_normalised_critic_is_repaired(normalised, fault):
    assert (
        {"promoted"}
        <= {*_events_of_penalties(fault, normalised)}
        <= {"promoted", "audit", "rescaled"}
    )


@pytest.mark.parametrize("audit_every", [1, 2])
def test_an_audited_penalty_leaves_the_buffers_as_the_call_did(audit_every):
    torch.manual_seed(0)
    layers = nn.utils.spectral_norm(nn.Linear(32, 32)), nn.BatchNorm1d(32), nn.Tanh()
    twin = nn.Sequential(*layers, nn.Linear(32, 1))
    model = wrap(copy.deepcopy(twin), audit_every=audit_every)
    for _ in range(3):
        x = torch.randn(16, 32, requires_grad=True)
        for each in (model, twin):
            (slope,) = torch.autograd.grad(each(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
        buffers = [dict(each.named_buffers()) for each in (model, twin)]
        torch.testing.assert_close(*buffers, rtol=0, atol=2e-3)


@pytest.mark.parametrize("fault", ["in the slope", "in its gradient"])
def test_a_penalty_that_overflows_and_cannot_be_replayed_costs_one_batch(fault):
    assert _events_of_penalties(fault, repeats=False) == ["dropped", "fp32_model"]


@pytest.mark.parametrize("source", ["weight", "cotangent"])
def test_a_nan_from_outside_a_penalty_leaves_the_model_in_16_bits(source):
    model, x = wrap(_critic(lambda m, x: x, repeats=False)), torch.randn(16, 8, requires_grad=True)
    for value in (1.0, torch.nan, 1.0, 1.0):
        _penalise(model, x, **{source: value})
    assert "fp32_model" not in [each.kind for each in guard_of(model).events]


def test_a_penalty_on_the_weights_gradients_survives_a_bad_label():
    model, x = wrap(nn.Linear(8, 8)), torch.randn(16, 8)
    loss = (model(x) - torch.nan).square().mean()
    slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    sum(each.square().sum() for each in slopes).backward()
    assert guard_of(model).summary()["dropped_steps"] == 1
    assert all(each.grad is None or not each.grad.any() for each in model.parameters())


def test_a_second_derivative_has_the_kernel_that_the_call_chose():
    layer, x, found = nn.TransformerEncoderLayer(8, 2, 16, 0.0), torch.randn(5, 3, 8), []
    for each in (copy.deepcopy(layer), wrap(layer)):
        with sdpa_kernel(SDPBackend.MATH):
            output = each(x.requires_grad_())
        (slope,) = torch.autograd.grad(output[..., 0].sum(), x, create_graph=True)
        slope.square().mean().backward()
        found.append(flat_gradient(each))
    assert relative_error(*found) < 0.02


@pytest.mark.parametrize("is_selective", [False, True])
def test_a_checkpoint_around_a_call_repeats_it_as_it_would_in_fp32(is_selective):
    saved = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    options = {"context_fn": saved} if is_selective else {}
    model, source, found = jittered(), batch().requires_grad_(), []
    for each in (copy.deepcopy(model), wrap(model)):
        source.grad, passes = None, passes_of(each.net)
        for _ in range(3):
            passes()
            output = checkpoint(lambda x: each(x.sin()), source, use_reentrant=False, **options)
            output.mean().backward()
        found.append(torch.cat([flat_gradient(each), source.grad.flatten()]))
    assert relative_error(*found) < 0.01 and passes() == 2 and not guard_of(model).events


# ---- The audit of a call


def test_a_flop_counter_sees_an_audited_call_once():
    totals = []
    for model in (net(), wrap(net())):
        with FlopCounterMode(display=False) as counter:
            model(batch())
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def test_an_audit_leaves_the_graph_in_a_hidden_cache_whole():
    doubled = functools.cache(lambda weight: 2 * weight.tanh())
    model = Net(lambda m, x: m.net(x) @ doubled(m.weight), net=net(4))
    model.weight = nn.Parameter(torch.randn(4, 4))
    twin, x = copy.deepcopy(model), batch()
    for each in (wrap(model), twin):
        for _ in range(3):
            doubled.cache_clear()
            each(x).square().mean().backward()
    assert_same_gradient(model, twin)


def test_calls_that_are_never_differentiated_are_audited_ever_more_rarely():
    model = wrap(net())
    passes, audited = passes_of(model[0]), []
    for number in range(1, 20):
        model(batch())
        audited += [number] * (passes() > 1)
    assert audited == [1, 2, 4, 8, 16]


@pytest.mark.parametrize("is_trained", [False, True])
def test_outputs_are_audited_where_a_gradient_cannot_be(is_trained):
    def forward(m, time):
        output = m.head(m.angle(time).sin())
        return output, (0 * output).sqrt()  # The loss will leave out the one with no slope.

    model = Net(forward, angle=nn.Linear(1, 8), head=nn.Linear(8, 64)).requires_grad_(is_trained)
    wrap(model)(1e4 * torch.rand(16, 1))
    assert guard_of(model).promoted == ["angle"]


def test_only_a_negligible_output_layer_runs_in_fp32_and_in_silence():
    for width, expected in ((1, torch.float32), (16, torch.float16)):
        model, seen = wrap(nn.Sequential(net(128), nn.Linear(128, 128), nn.Linear(128, width))), []
        model[2].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
        model(batch()).square().mean().backward()
        assert seen == [expected] and not (guard_of(model).promoted or guard_of(model).events)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_loss_scaler_of_the_loops_own_trains_and_finds_its_limit(dtype):
    model, x = net(), batch()
    twin, scale, skipped = copy.deepcopy(model), 2.0**40, 0
    wrap(model, dtype=dtype)
    twin(x).square().mean().backward()
    for _ in range(40):
        model.zero_grad()
        (scale * model(x).square().mean()).backward()
        if is_finite := all(each.grad.isfinite().all() for each in model.parameters()):
            assert relative_error(flat_gradient(model) / scale, flat_gradient(twin)) < 0.05
        scale, skipped = scale * (2 if is_finite else 1 / 16), skipped + (not is_finite)
    assert 0 < skipped < 8 and math.isfinite(scale)


def test_a_checkpointed_stack_is_split_under_ddp_in_backward_as_in_forward():
    stack = nn.Sequential(net(4), nn.Tanh(), net(4))
    model = Net(lambda m, x: checkpoint(m.stack, x, use_reentrant=False), stack=stack)
    twin, x = copy.deepcopy(model), batch()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for each in (nn.parallel.DistributedDataParallel(wrap(model)), twin):
            each(x).square().mean().backward()
    finally:
        dist.destroy_process_group()
    assert_same_gradient(model, twin)
