import logging
import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain.errors import DivergenceError, PrecisionError
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, Rig


def test_an_overflow_is_named_promoted_and_replayed(caplog):
    rig = Rig()
    rig.step()
    rig.backward(BEYOND_HALF)
    assert rig.gradient_error(BEYOND_HALF) < 0.01
    (event,) = rig.events("promoted")
    largest = rig.twin[0](BEYOND_HALF * rig.x).abs().max().item()
    assert (event.step, event.module, event.operator) == (2, "0", "linear")
    assert event.magnitude == pytest.approx(
        max(largest, BEYOND_HALF * rig.x.abs().max().item()), rel=1e-3
    )
    assert event.message.endswith(' fp32_modules=["0"]')
    assert f"Sequential: {event.message}" in caplog.text
    assert rig.precision.step() and rig.precision.summary()["dropped_steps"] == 0


def test_promotions_given_back_as_a_setting_need_no_repair():
    first = Rig()
    first.step(BEYOND_HALF)
    second = Rig(fp32_modules=first.precision.promoted)
    assert second.step(BEYOND_HALF) and not second.events("promoted")


def test_loss_code_is_promoted_without_the_modules_that_it_calls():
    rig, dtypes = Rig(), []
    rig.model[2].register_forward_hook(lambda module, args, output: dtypes.append(output.dtype))
    rig.precision.backward(lambda: (rig.model(rig.x) * 1e4 * 1e4).abs().mean() / 1e8)
    assert rig.precision.promoted == ["_loss_"]
    assert dtypes[-1] is torch.float16


def test_the_root_is_promoted_without_its_children():
    rig = Rig(Net(lambda m, x: (m.layer(x) * 1e4 * 1e4).float() / 1e8, layer=nn.Linear(4, 1)))
    rig.backward()
    assert rig.precision.promoted == ["_root_:self"]
    assert rig.gradient_error() < 0.01 and rig.precision.summary()["half_fraction"] == 1


def test_a_scale_that_is_too_high_is_lowered_as_little_as_possible():
    rig = Rig(loss_scale={"init": 2.0**30})
    rig.backward()
    assert rig.gradient_error() < 0.01 and not rig.precision.promoted
    doubled = Rig(loss_scale={"init": 2 * rig.precision.loss_scale})
    doubled.backward()
    assert doubled.precision.loss_scale == rig.precision.loss_scale < 2.0**30


@pytest.mark.parametrize("setting", [{"dynamic": False}, {"hysteresis": 2}])
def test_a_scale_that_may_not_move_loses_no_batch(setting):
    rig = Rig(loss_scale={"init": 2.0**30, **setting})
    rig.backward()
    assert rig.gradient_error() < 0.01 and rig.precision.loss_scale == 2.0**30


def test_the_scale_grows_after_clean_steps():
    rig = Rig(loss_scale={"init": 16, "growth_interval": 2, "max": 64})
    scales = [rig.step() and rig.precision.loss_scale for _ in range(6)]
    assert scales == [16, 32, 32, 64, 64, 64]


def test_gradients_stay_true_after_an_outlier_has_lowered_the_scale():
    rig = Rig(audit_every=0)
    for weight in (1, 1e8, 1, 1e-4, 1e-4, 1, 1e-9):
        rig.backward(weight=weight)
        assert rig.gradient_error(weight=weight) < 0.01
    assert not rig.precision.promoted


def test_a_gradient_that_is_truly_zero_is_seldom_replayed():
    rig, calls = Rig(audit_every=0), []
    for _ in range(40):
        rig.precision.backward(lambda: calls.append(1) or rig.loss(weight=0.0))
    assert len(calls) < 60 and rig.precision.loss_scale == 2.0**16


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_batch_is_dropped_and_blamed_on_its_input(dtype, poison):
    rig = Rig(dtype=dtype)
    rig.step()
    scale = rig.precision.loss_scale
    rig.x[3, 1] = poison
    assert rig.backward().isnan() and rig.precision.step() is False
    (event,) = rig.events("dropped")
    assert "an input of shape (16, 4)" in event.message and event.module == "_loss_"
    assert rig.precision.loss_scale == scale and not rig.precision.promoted
    assert all(parameter.grad is None for parameter in rig.model.parameters())


