"""Loops that go wrong around gradient scaling. Each, unscaled, is its own reference."""

import copy
import math
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safetrain
from safetrain.errors import ConfigError

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
pytestmark = pytest.mark.filterwarnings("error:GradScaler")


class Rig:
    """A seeded linear regression, in fp16 autocast unless the scaler is disabled."""

    def __init__(self, kind=safetrain.GradScaler, device="cpu", **options):
        torch.manual_seed(0)
        self.device, self.model = device, nn.Linear(4, 1).to(device)
        self.x = torch.randn(16, 4).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.scaler = kind(device, **{"init_scale": 1024.0, **options})

    def loss(self, gain=1.0):
        with torch.autocast(self.device, torch.float16, enabled=self.scaler.is_enabled()):
            return F.mse_loss(self.model(gain * self.x), self.x.sum(1, keepdim=True))

    def backward(self, gain=1.0):
        loss = self.loss(gain)
        self.scaler.scale(loss).backward()
        return loss

    def closure(self, gain=1.0):
        self.optimizer.zero_grad()
        return self.backward(gain)

    def unscale(self):
        self.scaler.unscale_(self.optimizer)

    def finish(self):
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def step(self, gain=1.0):
        self.closure(gain)
        self.finish()

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach().float()


def update_without_step(rig):
    rig.backward()
    rig.scaler.update()
    rig.backward()
    rig.finish()


def fp16_parameters(rig, dtype=torch.float16):
    rig.model.to(dtype if rig.scaler.is_enabled() else torch.float32)
    rig.step()


def bf16_parameters(rig):
    fp16_parameters(rig, torch.bfloat16)


def unscale_twice_and_after_the_step(rig):
    rig.backward()
    rig.unscale()
    rig.unscale()
    rig.scaler.step(rig.optimizer)
    rig.unscale()
    rig.finish()


def backward_after_unscale(rig, set_to_none=True):
    rig.backward(math.nan)
    rig.unscale()
    rig.optimizer.zero_grad(set_to_none)
    rig.backward()
    rig.finish()


def backward_into_zeroed_gradients_after_unscale(rig):
    backward_after_unscale(rig, set_to_none=False)


def accumulate_and_unscale_each_time(rig):
    for gain in (1.0, 0.5, 2.0):
        rig.backward(gain)
        rig.unscale()
        rig.scaler.update()
    rig.finish()


def accumulate_into_some_parameters_after_unscale(rig):
    rig.backward()
    rig.unscale()
    rig.scaler.scale(rig.model.bias.square().sum()).backward()
    rig.finish()


def unscaled_penalty_after_unscale(rig):
    rig.backward()
    rig.unscale()
    rig.model.weight.square().sum().backward()
    rig.finish()


def one_graph_backward_twice(rig):
    scaled = rig.scaler.scale(rig.loss())
    scaled.backward(retain_graph=True)
    rig.unscale()
    rig.scaler.update()
    scaled.backward()
    rig.finish()


def clip_after_an_unrelated_backward(rig):
    rig.backward()
    rig.unscale()
    rig.scaler.scale(torch.ones((), requires_grad=True)).backward()
    nn.utils.clip_grad_norm_(rig.model.parameters(), 0.5)
    rig.finish()


def gradients_never_cleared(rig):
    for _ in range(3):
        rig.backward()
        rig.finish()


def two_steps_before_update(rig):
    for _ in range(2):
        rig.closure()
        rig.scaler.step(rig.optimizer)
    rig.scaler.update()


def optimizers_share_a_parameter(rig):
    rig.backward()
    rig.scaler.step(torch.optim.SGD([rig.model.bias], lr=0.3))
    rig.finish()


def scale_moves_while_another_optimizer_accumulates(rig):
    fast, slow = (torch.optim.SGD([param], lr=0.05) for param in rig.model.parameters())
    for step in range(5):
        rig.backward()
        for optimizer in (fast, slow) if step % 2 == 0 else (fast,):
            rig.scaler.step(optimizer)
            optimizer.zero_grad()
        rig.scaler.update()


def gradients_copied_to_masters_by_hand(rig):
    masters = copy.deepcopy(rig.model)
    optimizer = torch.optim.SGD(masters.parameters(), lr=0.1)
    for _ in range(2):
        rig.closure()
        for master, param in zip(masters.parameters(), rig.model.parameters(), strict=True):
            master.grad = param.grad.clone()
        rig.scaler.step(optimizer)
        rig.scaler.update()
        rig.model.load_state_dict(masters.state_dict())


def gradient_penalty(rig):
    loss, params = rig.loss(), list(rig.model.parameters())
    grads = torch.autograd.grad(rig.scaler.scale(loss), params, create_graph=True)
    penalty = sum((grad / rig.scaler.get_scale()).square().sum() for grad in grads)
    rig.scaler.scale(loss + 0.1 * penalty).backward()
    rig.finish()


