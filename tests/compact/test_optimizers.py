import copy
import functools
import io

import pytest
import safetensors.torch
import torch
from torch import nn, optim

import safetrain
from safetrain.errors import ConfigError
from tests.compact.rigs import DOORS, Run, batch, error, gradients, loss_of, masters, network, pair


class Lion(optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                if not state:
                    state["momentum"] = torch.zeros(p.shape, dtype=p.dtype)
                p.data.add_(state["momentum"].lerp(p.grad, 0.1).sign(), alpha=-group["lr"])
                state["momentum"].lerp_(p.grad, 0.01)


class Normalised(optim.Optimizer):
    """It counts its steps, and takes a norm over all gradients."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        (group,) = self.param_groups
        group["count"] += 1
        slopes = [p.grad for p in group["params"]]
        norm = torch.stack(torch._foreach_norm(slopes)).norm()
        torch._foreach_add_(group["params"], slopes, alpha=-group["lr"] / group["count"] / norm)


class Counting(optim.AdamW):
    def step(self, closure=None):
        self.calls = getattr(self, "calls", 0) + 1
        return super().step(closure)


class Lookahead(optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = optim.AdamW(parameters, lr)
        super().__init__(self.inner.param_groups, {})
        self.slow, self.count = [p.detach().clone() for p in self.param_groups[0]["params"]], 0

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        self.count += 1
        for slow, p in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.count % 2 == 0:
                p.copy_(slow.lerp_(p, 0.5))


def made(kind, **options):
    return functools.partial(kind, **{"lr": 1e-5, **options})


EXACT = {
    "SGD": made(optim.SGD),
    "SGD with momentum": made(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "fused SGD": made(optim.SGD, momentum=0.9, fused=True),
    "RMSprop": made(optim.RMSprop, centered=True, foreach=True),
    "amsgrad": made(optim.Adam, amsgrad=True),
    **{name: made(getattr(optim, name)) for name in ("Adagrad", "Adafactor", "NAdam", "ASGD")},
    "LaProp": made(safetrain.optim.LaProp),
    "Lion": made(Lion),
    "Normalised": made(Normalised),
    "a subclass": made(Counting),
}
ADAMS = {
    "Adam": made(optim.Adam, weight_decay=0.5),
    "AdamW": made(optim.AdamW, weight_decay=5.0, betas=(0.999, 0.9999)),
    "fused, maximising": made(optim.AdamW, fused=True, maximize=True),
    "safetrain's": made(safetrain.optim.AdamW),
    "inside another": made(Lookahead),
}


def on_the_same_gradients(make, steps):
    compact, plain = pair()
    start, optimizers = masters(plain), [make(each.parameters()) for each in (compact, plain)]
    for _ in range(steps):
        for ours, theirs in zip(compact.parameters(), plain.parameters(), strict=True):
            ours.grad = (torch.randn(ours.shape) + 0.3).bfloat16()
            theirs.grad = ours.grad.float()
        for each in optimizers:
            each.step()
    assert {each.dtype for each in compact.parameters()} == {torch.bfloat16}
    return masters(compact) - start, masters(plain) - start


@pytest.mark.parametrize("name", EXACT)
def test_an_optimizer_gives_the_masters_its_fp32_update(name):
    found, expected = on_the_same_gradients(EXACT[name], 4)
    assert expected.any() and torch.equal(found, expected)


@pytest.mark.parametrize("name", ADAMS)
def test_adams_kernel_follows_torchs(name):
    assert error(*on_the_same_gradients(ADAMS[name], 20)) < 0.01


def test_bf16_moments_decay_as_fp32_ones_do():
    model = safetrain.wrap(nn.Linear(64, 64, bias=False), weights="compact")
    optimizer = optim.Adam(model.parameters(), lr=0.0, betas=(0.999, 0.999))
    for size in [1000.0] + [0.0] * 300:
        model.weight.grad = torch.full_like(model.weight, size)
        optimizer.step()
    state = optimizer.state[model.weight]
    for name, first in {"exp_avg": 1, "exp_avg_sq": 1000}.items():
        assert float(state[name].float().mean()) == pytest.approx(first * 0.999**300, rel=0.01)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop])
def test_steps_far_below_bf16s_spacing_reach_fp32s_gain(door, kind):
    make, test = made(kind, lr=5e-4 if kind is optim.SGD else 2e-5), batch(-1, 256)

    def gain(door, model):
        Run(door, model, make).train(range(25))
        trained = network()
        nn.utils.vector_to_parameters(masters(model), trained.parameters())
        with torch.no_grad():
            return float(loss_of(network().bfloat16().float(), *test) - loss_of(trained, *test))

    expected = gain(None, network().bfloat16().float())
    assert gain(door, network().bfloat16()) == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("model", [network, lambda: network().half()])
def test_fp16_computes_from_the_masters(door, model):
    start, make = masters(model()), made(optim.AdamW)
    found = masters(Run(door, model(), make, dtype="fp16", audit_every=4).train(range(5)).model)
    expected = masters(Run(None, model().float(), make).train(range(5)).model)
    assert error(found - start, expected - start) < 0.02


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    assert b"safetrain.compact" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("name", ["AdamW", "safetrain's", "SGD", "RMSprop", "amsgrad", "Lion"])
@pytest.mark.parametrize("saved", [through_torch, through_safetensors])
@pytest.mark.parametrize("order", [1, -1])
def test_state_dicts_resume_bit_for_bit_in_either_order(name, saved, order):
    make = {**EXACT, **ADAMS}[name]
    first, second = Run("wrap", network(), make).train(range(2)), Run("wrap", network(1), make)
    loads = [
        (second.model, saved(first.model.state_dict())),
        (second.optimizer, through_torch(first.optimizer.state_dict())),
    ]
    for target, state in loads[::order]:
        target.load_state_dict(state)
    assert torch.equal(*(masters(each.train(range(2, 4)).model) for each in (first, second)))


def test_low_bits_are_not_given_to_other_weights():
    first, second = Run("wrap", network()).train(range(1)), Run("wrap", network(1))
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    assert torch.equal(masters(second.model[0]), masters(network(1)[0]))


def test_a_run_changes_between_fp32_and_compact_weights():
    make, start = made(optim.AdamW), masters(network())
    run = Run(None, network(), make).train(range(3))
    safetrain.wrap(run.model, weights="compact")
    safetrain.unwrap(run.train(range(3, 6)).model)
    plain = Run(None, copy.deepcopy(run.model), make)
    plain.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    expected = masters(Run(None, network(), make).train(range(9)).model)
    for each in (run, plain):
        assert {type(p) for p in each.model.parameters()} == {nn.Parameter}
        assert error(masters(each.train(range(6, 9)).model) - start, expected - start) < 0.03


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("in_place", [False, True])
def test_many_small_gradients_add_up(door, in_place):
    run, (x, y) = Run(door, network()), batch(0)
    run.model[0].weight.register_hook(lambda gradient: 2 * gradient)
    run.backward(x, y)
    single = gradients(run.model)
    run.optimizer.zero_grad(set_to_none=not in_place)
    run.backward(x, y)
    for _ in range(32):
        run.backward(x, y, weight=2**-10)  # Each is under half of the sum's spacing.
    torch.testing.assert_close(gradients(run.model), single * (1 + 2**-5), rtol=2**-8, atol=0)


def test_the_gradients_of_many_calls_add_up_in_one_backward_pass():
    run, (x, y) = Run("wrap", network()), batch(0)
    run.backward(x, y)
    single = gradients(run.model)
    run.optimizer.zero_grad()
    sum(weight * loss_of(run.model, x, y) for weight in [2**-10] * 32 + [1]).backward()
    torch.testing.assert_close(gradients(run.model), single * (1 + 2**-5), rtol=2**-7, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_step_an_edit_and_a_state_dict_inside_an_autocast_block_see_the_masters():
    def moved(is_inside):
        run = Run("MixedPrecision", network(), made(optim.SGD))
        run.backward(*batch(0))
        with run.precision.autocast() if is_inside else torch.enable_grad():
            run.model[0].weight.detach()[1:].mul_(1.0001)
            assert len(run.optimizer.state_dict()["low_bits"]) == 8
        with run.precision.autocast() if is_inside else torch.enable_grad():
            run.optimizer.step()
        return masters(run.model)

    assert torch.equal(moved(True), moved(False))


def test_autograd_grad_leaves_the_sum_alone():
    run = Run("wrap", network())
    run.backward(*batch(0))
    before = gradients(run.model)
    found = torch.autograd.grad(loss_of(run.model, *batch(0)), list(run.model.parameters()))
    assert torch.equal(gradients(run.model), before)
    assert torch.equal(torch.cat([each.float().flatten() for each in found]), before)


@pytest.mark.parametrize("door", DOORS)
def test_clipping_hooks_closures_and_a_schedule_work(door):
    def moved(door):
        run = Run(door, network(), made(optim.SGD, lr=1e-2))
        schedule = optim.lr_scheduler.ExponentialLR(run.optimizer, 0.5)
        calls = []
        run.optimizer.register_step_post_hook(lambda *_: calls.append(masters(run.model)))

        def closure():
            run.optimizer.zero_grad()
            run.backward(*batch(0))
            assert nn.utils.clip_grad_norm_(run.model.parameters(), 0.01) > 0.1
            return 7

        for _ in range(3):
            assert run.optimizer.step(closure) == 7
            schedule.step()
        assert len(calls) == 3
        return calls[-1] - masters(network())

    assert error(moved(door), moved(None)) < 0.03


@pytest.mark.parametrize("kind", [optim.AdamW, safetrain.optim.AdamW, made(optim.SGD, fused=True)])
@pytest.mark.parametrize("scaler", [torch.amp.GradScaler, safetrain.GradScaler])
def test_a_grad_scaler_unscales_and_skips(kind, scaler):
    def moved(door):
        run, scaling = Run(door, network(), made(kind, weight_decay=0.1)), scaler("cpu")
        for weight in (1.0, torch.inf, 1.0):
            run.optimizer.zero_grad()
            scaling.scale(weight * loss_of(run.model, *batch(0))).backward()
            scaling.step(run.optimizer)
            scaling.update()
        return masters(run.model) - masters(network())

    assert error(moved("wrap"), moved(None)) < 0.15  # Adam's first steps are signs.


def test_odd_weights_are_updated():
    def moved(**options):
        torch.manual_seed(0)
        parts = {
            "conv": nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last),
            "odd": nn.ParameterList([torch.ones(()), torch.ones(0), torch.randn(4, 6)[:, ::2]]),
            "wide": nn.Linear(2, 2).double(),
        }
        model = nn.ModuleDict(parts)
        start, optimizer = masters(model), optim.AdamW(model.parameters(), 1e-4)
        options and safetrain.wrap(model, **options)
        for _ in range(2):
            for each in model.parameters():
                each.grad = torch.randn(each.shape).bfloat16().to(each.dtype)
            optimizer.step()
        return masters(model) - start

    assert error(moved(weights="compact"), moved()) < 0.01


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_are_served(dtype, kind, caplog):
    def trained(**options):
        torch.manual_seed(0)
        model = kind(10, 4, sparse=True)
        optimizer = optim.SparseAdam(model.parameters(), 1e-5)
        options and safetrain.wrap(model, **options)
        model(torch.tensor([[1, 3]])).sum().backward()
        optimizer.step()
        return masters(model)

    assert torch.equal(trained(weights="compact", dtype=dtype), trained()) and not caplog.text


@pytest.mark.filterwarnings("ignore:Using backward")
def test_an_optimizer_may_differentiate_the_gradients():
    class Curved(optim.SGD):
        @torch.no_grad()
        def step(self):
            weights = self.param_groups[0]["params"]
            slopes = [each.grad for each in weights]
            products = torch.autograd.grad(slopes, weights, list(map(torch.ones_like, weights)))
            for weight, product in zip(weights, products, strict=True):
                weight.sub_(product, alpha=1e-5)

    def moved(door):
        run = Run(door, network(), Curved)
        loss_of(run.model, *batch(0)).backward(create_graph=True)
        run.optimizer.step()
        return masters(run.model) - masters(network())

    assert error(moved("wrap"), moved(None)) < 0.03


class ByAddress(optim.SGD):
    def step(self, closure=None):
        self.param_groups[0]["params"][0].data_ptr()


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("kind", [optim.LBFGS, ByAddress])
def test_what_cannot_be_served_is_refused_by_name_before_any_update(door, kind):
    model = network()
    with pytest.raises(ConfigError, match=f'{kind.__name__}.*weights="fp32"'):
        run = Run(door, model, kind)
        run.optimizer.step(lambda: run.backward(*batch(0)))
    assert torch.equal(masters(model), masters(network()))


def test_an_extension_that_writes_past_the_low_bits_stops_the_run():
    class Extension(optim.SGD):
        def step(self, closure=None):
            with torch._C.DisableTorchFunction():
                self.param_groups[0]["params"][0].data.add_(1)

    with pytest.raises(ConfigError, match="Extension updates the weights' memory"):
        Run("wrap", network(), Extension).train(range(1))
