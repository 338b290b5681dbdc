"""A wrapped model in ordinary code, against the same code in fp32."""

import copy
import functools
import gc
import inspect
import io
import itertools
import math
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import guard_of, unwrap, wrap
from safetrain.errors import ConfigError, DivergenceError, PrecisionError
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, HostReads, relative_error
from tests.wrapping import two_ranks


def net(outputs=1):
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, outputs))


def batch(gain=1.0):
    return gain * torch.randn(16, 4)


def passes_of(module):
    """A function that says how often a module has been called since it was last asked."""
    calls = itertools.count()

    @module.register_forward_hook
    def count(*call):
        next(calls)

    seen = [-1]
    return lambda: seen.append(next(calls)) or seen[-1] - seen[-2] - 1


LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


@pytest.mark.parametrize(("dtype", "gain"), [("fp16", 1), ("fp16", BEYOND_HALF), ("bf16", 1)])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_matches_fp32(name, dtype, gain):
    wrapped, results = [], []
    for door in (lambda m: m), (lambda m: wrapped.append(m) or wrap(m, dtype=dtype)):
        torch.manual_seed(0)
        results.append(LOOPS[name](door, gain))
    for expected, found in zip(*results, strict=True):
        assert found.dtype is expected.dtype
        assert relative_error(found.detach(), expected.detach()) < (
            0.01 if dtype == "fp16" else 0.1
        )
    for model in wrapped:
        summary = guard_of(model).summary()
        assert summary["half_fraction"] > 0 and not summary["dropped_steps"]
        assert not {"fp32_replay", "audit_skipped"} & {e.kind for e in guard_of(model).events}


@loop
def one_input_is_computed_from_another(door, gain):
    model = door(Net(lambda m, a, b: m.net(gain * (a + b)), net=net()))
    source = batch().requires_grad_()
    first = source.tanh()
    seen = []
    first.register_hook(seen.append)
    model(first, first.sin()).square().mean().backward()
    return flat_gradient(model), source.grad, torch.stack(seen)


@loop
def input_with_a_graph_is_edited_in_place(door, gain):
    model = door(Net(lambda m, x: m.net(gain * x.mul_(2).relu_()), net=net()))
    source = batch().requires_grad_()
    x = source + 0.5
    (model(x).square().mean() + x.mean()).backward()
    return flat_gradient(model), source.grad, x


@loop
def state_is_carried_from_call_to_call(door, gain):
    def forward(m, x):
        m.state = (m.net(gain * x) + m.recur(m.state[0]),)
        return m.state[0].sum(1)

    model = door(Net(forward, net=net(8), recur=nn.Linear(8, 8), state=(torch.zeros(16, 8),)))
    sum(model(batch()).square().mean() for _ in range(5)).backward()
    return flat_gradient(model), model.state[0]


@loop
def state_is_a_buffer(door, gain):
    def forward(m, x):
        m.state = m.net(gain * x) + 0.5 * m.state
        m.trace[m.index] = m.state.mean(0)
        m.index += 1

    model = Net(forward, net=net(8), index=0)
    model.register_buffer("state", torch.zeros(16, 8))
    model.register_buffer("trace", torch.zeros(3, 8))
    door(model)
    for _ in range(3):
        model(batch())
    (model.state.square().mean() + model.trace.square().mean()).backward()
    return flat_gradient(model), model.state, model.trace


@loop
def cache_grows_with_its_graph(door, gain):
    class Cache:
        def __init__(self):
            self.keys = []

    def forward(m, x, cache):
        cache.keys.append(m.net(gain * x))
        return torch.stack(cache.keys).mean(0)

    model, cache = door(Net(forward, net=net(8))), Cache()
    outputs = [model(batch(), cache) for _ in range(3)]
    (outputs[-1].square().mean() + cache.keys[0].mean()).backward()
    return flat_gradient(model), torch.stack(cache.keys)


@loop
def outputs_are_objects(door, gain):
    @dataclass
    class Result:
        policy: Normal
        extras: list

    def forward(m, x):
        mean = m.net(gain * x)
        return Result(Normal(mean, 1.0), [{"best": mean.max(1)}, mean, mean])

    model = door(Net(forward, net=net(3)))
    result = model(batch())
    assert result.extras[1] is result.extras[2]
    (
        result.extras[0]["best"].values.mean() - result.policy.log_prob(torch.ones(3)).mean()
    ).backward()
    return flat_gradient(model), result.extras[1]