def several_outputs(rig):
    first, (second,) = rig.scaler.scale([rig.loss(), (rig.loss(0.5),)])
    torch.autograd.backward([first, second, *rig.scaler.scale(iter([rig.loss(-1.0)]))])
    rig.finish()


def fused_optimizer_after_unscale(rig):
    rig.optimizer = torch.optim.SGD(rig.model.parameters(), lr=0.1, fused=True)
    rig.step()
    unscale_twice_and_after_the_step(rig)


def closure_by_position(rig):
    for _ in range(2):
        assert rig.scaler.step(rig.optimizer, rig.closure).item() > 0
        rig.scaler.update()


def lbfgs_from_too_high_a_scale(rig):
    rig.scaler.update(2.0**30)
    rig.optimizer = torch.optim.LBFGS(rig.model.parameters(), max_iter=4)
    rig.scaler.step(rig.optimizer, closure=rig.closure)
    rig.scaler.update()


LOOPS = [
    update_without_step,
    fp16_parameters,
    bf16_parameters,
    unscale_twice_and_after_the_step,
    backward_after_unscale,
    backward_into_zeroed_gradients_after_unscale,
    accumulate_and_unscale_each_time,
    accumulate_into_some_parameters_after_unscale,
    unscaled_penalty_after_unscale,
    one_graph_backward_twice,
    clip_after_an_unrelated_backward,
    gradients_never_cleared,
    two_steps_before_update,
    optimizers_share_a_parameter,
    scale_moves_while_another_optimizer_accumulates,
    gradients_copied_to_masters_by_hand,
    gradient_penalty,
    several_outputs,
    fused_optimizer_after_unscale,
    closure_by_position,
    lbfgs_from_too_high_a_scale,
]


@every_device
@pytest.mark.parametrize("loop", LOOPS)
def test_the_loop_ends_with_fp32s_weights(loop, device):
    ours = Rig(device=device, init_scale=64.0, growth_interval=1)
    reference = Rig(device=device, enabled=False)
    loop(ours)
    loop(reference)
    assert ours.scaler.step_applied and reference.scaler.step_applied
    torch.testing.assert_close(ours.weights(), reference.weights(), rtol=0, atol=5e-3)


@every_device
def test_a_usual_loop_gives_torchs_bits_and_they_can_swap_state(device):
    options = {"init_scale": 2.0**17, "growth_interval": 3, "backoff_factor": 0.25}
    ours, theirs = Rig(device=device, **options), Rig(torch.amp.GradScaler, device, **options)
    for step, gain in enumerate(random.Random(0).choices([1, 1, 1, 1, 0.5, math.inf], k=30)):
        ours.step(gain)
        theirs.step(gain)
        assert torch.equal(ours.weights(), theirs.weights())
        assert ours.scaler.state_dict() == theirs.scaler.state_dict()
        if step % 4 == 0:
            states = theirs.scaler.state_dict(), ours.scaler.state_dict()
            for rig, state in zip((ours, theirs), states, strict=True):
                rig.scaler = type(rig.scaler)(device)
                rig.scaler.load_state_dict(state)


def test_an_optimizer_without_gradients_warns_once_and_is_left_alone():
    rig = Rig(growth_interval=1)
    before = rig.weights()
    with pytest.warns(UserWarning, match="SGD was stepped with no gradient") as caught:
        rig.finish()
        rig.finish()
    assert [warning.filename for warning in caught] == [__file__]
    assert not rig.scaler.step_applied and rig.scaler.get_scale() == 1024
    assert torch.equal(rig.weights(), before)


def test_training_resumes_at_its_old_scale_after_a_long_run_of_nan():
    rig, reference = Rig(), Rig(enabled=False)
    rig.step()
    with pytest.warns(UserWarning, match="lowest loss scale"):
        for _ in range(200):
            rig.step(math.nan)
    assert not rig.scaler.step_applied and rig.scaler.get_scale() == 2.0**-8
    rig.step()
    reference.step()
    reference.step()
    assert rig.scaler.get_scale() == 1024
    torch.testing.assert_close(rig.weights(), reference.weights(), rtol=0, atol=5e-3)


def test_the_scale_stops_at_its_ceiling():
    rig = Rig(growth_interval=1)
    for _ in range(150):
        rig.scaler.scale(0 * rig.loss()).backward()
        rig.finish()
    assert rig.scaler.get_scale() == 2.0**40


def test_hysteresis_survives_pickling_and_a_state_dict():
    rig = Rig(hysteresis=2)
    rig.step(math.inf)
    restored = safetrain.GradScaler("cpu", hysteresis=2)
    restored.load_state_dict(rig.scaler.state_dict())
    unpickled = pickle.loads(pickle.dumps(rig.scaler))
    for scaler in (restored, unpickled):
        rig.scaler = scaler
        assert rig.scaler.get_scale() == 1024
        rig.step(math.inf)
        assert rig.scaler.get_scale() == 512