def test_a_mask_is_not_blamed_for_a_nan_made_later():
    rig = Rig()

    def loss():
        scores = rig.model(rig.x).T.masked_fill(rig.y.T > 0, -math.inf).softmax(-1)
        return (scores - 2).log().mean()

    rig.precision.backward(loss)
    assert rig.events("dropped")[0].operator == "log"


def test_a_bug_is_not_taken_for_bad_data_beside_a_nan_that_is_masked_out():
    rig = Rig()
    rig.y[0] = math.nan

    def loss():
        errors = (rig.model(rig.x) - rig.y.nan_to_num())[~rig.y.isnan()]
        assert bool(rig.x.min() > 0), "the inputs are not normalised"
        return errors.square().mean()

    with pytest.raises(AssertionError, match="not normalised"):
        rig.precision.backward(loss)


def test_an_inf_is_blamed_where_it_was_made_and_not_where_it_turned_nan():
    rig = Rig()
    mask = torch.zeros(16, 1).masked_fill(rig.y > 0, -math.inf)
    rig.precision.backward(lambda: (((rig.model(rig.x) + mask).softmax(0) + 1e3).exp() * 0).sum())
    assert "exp produced inf" in rig.events("dropped")[0].message


def test_a_nan_gradient_under_a_finite_loss_names_its_operator():
    rig = Rig()
    loss = rig.precision.backward(lambda: (0 * rig.model(rig.x)).sqrt().mean())
    assert loss.isnan() and "the gradient of sqrt" in rig.events("dropped")[0].message


def test_a_buffer_that_turns_nan_drops_the_batch_and_one_that_was_inf_does_not():
    def forward(m, x):
        m.seen += x.mean()
        return m.layer(x.nan_to_num())

    model = Net(forward, layer=nn.Linear(4, 1))
    model.register_buffer("seen", torch.zeros(()))
    model.register_buffer("mask", torch.full((2,), -math.inf))
    rig = Rig(model)
    assert rig.step() and not rig.step(math.nan)
    assert model.seen == rig.x.mean()


@pytest.mark.parametrize("validate", [True, False])
def test_a_dropped_batch_returns_the_usual_structure(validate):
    rig = Rig()

    def loss():
        logits = rig.model(math.nan * rig.x).expand(-1, 3)
        policy = Categorical(logits=logits, validate_args=None if validate else False)
        return -policy.log_prob(policy.sample()).mean(), {"entropy": policy.entropy()}

    value, extras = rig.precision.backward(loss)
    assert value.isnan() and extras["entropy"].shape == (16,)


@pytest.mark.parametrize(
    ("bug", "error"),
    [
        (lambda out: out @ torch.ones(5, 5), RuntimeError),
        (lambda out: out.masked_fill(out > 0, -math.inf).view(7), RuntimeError),
        (lambda out: Normal(out, -1.0), ValueError),
        (lambda out: {}["missing"], KeyError),
    ],
)
def test_a_bug_in_the_loss_reaches_the_user(bug, error):
    rig = Rig(nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1)))
    with pytest.raises(error):
        rig.precision.backward(lambda: bug(rig.model(rig.x)))
    assert rig.model[1].num_batches_tracked == 0 and not rig.precision.events
    assert rig.step()


def test_divergence_stops_with_the_cause_and_the_last_good_weights():
    rig = Rig(max_bad_steps=3)
    assert [rig.step(gain) for gain in (math.nan, math.nan, 1, math.nan, math.nan)].count(True) == 1
    before = [parameter.clone() for parameter in rig.model.parameters()]
    with pytest.raises(DivergenceError, match=r"3 batches in a row.*mul produced NaN"):
        rig.step(math.nan)
    assert all(map(torch.equal, before, rig.model.parameters()))


def test_on_overflow_skip_drops_the_batch_and_names_the_place():
    rig = Rig(on_overflow="skip")
    assert rig.step() and not rig.step(BEYOND_HALF) and rig.step()
    assert not rig.precision.promoted
    assert rig.events("dropped")[0].module == "0" and rig.events("overflow")[0].magnitude > 65504


