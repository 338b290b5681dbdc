import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from safetrain import MixedPrecision
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, HostReads, Rig, relative_error, with_codes


def seed_everything(seed):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_a_healthy_step_makes_one_host_read(dtype):
    rig = Rig(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), dtype=dtype)
    rig.pass_early_audits(weight=0.1)
    with HostReads() as reads:
        assert rig.step(weight=0.1)
    assert reads.count == 1


def test_a_mask_costs_no_further_read_and_hides_no_spoilt_buffer():
    def forward(m, x):
        m.peak.add_(m.growth)
        return m.layer(x + m.mask.exp())

    model = Net(forward, layer=nn.Linear(4, 1), growth=0.0)
    model.register_buffer("mask", torch.tensor([0, 0, -math.inf, 0]))
    model.register_buffer("peak", torch.ones(2))
    rig = Rig(model)
    rig.pass_early_audits(weight=0.1)
    with HostReads() as reads:
        assert rig.step(weight=0.1) and reads.count == 1
    model.growth = math.inf
    assert not rig.step(weight=0.1) and model.peak.tolist() == [1, 1]


@pytest.mark.parametrize("seed", range(5))
def test_buffers_of_any_shape_and_layout_are_put_back(seed):
    def forward(m, x):
        for buffer in m.buffers():
            buffer.add_(1)
        return m.layer(x)

    rng, model = random.Random(seed), Net(forward, layer=nn.Linear(4, 1))
    for index in range(12):
        values = 9 * torch.rand([rng.randint(0, 3) for _ in range(rng.randint(0, 3))])
        values = values.to(rng.choice([torch.float32, torch.float64, torch.int64]))
        model.register_buffer(f"b{index}", values.mT if values.ndim > 1 and index % 2 else values)
    rig = Rig(model)
    assert not rig.step(math.nan)
    torch.testing.assert_close(model.state_dict(), rig.twin.state_dict(), rtol=0, atol=0)


def test_odd_buffers_are_saved_also_inside_torchs_own_autocast():
    rig, criterion = Rig(), nn.MSELoss()
    for dtype in (torch.float16, torch.float8_e4m3fn):
        criterion.register_buffer(f"weights{dtype.itemsize}", torch.ones(2, dtype=dtype))
    with torch.autocast("cpu", torch.bfloat16):
        rig.precision.backward(lambda: criterion(rig.model(rig.x), rig.y))
    assert rig.gradient_error() < 0.01


def test_a_float64_gradient_is_unscaled_in_float64():
    leaf = torch.tensor(1 / 3, dtype=torch.float64, requires_grad=True)
    MixedPrecision(nn.Identity(), loss_scale={"init": 1000}).backward(leaf.square)
    assert leaf.grad.item() == pytest.approx(2 / 3, rel=1e-14)


def test_every_random_stream_advances_once_through_a_repair():
    rig = Rig()
    seed_everything(1)
    draw()
    expected = draw()
    seed_everything(1)
    rig.precision.backward(lambda: sum(draw()) * rig.loss(BEYOND_HALF))
    assert rig.precision.promoted and draw() == expected


@pytest.mark.parametrize(
    "update",
    [
        lambda m: m.codes.data.add_(1),
        lambda m: m.codes.add_(1),
        lambda m: torch._foreach_add_([m.codes.data], 1),
        lambda m: torch._foreach_add_([m.codes], 1),
        lambda m: m.codes.exp_(),
        lambda m: m.codes.masked_fill_(m.codes == 1, 2).masked_fill_(m.codes == 0, 1),
        lambda m: torch.add(m.codes, 1, out=m.codes),
        lambda m: nn.init.constant_(m.codes, m.codes[0].item() + 1),
        lambda m: setattr(m, "codes", nn.Parameter(m.codes + 1, requires_grad=False)),
    ],
)
def test_a_parameter_that_forward_updates_moves_once_and_not_for_a_bad_batch(update):
    rig = Rig(with_codes(update))
    assert rig.step(BEYOND_HALF) and not rig.step(math.nan)
    assert rig.model.codes.tolist() == [1, 1]


def test_a_backward_call_inside_the_function_counts_once():
    rig = Rig()

    def loss():
        rig.loss(BEYOND_HALF).backward()
        return rig.loss(BEYOND_HALF)

    rig.precision.backward(loss)
    assert rig.gradient_error(BEYOND_HALF, weight=2) < 0.01


@pytest.mark.parametrize("reentrant", [True, False])
def test_an_unregistered_layer_inside_a_checkpoint_gets_its_true_gradient(reentrant):
    rig, stranger = Rig(), nn.Linear(1, 1)
    twin = copy.deepcopy(stranger)
    twin(rig.twin(rig.x)).square().mean().backward()
    rig.precision.backward(
        lambda: checkpoint(stranger, rig.model(rig.x), use_reentrant=reentrant).square().mean()
    )
    assert relative_error(flat_gradient(stranger), flat_gradient(twin)) < 0.01


def test_gradients_accumulate_into_the_tensors_that_were_there():
    rig = Rig()
    rig.backward()
    held = [parameter.grad for parameter in rig.model.parameters()]
    rig.precision.backward(rig.loss)
    assert all(p.grad is g for p, g in zip(rig.model.parameters(), held, strict=True))
    assert rig.gradient_error(weight=2) < 0.01