@loop
def two_heads_are_differentiated_in_turn(door, gain):
    model = door(Net(lambda m, x: (m.actor(x), m.critic(x)), actor=net(), critic=net()))
    for output in model(batch(gain)):
        output.square().mean().backward()
    return (flat_gradient(model),)


@loop
def parameter_hooks_see_true_gradients_once(door, gain):
    model, seen = door(net()), []
    model[3].weight.register_hook(lambda g: seen.append(g) or 2 * g)
    model[3].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.expand(1, 8)))
    model(batch(gain)).square().mean().backward()
    return flat_gradient(model), torch.stack(sorted(seen, key=torch.std))


@loop
def grad_writes_to_no_parameter(door, gain):
    model, x = door(net()), batch().requires_grad_()
    found = torch.autograd.grad(model(gain * x).square().mean(), [x, model[3].weight])
    assert all(each.grad is None for each in model.parameters())
    return found


@loop
def second_derivative_in_the_loss(door, gain):
    model, x = door(net()), batch().requires_grad_()
    (slope,) = torch.autograd.grad(1e-7 * model(gain * x).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(1e7 * slope[:, 0].sum(), x, create_graph=True)
    bend.clamp(-1, 1).square().mean().backward()
    return flat_gradient(model), slope


@loop
def forces_are_taken_inside_forward(door, gain):
    def forward(m, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(m.net(gain * x).sum(), x, create_graph=True)[0]

    model = door(Net(forward, net=net()))
    model(batch()).square().mean().backward()
    return (flat_gradient(model),)


@loop
def meta_learning_with_fast_weights(door, gain):
    model, x = door(net()), batch(gain)
    weights = dict(model.named_parameters())
    for _ in range(2):
        loss = functional_call(model, weights, x).square().mean()
        found = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {
            name: weights[name] - 0.1 * each for name, each in zip(weights, found, strict=True)
        }
    (functional_call(model, weights, x) - 1).square().mean().backward()
    return (flat_gradient(model),)


@loop
def graph_from_a_closure_that_no_walk_finds(door, gain):
    source = batch().requires_grad_()
    hidden = itertools.repeat(source.tanh())
    model = door(Net(lambda m: m.net(gain * next(hidden)), net=net()))
    (model().square().mean() + next(hidden).mean()).backward()
    return flat_gradient(model), source.grad


@loop
def checkpoints_around_the_model(door, gain):
    model, x = door(nn.Sequential(net(4), nn.Dropout(0.2), net())), batch().requires_grad_()
    for reentrant in (False, True):
        outer = checkpoint(lambda x: model(gain * x).sin(), x, use_reentrant=reentrant)
        outer.square().mean().backward()
    return flat_gradient(model), x.grad


@loop
def checkpoint_of_a_librarys_own(door, gain):
    class Recomputed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, module, x):
            ctx.module, ctx.x, ctx.on = module, x, torch.is_autocast_enabled("cpu")
            ctx.dtype = torch.get_autocast_dtype("cpu")
            return module(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad(), torch.autocast("cpu", ctx.dtype, ctx.on):
                output = ctx.module(x := ctx.x.detach().requires_grad_())
            output.backward(gradient)
            return None, x.grad

    model = door(Net(lambda m, x: Recomputed.apply(m.b, m.a(x)), a=net(4), b=net()))
    for _ in range(2):
        model(batch(gain)).square().mean().backward()
    return (flat_gradient(model),)


@loop
def model_changes_between_forward_and_backward(door, gain):
    """As in a GAN's loop. The backward pass needs another scale, and so a replay."""
    model, x = nn.Sequential(net(4), nn.BatchNorm1d(4), nn.Dropout(0.5), net()), batch(gain)
    door(model)
    loss = model(x).square().mean()
    model.eval()[3].requires_grad_(False)
    drawn = torch.rand(4)
    loss.backward()
    assert not model.training and model[1].num_batches_tracked == 1
    return flat_gradient(model), drawn, torch.rand(4), model[1].running_mean


@loop
def input_buffer_is_reused_before_backward(door, gain):
    model, x = door(Net(lambda m, x: m.net(gain * x), net=net())), batch()
    loss = 1e4 * model(x).sum()
    x.zero_()
    loss.backward()
    return (flat_gradient(model),)


@loop
def sparse_and_broadcast_gradients(door, gain):
    def forward(m, index):
        return m.net(gain * m.table(index)) + m.offset.sum()

    table, offset = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.zeros(3))
    model = door(Net(forward, net=net(), table=table, offset=offset))
    model(torch.arange(8)).square().mean().backward()
    assert table.weight.grad.is_sparse
    return (flat_gradient(model),)


@loop
def lazy_and_added_layers(door, gain):
    model, x = door(nn.Sequential(nn.LazyLinear(8), nn.LayerNorm(8))), batch(gain)
    head = nn.Linear(8, 1)
    model(x).sin().mean().backward()
    model.append(head)
    model(x).square().mean().backward()
    return (flat_gradient(model),)


@loop
def evaluation_leaves_fp32_everywhere(door, gain):
    model, features = door(net(2)), []
    model[3].register_forward_hook(lambda module, args, output: features.append(output))
    with torch.inference_mode():
        return model(batch(gain)), torch.stack(features)


@loop
def other_weights_are_swapped_in_before_backward(door, gain):
    model, x = door(net()), batch(gain)
    for _ in range(3):
        model.zero_grad()
        output = model(x)
        for sign in (1, -1):
            model[3].weight.data += sign
            if sign == 1:
                with torch.no_grad():
                    target = model(x)
        F.mse_loss(output, target + 1).backward()
    return (flat_gradient(model),)


@loop
def shallow_copy_has_its_own_weights(door, gain):
    model, x = door(net()), batch(gain)
    clone = copy.copy(model)
    clone._modules = {**model._modules, "3": copy.copy(model[3])}
    clone[3]._parameters = {name: -3 * each for name, each in model[3]._parameters.items()}
    (output := clone(x)).square().mean().backward()
    return output, flat_gradient(model), model(x)


@loop
def class_is_patched_after_the_first_call(door, gain):
    class Patched(nn.Linear):
        pass

    model, x = door(net()), batch(gain)
    outputs = [model(x)]
    model[3].__class__ = Patched
    Patched.forward = lambda self, x: -F.linear(x, self.weight)
    return *outputs, model(x)


def with_features(door, gain):
    def forward(m, x):
        first = m.first(gain * x)
        second = m.second(first)
        return m.last(second) + first.mean(), second, first

    return door(Net(forward, first=net(4), second=net(4), last=net()))


@loop
def gradients_of_features_are_asked_for(door, gain):
    model = with_features(door, gain)
    score, second, first = model(batch())
    loss = score.square().mean() + second.square().mean()
    found = torch.autograd.grad(loss, [first, second, model.first[3].weight], create_graph=True)
    (loss + 100 * found[0].square().sum()).backward()
    return *found, flat_gradient(model)


@loop
def features_retain_and_change_their_gradients(door, gain):
    model, kept = with_features(door, gain), []
    model.last[2].register_forward_hook(lambda m, args, y: kept.append(y) or y.retain_grad())
    score, second, first = model(batch())
    first.retain_grad()
    second.register_hook(lambda gradient: -2 * gradient)
    del second
    (score.square().mean() + first.mean()).backward()
    return first.grad, kept[0].grad, flat_gradient(model)


@loop
def penalty_on_an_earlier_call_of_a_model_that_keeps_a_graph(door, gain):
    model, real = net(), batch().requires_grad_()
    nn.utils.spectral_norm(model[3])
    door(model)
    scores = model(gain * real), model(batch(gain))
    (slope,) = torch.autograd.grad(scores[0].sum(), real, create_graph=True)
    (scores[1].mean() + slope.square().mean()).backward()
    return flat_gradient(model), model[3].weight_u


@loop
def jacobian_in_one_batched_pass(door, gain):
    model = door(net(3))
    return (torch.autograd.functional.jacobian(model, gain * torch.randn(4), vectorize=True),)


@loop
def hessians_in_batched_passes(door, gain):
    model, x = door(net()), torch.randn(4)
    first, second = (
        torch.autograd.functional.hessian(
            lambda x: model(gain * x).sum(), x, create_graph=each, vectorize=True
        )
        for each in (False, True)
    )
    second.square().sum().backward()
    return first, second, flat_gradient(model)


@loop
def gradient_of_a_slice_that_feeds_another_output(door, gain):
    def forward(m, x):
        both = m.encoder(gain * x)
        mean, spread = both[:, :4], both[:, 4:]
        return m.decoder(mean + spread.exp()), mean, spread

    output, mean, spread = door(Net(forward, encoder=net(8), decoder=net()))(batch())
    return torch.autograd.grad(output.sum() + mean.square().sum(), [mean, spread])


@loop
def two_inputs_with_graphs_in_nested_checkpoints(door, gain):
    def inner(x):
        return model(x.sin(), [x.cos(), gain * x])

    model = door(Net(lambda m, a, b: m.a(b[1]) * m.b(a + b[0]), a=net(4), b=net(4)))
    x, run = batch().requires_grad_(), functools.partial(checkpoint, use_reentrant=False)
    run(lambda x: inner(run(inner, x)), x).square().mean().backward()
    return flat_gradient(model), x.grad


@loop
def output_is_complex(door, gain):
    model = door(Net(lambda m, x: torch.fft.rfft(m.net(x)), net=net(8)))
    model(batch(gain)).abs().mean().backward()
    return (flat_gradient(model),)


@loop
def output_is_only_an_index(door, gain):
    model = door(Net(lambda m, x: m.net(x).argmax(-1), net=net(2)))
    model(batch())
    return (1.0 + model(gain * torch.eye(4)),)


@loop
def model_replaces_its_own_nan(door, gain):
    model = door(Net(lambda m, x: m.net(x).nan_to_num() + m.offset, net=net(), offset=1.0))
    model(batch(gain)).square().mean().backward()
    return (flat_gradient(model),)


@loop
def hook_is_removed_before_a_replay(door, gain):
    model = door(net())
    with model[2].register_forward_hook(lambda module, args, output: -3 * output):
        output = model(batch(gain))
    output[0, 0].backward()  # All of the scale falls on one element, which overflows.
    assert not model[2]._forward_hooks
    return (flat_gradient(model),)


@loop
def hooks_are_registered_by_the_first_call(door, gain):
    """As transformers does, to collect hidden states."""

    def forward(m, x):
        if not m.ready:
            m.net[2].register_forward_hook(lambda module, args, output: m.states.append(output))
            m.net[3].weight.register_hook(lambda gradient: 2 * gradient)
        m.ready, m.states = True, []
        return m.net(gain * x), torch.stack(m.states)

    model = door(Net(forward, net=net(), ready=False))
    for _ in range(2):
        output, states = model(batch())
        output.square().mean().backward()
    return flat_gradient(model), states


@loop
def calls_fill_the_callers_buffer(door, gain):
    model = door(Net(lambda m, x, out, i: out.__setitem__(i, m.net(gain * x)), net=net()))
    out = torch.zeros(3, 16, 1)
    for index in range(3):
        model(batch(), out, index)
    out[:, 0].sum().backward()
    return (flat_gradient(model),)


@loop
def forward_is_a_childs(door, gain):
    child, model = door(net()), nn.Module()
    model.forward = child.forward
    return (model(batch(gain)),)


# ---- Faults


def test_gradients_of_the_weights_alone_take_no_replay_for_other_outputs():
    model = with_features(lambda each: wrap(each, audit_every=0), 1)
    passes = passes_of(model.last)
    for _ in range(2):
        passes()
        outputs = model(batch())
        torch.autograd.grad(outputs[0].square().mean(), list(model.parameters()))
    assert passes() == 1


def test_whoever_asks_for_a_bad_batchs_gradient_gets_zeros():
    model, x = wrap(net()), batch(math.nan).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (slope.square().sum() + model(x).sum()).backward()
    assert not slope.any() and not x.grad.any() and model[0].weight.grad is None


def test_a_call_is_audited_before_its_outputs_leave():
    torch.manual_seed(0)
    model = Net(lambda m, t: m.head(m.angle(t).sin()), angle=nn.Linear(1, 8), head=nn.Linear(8, 64))
    expected = model(time := 1e4 * torch.rand(16, 1))
    assert relative_error(wrap(model)(time).detach(), expected.detach()) < 0.01
    assert guard_of(model).promoted == ["angle"]


def test_calls_that_leave_their_outputs_in_an_argument_are_audited():
    def forward(m, data):
        data["y"] = m.head(m.angle(data["time"]).sin())

    torch.manual_seed(0)
    model = wrap(Net(forward, angle=nn.Linear(1, 8).requires_grad_(False), head=nn.Linear(8, 64)))
    for longest in (1, 1e4, 1e4):
        pair = [{"time": longest * torch.rand(16, 1)} for _ in range(2)]
        sum(model(each) or each["y"].square().mean() for each in pair).backward()
    assert "angle" in guard_of(model).promoted


@pytest.mark.parametrize("odd", [math.nan, math.inf])
def test_an_output_that_fp32_leaves_non_finite_costs_no_batch(odd):
    def forward(m, x):
        y = m.net(x)
        return y, y.masked_fill(y > 0, odd)

    torch.manual_seed(0)
    model = Net(forward, net=net(4))
    twin, passes = copy.deepcopy(model), passes_of(wrap(model, audit_every=0).net)
    for gain in (1, 1, 1, BEYOND_HALF, *[1] * 20):
        x, _ = batch(gain), passes()
        for each in (model, twin):
            each.zero_grad()
            scores, distances = each(x)
            (scores.mean() + (0 if math.isnan(odd) else (-distances).exp().mean())).backward()
        assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01
    assert passes() == 1 and guard_of(model).promoted == ["net.0"]
    model(batch(math.nan))
    assert guard_of(model).summary()["dropped_steps"] == 1


def test_a_call_that_does_not_repeat_loses_one_batch_and_then_keeps_its_graph():
    torch.manual_seed(0)
    gains = itertools.count(1000)  # Each call differs from the last by a thousandth.
    model = wrap(Net(lambda m, x: next(gains) / 1000 * m.net(x), net=net(64)), audit_every=0)
    guard = guard_of(model)
    for expected_drops in (1, 1):
        state = guard.state_dict()
        for each in state["losses"]:
            each["scale"]["value"] = 2.0**16
        guard.load_state_dict(state)
        model(batch()).mean().backward()
        model.zero_grad()
        model(batch())[0, 0].backward()  # All of the scale falls on one element, which overflows.
        assert guard.summary()["dropped_steps"] == expected_drops
    assert model.net[3].bias.grad[0] == pytest.approx(1, rel=0.02)
    assert sum("cannot be repeated" in each.message for each in guard.events) == 1


def test_a_healthy_step_is_one_pass_with_one_host_read_in_forward():
    model = wrap(net())
    passes = passes_of(model[0])
    model(batch()).square().mean().backward()
    assert passes() <= 5
    for _ in range(3):
        model(batch()).square().mean().backward()
    passes()
    with HostReads() as reads:  # A mode sees nothing of backward, where the other read is.
        model(batch()).square().mean().backward()
    assert (passes(), reads.count) == (1, 1)


def test_a_model_that_is_sharded_after_wrap_trains_on_one_rank(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        model, x = two_ranks.sharded(wrap(two_ranks.Model())), torch.randn(16, 4)
        for gain in (1, 1e6, math.nan):
            model(gain * x).square().mean().backward()
        summary = guard_of(model).summary()
        assert summary["promoted"] == ["first"] and summary["half_fraction"] > 0.9
        assert all(each.grad.to_local().isfinite().all() for each in model.parameters())
    finally:
        dist.destroy_process_group()


def test_losses_of_any_size_need_no_replay():
    model = wrap(net(), audit_every=0)
    twin, passes = unwrap(copy.deepcopy(model)), passes_of(model[0])
    x = batch()
    for index, weight in enumerate((1, 1e-12, 1e9, 1)):
        for each in (model, twin):
            each.zero_grad()
            (weight * each(x).square().mean()).backward()
        assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01
        assert passes() == 1 or not index


@pytest.mark.parametrize("where", ["input", "label"])
def test_a_bad_batch_costs_only_itself_and_is_counted_once(where):
    def forward(m, x):
        m.auxiliary, m.seen["mean"] = m.net(x).square().mean(), x.mean()
        return m.net(x)

    model = Net(forward, net=net(4), last=net(), gain=nn.Parameter(torch.ones(())), seen={})
    wrap(model)

    def step(x, y):
        loss = F.mse_loss(model.gain * model.last(model(x)), y) + model.auxiliary
        loss.backward()
        return loss

    x, y = batch(), torch.randn(16, 1)
    step(x, y)
    before = flat_gradient(model)
    bad = (math.nan * x, y) if where == "input" else (x, math.nan * y)
    assert step(*bad).isnan() and guard_of(model).summary()["dropped_steps"] == 1
    assert flat_gradient(model).isfinite().all() and model.seen["mean"].isfinite()
    assert where == "label" or torch.equal(flat_gradient(model), before)
    assert step(x, y).isfinite()


def test_a_run_of_bad_batches_stops_even_if_the_loop_skips_them():
    model = wrap(net(), max_bad_steps=3)
    with pytest.raises(DivergenceError, match="3 batches in a row"):
        for _ in range(3):
            assert model(batch(math.nan)).isnan().all()


@pytest.mark.parametrize("kind", [torch.amp.GradScaler, safetrain.GradScaler])
def test_an_outer_scaler_sees_its_overflow_and_a_bad_batch(kind):
    model, scaler = wrap(net()), kind("cpu", init_scale=2.0**30)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for gain, weight in ((1, 1e20), (math.nan, 1)):
        before, scale = copy.deepcopy(model.state_dict()), scaler.get_scale()
        optimizer.zero_grad()
        scaler.scale(weight * model(batch(gain)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        assert scaler.get_scale() < scale
    assert guard_of(model).summary()["dropped_steps"] == 1


def test_a_bug_reaches_the_caller_and_changes_nothing():
    model = wrap(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(5, 1)))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(batch())
    assert model[0].num_batches_tracked == 0


def test_a_second_backward_is_refused_as_in_fp32():
    loss = wrap(net())(batch()).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_tensor_that_slips_out_is_not_differentiated_unchecked():
    model, slipped = wrap(net()), io.BytesIO()
    model[2].register_forward_hook(lambda module, args, output: setattr(slipped, "x", output))
    model(batch())
    with pytest.raises(PrecisionError, match="cannot follow"):
        slipped.x.float().sum().backward()


def test_a_model_that_a_line_search_steps_runs_in_fp32_with_one_line():
    model, x = net(), batch()
    twin = copy.deepcopy(model)
    for each in (wrap(model), twin):
        optimizer = torch.optim.LBFGS(each.parameters(), max_iter=5, line_search_fn="strong_wolfe")
        optimizer.step(lambda: (loss := each(x).square().mean()).backward() or loss.detach())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert [event.kind for event in guard_of(model).events] == ["fp32_model"]


def test_a_call_on_the_meta_device_decides_nothing():
    model = wrap(net().to("meta"))
    model(torch.empty(3, 4, device="meta")).sum().backward()
    seen = dtypes_in(model.to_empty(device="cpu"))
    model.load_state_dict(net().state_dict())
    model(batch())
    assert seen == [torch.float16] and not guard_of(model).events


def test_every_policy_field_applies():
    with pytest.raises(PrecisionError, match=r"0 \(linear\) reached"):
        wrap(net(), on_overflow="raise")(batch(BEYOND_HALF))
    model = wrap(net(), on_overflow="skip")
    model(batch(BEYOND_HALF)).sum().backward()
    assert model[3].weight.grad is None and not guard_of(model).promoted
    model = wrap(net(), safetrain.Policy(fp32_modules=["0"], adam_eps=1e-4))
    optimizer = torch.optim.Adam(model.parameters())
    model(batch(BEYOND_HALF)).sum().backward()
    optimizer.step()
    assert optimizer.param_groups[0]["eps"] == 1e-4 and not guard_of(model).promoted


@pytest.mark.parametrize(
    ("given", "outer", "expected"),
    [
        ({}, None, torch.float16),
        ({}, torch.bfloat16, torch.bfloat16),
        ({"dtype": "fp16"}, torch.bfloat16, torch.float16),
        ({"dtype": "fp32"}, None, torch.float32),
    ],
)
def test_an_autocast_block_chooses_only_a_dtype_that_was_not_given(given, outer, expected):
    model, seen = wrap(net(), **given), set()
    model[0].register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    with torch.autocast("cpu", outer, enabled=outer is not None):
        output = model(batch())
    assert seen == {expected} and output.dtype is torch.float32
    output.sum().backward()
    assert flat_gradient(model).isfinite().all()


def test_an_autocast_that_decorates_forward_chooses_the_dtype():
    model = net()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    assert wrap(model)(batch()).dtype is torch.float32
    assert guard_of(model).summary()["dtype"] == "bf16"


def dtypes_in(model):
    seen = []
    model[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    return seen


def test_a_call_outside_any_block_has_the_dtype_of_training():
    model = wrap(net())
    seen = dtypes_in(model)
    for trains, expected in (False, torch.float16), (True, torch.bfloat16):
        with torch.set_grad_enabled(trains), torch.autocast("cpu", torch.bfloat16):
            model(batch())
        with torch.no_grad():
            model(batch())
        assert seen[-2:] == [torch.bfloat16, expected]


def test_a_part_follows_the_autocast_that_decorates_the_whole():
    model = wrap(nn.Sequential(net()))
    model.forward, seen = torch.autocast("cpu", torch.bfloat16)(model.forward), dtypes_in(model[0])
    with torch.no_grad():
        model[0](batch(BEYOND_HALF))
    assert seen == [torch.bfloat16] and not guard_of(model).promoted


# ---- It stays an ordinary model


def promoted_net():
    model = wrap(net())
    model(batch(BEYOND_HALF)).sum().backward()
    assert guard_of(model).promoted == ["0"]
    return model


def test_its_signature_and_keys_are_unchanged_and_unwrap_leaves_nothing():
    model, plain = promoted_net(), net()
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert model.state_dict().keys() == plain.state_dict().keys()
    plain.load_state_dict(unwrap(model).state_dict())
    assert torch.equal(model(x := batch()), plain(x)) and b"safetrain" not in pickle.dumps(model)
    with pytest.raises(ConfigError, match="not wrapped"):
        guard_of(model)


def test_promotions_go_with_a_state_dict_a_copy_and_the_guards_state():
    model, file = promoted_net(), io.BytesIO()
    torch.save({"model": model.state_dict(), "guard": guard_of(model).state_dict()}, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    first, second = wrap(net()), wrap(net())
    first.load_state_dict(saved["model"])
    guard_of(second).load_state_dict(saved["guard"])
    for each in (first, second, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert guard_of(each).promoted == ["0"] and guard_of(each) is not guard_of(model)
    assert guard_of(copy.deepcopy(model[0])).promoted == ["_root_"]


def test_wrapping_again_works_or_names_the_remedy():
    model = promoted_net()
    guard = guard_of(model)
    assert guard_of(wrap(model)) is guard is guard_of(wrap(model[0]))
    for refused, remedy in {
        lambda: wrap(model, dtype="bf16"): "unwrap",
        lambda: wrap(model[0], dtype="bf16"): "a part of",
        lambda: unwrap(model[0]): "the whole",
        lambda: safetrain.MixedPrecision(model): "unwrap",
        lambda: wrap([model]): "one nn.Module",
    }.items():
        with pytest.raises(ConfigError, match=remedy):
            refused()
    assert guard_of(wrap(nn.ModuleDict({"body": model}))).promoted == ["body.0"]


def test_tracers_and_transforms_get_the_fp32_model():
    model, x = promoted_net(), batch()
    expected = unwrap(copy.deepcopy(model))(x)
    scripted = torch.jit.script(model)
    for traced in (torch.export.export(model, (x,)).module(), torch.vmap(model), scripted):
        torch.testing.assert_close(traced(x), expected)


# ---- Memory


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_call_keeps_nothing_alive(differentiated):
    gc.disable()
    try:
        model, x = wrap(net()), batch()
        references = [weakref.ref(x)]
        model[2].register_forward_hook(lambda m, args, y: setattr(m, "y", weakref.ref(y)))
        loss = model(x).square().mean()
        references.append(model[2].y)
        if differentiated:
            loss.backward()
        else:
            del loss
        del x
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_model_that_keeps_an_output_can_be_freed():
    def forward(m, x):
        m.hidden = m.first(x)
        return m.last(m.hidden)

    model = wrap(Net(forward, first=net(4), last=net()))
    model(batch()).mean().backward()
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_state_left_on_the_model_does_not_chain_its_calls():
    def forward(m, x):
        m.auxiliary = m.net(x).square().mean()

    model, references = wrap(Net(forward, net=net())), []
    for _ in range(6):
        model(x := batch())
        references.append(weakref.ref(x))
    assert [each() is None for each in references] == [True] * 5 + [False]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_gradient_that_is_truly_zero_raises_no_alarm_when_it_is_differentiated(dtype):
    """A batch norm cancels the bias before it, as in MAML's usual network."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 8))
    wrapped, x = safetrain.wrap(copy.deepcopy(plain), dtype=dtype), torch.randn(16, 8)
    for model in (plain, wrapped):
        loss = model(x).square().mean()
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in slopes).backward()
    found, expected = (each[0].weight.grad for each in (wrapped, plain))
    assert (found - expected).norm() < 0.03 * expected.norm()
    assert not safetrain.guard_of(wrapped).promoted