def test_a_collapsed_scale_from_torch_loads_at_the_floor():
    scaler = safetrain.GradScaler("cpu", min_scale=0.5)
    scaler.load_state_dict({**torch.amp.GradScaler("cpu").state_dict(), "scale": 0.0})
    assert scaler.get_scale() == 0.5


def step_once(weight, loss, between=lambda: None, **options):
    optimizer = torch.optim.SGD([weight], lr=1.0)
    scaler = safetrain.GradScaler(weight.device, **{"init_scale": 4.0, **options})
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    between()
    scaler.step(optimizer)
    return scaler.step_applied


@every_device
@pytest.mark.parametrize("gain", [1.0, math.inf])
@pytest.mark.parametrize(
    ("dtype", "loss"),
    [
        (torch.complex64, lambda w: w.conj().real.sum()),
        (torch.float64, torch.sum),
        (torch.bfloat16, torch.sum),
        *[
            (
                dtype,
                lambda w: F.embedding(w.new_tensor([0, 1, 1, 0]).long(), w, sparse=True).sum() / 2,
            )
            for dtype in (torch.float32, torch.float16)
        ],
    ],
)
def test_every_kind_of_gradient_is_unscaled_and_checked(dtype, loss, gain, device):
    weight = torch.zeros(2, 3, dtype=dtype, device=device, requires_grad=True)
    assert step_once(weight, loss(weight) * gain) == (gain == 1)
    assert torch.equal(weight, torch.full_like(weight, -1 if gain == 1 else 0))


def test_clipping_shortens_a_gradient_whose_norm_passes_fp16s_range():
    weight = torch.zeros(64, requires_grad=True)
    step_once(weight, (1e4 * weight).sum(), lambda: nn.utils.clip_grad_norm_(weight, 1.0))
    assert weight.norm().item() == pytest.approx(1)


def test_clipping_by_value_does_not_hide_an_overflow():
    weight = torch.zeros(1, requires_grad=True)
    assert not step_once(weight, weight * math.inf, lambda: nn.utils.clip_grad_value_(weight, 1))


def test_nan_made_after_unscaling_is_not_applied():
    weight = torch.zeros(1, requires_grad=True)
    assert not step_once(weight, weight, lambda: weight.grad.fill_(math.nan))


def test_a_gradient_that_overflows_as_it_is_unscaled_is_not_applied():
    weight = torch.zeros(1, dtype=torch.float16, requires_grad=True)
    assert not step_once(weight, weight.float() * 1e5, init_scale=0.25)


def test_overflow_found_by_unscaling_alone_lowers_the_scale():
    rig = Rig()
    rig.backward(math.inf)
    rig.unscale()
    rig.scaler.update()
    assert rig.scaler.get_scale() == 512


@pytest.mark.parametrize(("kind", "good_calls"), [(torch.optim.LBFGS, 2), (torch.optim.Adam, 0)])
def test_a_closure_that_turns_nan_leaves_weights_and_state_as_they_were(kind, good_calls):
    def train(interrupted):
        rig = Rig()
        rig.optimizer = kind(rig.model.parameters(), lr=0.01)
        rig.scaler.step(rig.optimizer, rig.closure)
        if interrupted:
            gains = iter([1.0] * good_calls + [math.nan])
            assert rig.scaler.step(rig.optimizer, lambda: rig.closure(next(gains))) is None
            assert not rig.scaler.step_applied
        rig.scaler.step(rig.optimizer, rig.closure)
        return rig.weights()

    assert torch.equal(train(interrupted=True), train(interrupted=False))


def test_a_scaler_lets_go_of_a_model_that_is_no_longer_trained():
    first, second = Rig(), Rig()
    first.step()
    second.scaler, weight = first.scaler, weakref.ref(first.model.weight)
    del first
    second.step()
    assert weight() is None


def test_torchs_adam_on_fp16_parameters_gets_a_warning():
    rig = Rig()
    rig.optimizer = torch.optim.Adam(rig.model.half().parameters())
    with pytest.warns(UserWarning, match="safetrain.optim.Adam"):
        rig.step()


def test_gradients_that_were_never_scaled_are_refused():
    rig = Rig()
    rig.loss().backward()
    with pytest.raises(ConfigError, match="never scaled"):
        rig.finish()


@pytest.mark.parametrize(
    "option",
    [
        {"init_scale": 0.0},
        {"growth_factor": 1.0},
        {"backoff_factor": 1.0},
        {"growth_interval": 0},
        {"min_scale": 2.0**20},
        {"max_scale": 1.0},
        {"hysteresis": 0},
    ],
)
def test_a_bad_setting_is_named(option):
    with pytest.raises(ConfigError, match=f"GradScaler's {next(iter(option))} is"):
        safetrain.GradScaler("cpu", **option)
