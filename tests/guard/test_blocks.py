import math
import warnings

import pytest
import torch
from torch import nn

from safetrain import MixedPrecision
from safetrain.errors import PrecisionError
from tests.cases.doors import DOORS
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, HostReads, Rig, relative_error


def backward_of_loss(rig, gain=1.0, weight=1.0):
    rig.optimizer.zero_grad()
    with rig.precision.autocast():
        loss = rig.loss(gain, weight)
    return rig.precision.backward(loss)


def test_a_loss_from_a_block_gets_true_gradients_while_the_scale_settles():
    rig = Rig(loss_scale={"init": 2.0**30})
    assert backward_of_loss(rig).isfinite() and rig.gradient_error() < 0.01
    with HostReads() as reads:
        backward_of_loss(rig)
    assert reads.count == 1


def test_an_overflow_in_a_block_costs_one_batch_and_is_repaired_for_the_next():
    rig = Rig(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    assert backward_of_loss(rig, BEYOND_HALF).isnan() and not rig.precision.step()
    assert rig.model[1].running_mean.eq(0).all() and rig.model[1].num_batches_tracked == 0
    assert backward_of_loss(rig, BEYOND_HALF).isfinite() and rig.precision.promoted == ["0"]
    assert rig.gradient_error(BEYOND_HALF) < 0.01 and rig.model[1].num_batches_tracked == 1


def test_bad_data_in_a_block_promotes_nothing_and_keeps_the_scale():
    rig = Rig()
    backward_of_loss(rig, weight=0.1)
    for _ in range(3):
        assert backward_of_loss(rig, math.nan).isnan()
    assert not rig.precision.promoted and rig.precision.loss_scale == 2.0**16


def test_an_overflow_in_a_graph_from_outside_the_function_is_repaired_for_the_next_batch():
    rig, applied = Rig(), []
    for _ in range(2):
        with rig.precision.autocast():
            output = rig.model(BEYOND_HALF * rig.x)
        rig.precision.backward(lambda output=output: output.square().mean())
        applied.append(rig.precision.step())
    assert applied == [False, True] and rig.precision.promoted == ["0"]


def test_only_a_plain_backward_is_refused():
    rig = Rig()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with rig.precision.autocast():
            torch.autograd.grad(rig.loss(), rig.model[0].weight)
        backward_of_loss(rig)
    rig.optimizer.zero_grad()
    with pytest.warns(UserWarning, match=r"precision\.backward"), rig.precision.autocast():
        rig.loss().backward()
    for step in (rig.precision.step, torch.optim.Adam(rig.model.parameters()).step):
        with pytest.raises(PrecisionError, match=r"precision\.backward"):
            step()
    assert torch.equal(rig.model[0].weight, rig.twin[0].weight)
    assert Rig().step() and rig.step()


@pytest.mark.parametrize("no_gradients", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("block_first", [True, False])
def test_evaluation_is_repaired_and_training_goes_on_after_it(no_gradients, block_first):
    rig = Rig()
    outer, inner = (rig.precision.autocast, no_gradients)[:: 1 if block_first else -1]
    with outer(), inner():
        outputs = [rig.model(BEYOND_HALF * rig.x) for _ in range(2)]
    for output in outputs:
        assert relative_error(output, rig.twin(BEYOND_HALF * rig.x).detach()) < 0.01
    assert rig.precision.promoted == ["0"] and outputs[-1].dtype is torch.float16
    rig.backward()
    assert rig.gradient_error() < 0.01


def add_in_place(m, x):
    h = m.layer(x)
    for _ in range(4):
        h.add_(m.layer(x))
    return h


def assign_a_slice(m, x):
    h = m.layer(x)
    h[:, :2] += 8 * x[:, :2]
    return h


@pytest.mark.parametrize(
    "forward",
    [add_in_place, assign_a_slice, lambda m, x: (m.layer(x) * 10).div(1e4).tanh()],
)
def test_evaluation_is_right_when_an_overflow_is_in_place_or_swallowed(forward):
    torch.manual_seed(0)
    model, x = Net(forward, layer=nn.Linear(4, 4)), 1.5e4 * torch.randn(16, 4)
    precision = MixedPrecision(model)
    with torch.no_grad():
        expected = model(x)
        with precision.autocast():
            assert relative_error(model(x), expected) < 0.002
    assert precision.promoted == ["_root_:self"]


@pytest.mark.parametrize("door", DOORS)
def test_an_inf_that_fp32_has_too_does_not_make_evaluation_deaf_to_an_overflow(door):
    def forward(m, x):
        h = m.layer(x)
        nearest = h.masked_fill(x > 0, math.inf).amin(1, keepdim=True).tanh()
        return nearest + (h * 10).div(1e5).tanh()

    torch.manual_seed(0)
    model, x = Net(forward, layer=nn.Linear(4, 4)), torch.randn(16, 4)
    expected, precision = model(3e4 * x / x.abs().max()).detach(), DOORS[door](model, audit_every=0)
    with torch.no_grad(), precision.autocast():
        for _ in range(20):
            model(x)
        assert relative_error(model(3e4 * x / x.abs().max()), expected) < 0.01


@pytest.mark.parametrize("door", DOORS)
def test_an_evaluation_that_cannot_be_repaired_is_right_or_reported(door):
    def forward(m, x):
        if x.abs().max() > 100:
            x[0] *= 2
        return m.layer(x)

    model = Net(forward, layer=nn.Linear(4, 4))
    expected, precision = model(torch.full((2, 4), BEYOND_HALF)).detach(), DOORS[door](model)
    with torch.no_grad(), precision.autocast():
        for _ in range(40):
            model(torch.ones(2, 4))
        found = model(x := torch.full((2, 4), BEYOND_HALF))
    is_reported = any(event.kind == "dropped" for event in precision.events)
    assert x[0, 0] == 2 * BEYOND_HALF and (is_reported or relative_error(found, expected) < 0.01)


def test_a_generation_cache_is_written_once():
    model = Net(lambda m, x, cache: cache.append(m.layer(x)) or cache[-1], layer=nn.Linear(4, 4))
    precision, cache = MixedPrecision(model), []
    with torch.no_grad(), precision.autocast():
        model(torch.full((1, 4), BEYOND_HALF), cache)
    assert len(cache) == 1 and cache[0].isfinite().all()


def test_masks_and_bad_data_promote_nothing_in_evaluation():
    rig = Rig()
    with torch.no_grad(), rig.precision.autocast():
        assert rig.model(math.nan * rig.x).isnan().all()
        scores = rig.model(rig.x).masked_fill(rig.y > 0, -math.inf) * 2 + 1
        assert scores.softmax(0).sum().item() == pytest.approx(1)
    assert not rig.precision.events


def test_evaluation_obeys_on_overflow():
    skipping, raising = Rig(on_overflow="skip"), Rig(on_overflow="raise")
    with torch.no_grad():
        with skipping.precision.autocast():
            assert not skipping.model(BEYOND_HALF * skipping.x).isfinite().any()
        with pytest.raises(PrecisionError, match=r"0 \(linear\)"), raising.precision.autocast():
            raising.model(BEYOND_HALF * raising.x)
    assert [event.module for event in skipping.events("overflow")] == ["0"]


def test_ranges_are_each_modules_largest_output():
    rig = Rig()
    with rig.precision.record_ranges() as ranges, torch.no_grad(), rig.precision.autocast():
        rig.model(100 * rig.x)
        rig.model(rig.x)
    assert ranges.largest()["0"] == pytest.approx(rig.twin[0](100 * rig.x).abs().max().item(), 2e-3)


def test_one_block_round_a_whole_loop_is_repaired_too():
    rig = Rig(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    block, applied = rig.precision.autocast(), []
    with block, block:
        for gain in (1, BEYOND_HALF, BEYOND_HALF, BEYOND_HALF):
            rig.optimizer.zero_grad()
            rig.precision.backward(rig.loss(gain))
            applied.append(rig.precision.step())
    assert applied == [True, False, True, True] and rig.model[1].num_batches_tracked == 3
    assert rig.model[1].running_var.isfinite().all()


def test_a_loss_from_a_block_does_not_underflow():
    rig = Rig()
    for _ in range(2):
        backward_of_loss(rig, weight=1e-12)
        assert rig.gradient_error(weight=1e-12) < 0.01


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("door", DOORS)
def test_a_call_without_gradients_is_audited_before_it_returns(door, dtype):
    def forward(m, time):
        m.calls += 1
        return m.head(m.angles(time).sin())

    torch.manual_seed(0)
    model = Net(forward, angles=nn.Linear(1, 16), head=nn.Linear(16, 64), calls=0)
    time = torch.arange(4096.0)[:, None]
    expected, precision = model(time).detach(), DOORS[door](model, dtype=dtype)
    with torch.no_grad(), precision.autocast():
        assert relative_error(model(time), expected) < 0.02
    assert precision.promoted == ["angles"] and model.calls == 2


def test_a_probe_before_training_does_not_decide_the_run():
    rig = Rig()
    with torch.no_grad(), rig.precision.autocast():
        rig.model(BEYOND_HALF * rig.x)
    assert rig.precision.promoted == ["0"]
    rig.step()
    assert not rig.precision.promoted