def test_on_overflow_raise_names_the_place_and_changes_nothing():
    rig = Rig(on_overflow="raise", loss_scale={"init": 2.0**30})
    assert rig.step(), "a scale that settles is no overflow of the model's"
    with pytest.raises(PrecisionError, match=r"0 \(linear\) reached .*fp32_modules") as caught:
        rig.backward(BEYOND_HALF)
    assert isinstance(caught.value, safetrain.SafetrainError)
    assert not rig.precision.step() and not rig.precision.promoted


def test_bf16_is_suggested_once_when_most_arithmetic_is_promoted():
    rig = Rig(nn.Sequential(nn.Linear(4, 32), nn.LayerNorm(32), nn.Linear(32, 1)))
    for _ in range(3):
        rig.step(BEYOND_HALF)
    (event,) = rig.events("mostly_fp32")
    assert "bf16" in event.message and rig.precision.summary()["half_fraction"] == 0.2


def test_frequent_events_do_not_flood_the_log(caplog):
    rig = Rig()
    with caplog.at_level(logging.INFO, "safetrain"):
        for _ in range(1200):
            rig.precision.step()
    assert len(caplog.records) < 20
    assert len(rig.precision.events) == 1000 and rig.precision.event_count == 1200


def test_a_frozen_half_layer_that_casts_its_input_can_be_promoted():
    def forward(m, x):
        return m.head(nn.functional.normalize(m.base(x.to(m.base.weight.dtype))))

    rig = Rig(Net(forward, base=nn.Linear(4, 4).requires_grad_(False), head=nn.Linear(4, 1)))
    rig.model.base.half()
    rig.backward(BEYOND_HALF)
    assert rig.gradient_error(BEYOND_HALF) < 0.01 and rig.model.base.weight.dtype is torch.float16


def test_a_model_with_a_kernel_that_needs_16_bits_is_still_repaired():
    def forward(m, x):
        h = m.second(nn.functional.normalize(m.first(x)))
        assert h.dtype is torch.float16
        return h

    rig = Rig(Net(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 1)))
    assert rig.step(weight=100) and rig.step(BEYOND_HALF) and not rig.step(math.nan)
    assert rig.precision.promoted == ["first"]


def test_a_checkpointed_graph_from_outside_survives_a_repair():
    rig, generator = Rig(), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    precision = safetrain.MixedPrecision([generator, rig.model])
    with precision.autocast():
        fake = checkpoint(generator, rig.x, use_reentrant=False)
    loss = precision.backward(lambda: rig.model(BEYOND_HALF * fake).square().mean())
    assert loss.isfinite() and precision.promoted == ["1.0"]


@pytest.mark.parametrize(
    "hide",
    [
        lambda h: h[:, :1] * h[:, 1:2].detach().sign() / (h * h.clone()).mean(1, True).sqrt(),
        lambda h: h[:, :1] * (h * h.clone()).mean(1, True).rsqrt(),
        lambda h: y if (y := h[:, :1] * h[:, 1:2] * 1e-3 * 1e-3).isfinite().all() else 0 * h[:, :1],
    ],
)
def test_an_overflow_that_is_hidden_between_audits_is_repaired(hide):
    rig = Rig(Net(lambda m, x: hide(m.layer(x)), layer=nn.Linear(4, 4)), audit_every=0)
    rig.backward(1e3)
    assert rig.precision.promoted == ["_root_:self"] and rig.gradient_error(1e3) < 0.01


def test_an_overflow_in_a_hook_promotes_one_place():
    rig = Rig()
    for model in (rig.model, rig.twin):
        model[1].register_forward_pre_hook(lambda module, args: args[0] * 1e3 * 1e3)
    rig.backward()
    assert rig.precision.promoted == ["_root_:self"] and rig.gradient_error() < 0.01


def test_a_users_own_test_for_nan_does_not_cost_an_overflowing_batch():
    rig = Rig(audit_every=0)

    def guarded():
        loss = rig.loss(BEYOND_HALF)
        return loss if loss.isfinite() else torch.zeros((), requires_grad=True)

    rig.precision.backward(guarded)
    assert rig.gradient_error(BEYOND_HALF) < 0.01