class Gain(nn.Module):
    """Multiplies by a factor that a test can change, in steps that fp16 has to take."""

    factor = 1.0

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def forward(self, x):
        root = math.sqrt(self.factor)
        return F.normalize(x.clone().mul_(root).mul_(root) if self.in_place else x * root * root)


def random_network(rng):
    choices = [
        lambda: nn.Sequential(nn.Linear(8, 8), rng.choice([nn.GELU, nn.Tanh, nn.SiLU])()),
        lambda: nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8)),
        lambda: Net(lambda m, x: x + m.body(x), body=nn.Linear(8, 8)),
        lambda: Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=nn.Linear(8, 8)),
        lambda: nn.Sequential(nn.Unflatten(1, (2, 4)), nn.Conv1d(2, 2, 1), nn.Flatten()),
        lambda: nn.GRUCell(8, 8),
        lambda: nn.LayerNorm(8),
        lambda: nn.Dropout(0.1),
    ]
    layers = [rng.choice(choices)() for _ in range(rng.randint(2, 6))]
    position = rng.randint(0, len(layers))
    layers[position:position] = [nn.Linear(8, 8), Gain(in_place=rng.random() < 0.5)]
    return nn.Sequential(*layers, nn.Linear(8, 2)), position + 1


@pytest.mark.parametrize("seed", range(20))
def test_a_random_network_follows_fp32_through_an_overflow_and_a_nan(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model, position = random_network(rng)
    twin = copy.deepcopy(model)
    precision = MixedPrecision(model)
    factors = [1.0, 1.0, 1e8, math.nan]
    rng.shuffle(factors)
    for index, factor in enumerate(factors):  # Gradients accumulate over all four.
        x, y = torch.randn(32, 8), torch.randn(32, 2)
        model[position].factor = twin[position].factor = factor
        torch.manual_seed(index)
        if not math.isnan(factor):
            F.mse_loss(twin(x), y).backward()
        expected_state = torch.get_rng_state()
        torch.manual_seed(index)
        loss = precision.backward(lambda x=x, y=y: F.mse_loss(model(x), y))
        assert loss.isnan() == math.isnan(factor)
        assert torch.equal(torch.get_rng_state(), expected_state)
    assert precision.promoted == [str(position)]
    assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.02
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(twin.named_buffers()), atol=2e-3, rtol=0
    )


def test_a_cache_and_the_attribute_that_describes_it_stay_in_step():
    def forward(m, x):
        if m.length < len(x):
            m.length, m.mask = len(x), torch.full((len(x), len(x)), -math.inf).triu(1)
        m.calls += 1
        return m.layer((x @ x.T + m.mask).softmax(-1) @ x)

    model = Net(forward, layer=nn.Linear(4, 1), length=0, calls=0)
    model.register_buffer("mask", None)
    rig = Rig(model)
    assert rig.step() and rig.step() and model.calls == 2 and model.mask.shape == (16, 16)


def test_lazy_modules_initialise_once():
    model = nn.Sequential(nn.LazyLinear(8), nn.LayerNorm(8), nn.LazyLinear(1))
    precision = MixedPrecision(model)
    assert precision.backward(lambda: model(BEYOND_HALF * torch.randn(4, 3)).mean()).isfinite()
    assert model[0].in_features == 3 and precision.promoted == ["0"]


@pytest.mark.parametrize("sparse", [True, False])
def test_leaves_that_share_a_gradients_memory_are_unscaled_once(sparse):
    first, second = (nn.Embedding(2, 2, sparse=sparse) for _ in range(2))
    index, gain = torch.arange(2), torch.full((4,), 3.0)

    def read(table):
        return (table(index) if sparse else table.weight).view(-1)

    MixedPrecision([first, second]).backward(lambda: ((read(first) + read(second)) * gain).sum())
    assert flat_gradient(first).tolist() == flat_gradient(second).tolist() == [3] * 4


def test_a_lazy_norm_starts_from_its_initial_values():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d()), torch.randn(16, 3)
    assert MixedPrecision(model).backward(lambda: model(x).exp().mean()).isfinite()
    assert model[1].weight.eq(1).all() and model[1].num_batches_tracked == 1


def test_an_unregistered_criterion_is_part_of_the_transaction():
    rig, criterion = Rig(), nn.BatchNorm1d(1)
    for gain in (1, math.nan, BEYOND_HALF):
        rig.precision.backward(lambda: criterion(rig.model(gain * rig.x)).exp().mean())
    assert criterion.num_batches_tracked == 2 and criterion.running_mean.isfinite().all()


def test_state_in_attributes_and_new_buffers_survives_a_bad_batch_and_stays_fp32():
    def forward(m, x):
        if not hasattr(m, "first_mean"):
            m.register_buffer("first_mean", x.mean())
        m.total[0].add_(x.mean())
        m.last = m.layer(x).detach()
        return m.layer(x - m.first_mean)

    rig = Rig(Net(forward, layer=nn.Linear(4, 1), total=torch.zeros(2)))
    assert not rig.step(math.nan) and rig.step()
    assert rig.model.total[0] == rig.model.first_mean == rig.x.mean()
    assert rig.model.last.dtype is torch.float32


def test_a_parameters_hook_sees_the_true_gradient():
    rig = Rig()
    for parameter in (*rig.model.parameters(), *rig.twin.parameters()):
        parameter.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))
    rig.backward(weight=10)
    assert rig.gradient_error(weight=10) < 0.01 and not rig.precision.promoted
