import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from safetrain import MixedPrecision
from safetrain.errors import PrecisionError
from safetrain.guard.audit.comparison import TOLERANCE
from safetrain.guard.repair import search
from tests.cases.doors import DOORS
from tests.cases.healthy import HEALTHY
from tests.cases.judge import flat_gradient
from tests.cases.models import CASES
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, Rig, relative_error

SETTINGS = [("fp16", 0), ("fp16", 1), ("bf16", 2)]
# What is left to learn is below the output's rounding. By name, the output layer.
EXACT = {"exact_least_squares": "net", "exact_l1": "net.2"}
CHAOTIC = "deep_batch_norm_stack"


def audited(name, dtype, seed):
    torch.manual_seed(seed)
    model, batch = HEALTHY[name]()
    twin, precision = copy.deepcopy(model), MixedPrecision(model, dtype=dtype)
    assert precision.backward(lambda: model(*batch)).isfinite()
    return precision, model, twin, batch


def kinds(precision):
    return {event.kind for event in precision.events} - {"rescaled"}


@pytest.mark.parametrize(("dtype", "seed"), SETTINGS)
@pytest.mark.parametrize("name", [name for name in HEALTHY if name not in {*EXACT, CHAOTIC}])
def test_a_healthy_model_is_left_alone(name, dtype, seed):
    assert kinds(audited(name, dtype, seed)[0]) == set()


@pytest.mark.parametrize(("dtype", "seed"), SETTINGS)
@pytest.mark.parametrize("from_16_bits", [False, True])
def test_an_error_that_rounding_explains_is_no_finding(dtype, seed, from_16_bits):
    torch.manual_seed(seed)
    model, batch = HEALTHY[CHAOTIC]()
    model = model.bfloat16().float() if from_16_bits else model
    twin, precision = copy.deepcopy(model), MixedPrecision(model, dtype=dtype)
    precision.backward(lambda: model(*batch))
    twin(*batch).backward()
    assert relative_error(flat_gradient(model), flat_gradient(twin)) > 0.3
    assert kinds(precision) == set() and precision.summary()["half_fraction"] == 1


def audited_in_bf16(model, loss):
    """The guard, and the error of the gradient that it leaves."""
    twin, precision = copy.deepcopy(model), MixedPrecision(model, dtype="bf16")
    precision.backward(lambda: loss(model))
    loss(twin).backward()
    return precision, relative_error(flat_gradient(model), flat_gradient(twin))


@pytest.mark.parametrize("seed", range(3))
def test_updates_that_have_yet_to_move_a_16_bit_checkpoints_weights_are_no_finding(seed):
    torch.manual_seed(seed)
    model, x = (
        nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(12))),
        torch.rand(16, 128),
    )
    for layer in model:
        layer.weight.data = (torch.rand(128, 128) / 64).bfloat16().float() * (1 + 2**-9)
    y = 0.93 * model(x).detach()
    precision, error = audited_in_bf16(model, lambda m: F.mse_loss(m(x), y))
    assert error > 2 * TOLERANCE["bf16"] and kinds(precision) == set()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("is_bias", [False, True])
def test_noise_in_many_layers_is_borne_and_a_bias_of_its_size_is_cured(is_bias, seed):
    """The noise is that of logits with a large offset, as GPT-2's. The bias is of coarse inputs."""

    def forward(m, x, y):
        x = x @ m.eye + 100 - 100 if is_bias else x
        return sum(F.cross_entropy(head(x), y) for head in m.heads)

    torch.manual_seed(seed)
    model = Net(forward, heads=nn.ModuleList(nn.Linear(16, 32, bias=False) for _ in range(16)))
    model.register_buffer("eye", torch.eye(16))
    for head in model.heads:
        head.weight.data.normal_()[:, :8] = 0 if is_bias else -250 * torch.rand(8)
    x, y = torch.cat([torch.rand(16, 8), torch.randn(16, 8)], 1), torch.randint(32, (16,))
    precision, error = audited_in_bf16(model, lambda m: m(x, y))
    if is_bias:
        assert precision.promoted and error < TOLERANCE["bf16"]
    else:
        assert error > TOLERANCE["bf16"] and kinds(precision) == set()


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_an_error_in_every_block_is_cured_whatever_that_costs(dtype):
    def block(m, x):
        return x + (m.offset(x) - 1000).tanh()

    torch.manual_seed(0)
    blocks = [Net(block, offset=nn.Linear(8, 8)) for _ in range(12)]
    for each in blocks:
        nn.init.constant_(each.offset.bias, 1000)
    model, x = nn.Sequential(*blocks, nn.Linear(8, 4)), torch.randn(32, 8)
    twin, precision = copy.deepcopy(model), MixedPrecision(model, dtype=dtype)
    precision.backward(lambda: model(x).square().mean())
    twin(x).square().mean().backward()
    error = relative_error(flat_gradient(model), flat_gradient(twin))
    assert error < TOLERANCE[dtype] and "12" not in precision.promoted


def test_an_error_that_no_module_causes_puts_the_model_in_fp32():
    torch.manual_seed(0)
    model = Net(lambda m, x: m.layer(x).half().float().sum(0), layer=nn.Linear(4, 4))
    twin, x = copy.deepcopy(model), torch.randn(8, 4)
    precision = MixedPrecision(model)

    def loss(model):
        output = model(x).square()
        output.grad_fn.register_prehook(lambda gradients: (gradients[0].clamp(max=1),))
        return output.sum()

    precision.backward(lambda: loss(model))
    loss(twin).backward()
    assert torch.equal(flat_gradient(model), flat_gradient(twin))
    assert kinds(precision) == {"fp32_model"} and precision.summary()["dtype"] == "fp32"


def test_a_temperature_whose_gradient_is_near_zero_by_chance_is_no_error():
    torch.manual_seed(0)
    model = Net(
        lambda m, x: m.heat * m.layer(x), layer=nn.Linear(8, 8), heat=nn.Parameter(torch.ones(()))
    )
    x, y = torch.randn(2, 64, 8)
    output = model(x).detach()
    y -= 0.99999 * output * (y * output).sum() / output.square().sum()
    twin, precision = copy.deepcopy(model), MixedPrecision(model, dtype="bf16")
    precision.backward(lambda: (model(x) * y).sum())
    (twin(x) * y).sum().backward()
    assert relative_error(model.heat.grad, twin.heat.grad) > 0.5 and kinds(precision) == set()


def test_residuals_of_exactly_zero_are_no_error_in_an_l1_loss():
    torch.manual_seed(0)
    layer, x = nn.Linear(8, 8), torch.randn(4096, 8) + 1
    y = layer(x).detach() + torch.randn(4096, 8) * (torch.rand(4096, 1) < 0.8)
    precision = MixedPrecision(layer)
    precision.backward(lambda: F.l1_loss(layer(x), y))
    assert kinds(precision) == set()


@pytest.mark.parametrize("rows", [1001, 20_001])
def test_relus_that_rounding_flips_are_no_error_in_a_batch_of_any_size(rows):
    def forward(m, x, y):
        return (m.second((m.first(x) + 1).relu()) * y).mean()

    torch.manual_seed(0)
    model = Net(forward, first=nn.Linear(4, 63), second=nn.Linear(63, 1))
    # A tenth of the rows lie on the kink, far closer than fp16 can tell.
    nn.init.constant_(model.first.bias, -1)
    x, y = torch.randn(rows, 4), torch.randn(rows, 1)
    x[::10] *= 1e-4
    twin, precision = copy.deepcopy(model), MixedPrecision(model)
    precision.backward(lambda: model(x, y))
    twin(x, y).backward()
    assert relative_error(model.first.bias.grad, twin.first.bias.grad) > 0.1
    assert kinds(precision) == set()


@pytest.mark.parametrize(("dtype", "seed"), SETTINGS)
@pytest.mark.parametrize("name", EXACT)
def test_a_fit_that_is_finer_than_16_bits_gets_fp32s_gradient(name, dtype, seed):
    precision, model, twin, batch = audited(name, dtype, seed)
    twin(*batch).backward()
    assert EXACT[name] in precision.promoted
    torch.testing.assert_close(flat_gradient(model), flat_gradient(twin), rtol=0.05, atol=1e-6)


@pytest.mark.parametrize(
    ("every", "expected"), [(0, []), (3, [1, 2, 3, 6, 9]), (1000, [1, 2, 4, 8])]
)
def test_audits_run_early_and_often_and_then_as_rarely_as_asked(every, expected):
    rig, calls, passes = Rig(audit_every=every), itertools.count(), {}
    for step in range(1, 10):
        before = next(calls)
        rig.precision.backward(lambda: 0 * next(calls) + rig.loss(weight=0.1))
        passes[step] = next(calls) - before - 1
    assert [step for step in passes if passes[step] > 1] == expected
    assert max(passes.values()) <= 2


@pytest.mark.slow
def test_audits_add_under_two_percent_to_a_long_run():
    rig, calls = Rig(nn.Linear(4, 1)), itertools.count()
    for _ in range(10_000):
        rig.x, rig.y = torch.randn(16, 4), torch.randn(16, 1)
        rig.optimizer.zero_grad()
        rig.precision.backward(lambda: 0 * next(calls) + rig.loss())
        rig.precision.step()
    assert 10_000 < next(calls) <= 10_200 and not rig.precision.promoted


@pytest.mark.parametrize("door", DOORS)
def test_a_wrong_buffer_is_cured_although_the_gradient_is_right(door):
    def forward(m, x):
        features = m.probe(x)
        m.spread.copy_((features - 1000).detach().square().mean(0))
        return m.head(x).square().mean()

    torch.manual_seed(0)
    model, x = Net(forward, probe=nn.Linear(4, 2), head=nn.Linear(4, 64)), torch.randn(16, 4) / 50
    model.register_buffer("spread", torch.zeros(2))
    nn.init.constant_(model.probe.bias, 1000)
    twin, precision = copy.deepcopy(model), DOORS[door](model)
    for _ in range(2):  # A wrapped call has returned before it is audited.
        precision.backward(lambda: model(x))
    twin(x)
    assert precision.promoted == ["probe"]
    torch.testing.assert_close(model.spread, twin.spread)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("door", DOORS)
def test_an_error_that_begins_after_40_healthy_steps_is_found_by_the_next_audit(door, dtype):
    torch.manual_seed(0)
    angle = nn.Linear(1, 32).requires_grad_(False)
    model = Net(lambda m, time: m.head(m.angle(time).sin()), angle=angle, head=nn.Linear(32, 64))
    twin, precision = copy.deepcopy(model), DOORS[door](model, dtype=dtype)
    for step in range(1, 65):
        assert not precision.promoted
        time, y = torch.rand(16, 1) * (1 if step <= 40 else 3e4), torch.randn(16, 64)
        model.zero_grad()
        precision.backward(lambda time=time, y=y: F.mse_loss(model(time), y))
    F.mse_loss(twin(time), y).backward()
    assert precision.promoted == ["angle"]
    assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.02


def test_a_search_stops_at_its_bound_with_a_cure_that_works():
    places, tried = [str(number) for number in range(300)], []
    needed = set(places[::7])
    cure = search.smallest_cure(lambda each: tried.append(each) or needed <= set(each), places)
    assert len(tried) == search.MOST_TRIALS and not cure.minimal and needed < set(cure.places)
    cure = search.smallest_cure(lambda each: {"3", "250"} <= set(each), places)
    assert (set(cure.places), cure.minimal) == ({"3", "250"}, True)


def test_a_search_that_reaches_its_bound_says_so():
    def forward(m, time, y):
        return F.mse_loss(m.head(torch.cat([angle(time).sin() for angle in m.angles], 1)), y)

    torch.manual_seed(0)
    angles = nn.ModuleList(nn.Linear(1, 2).requires_grad_(False) for _ in range(40))
    model = Net(forward, angles=angles, head=nn.Linear(80, 64))
    batch, calls = (1e4 * torch.rand(32, 1), torch.randn(32, 64)), itertools.count()
    twin, precision = copy.deepcopy(model), MixedPrecision(model)
    precision.backward(lambda: 0 * next(calls) + model(*batch))
    twin(*batch).backward()
    assert any("reached its bound" in event.message for event in precision.events)
    assert next(calls) <= search.MOST_TRIALS + 16
    assert relative_error(model.head.weight.grad, twin.head.weight.grad) < 0.05


def test_a_place_that_overflows_again_waits_twice_as_long_and_a_configured_one_stays():
    rig = Rig(audit_every=16, fp32_modules=["4"])
    for step in range(1, 860):
        rig.step(BEYOND_HALF if step in (5, 300) else 1)
    changes = [event for event in rig.precision.events if event.kind in ("promoted", "demoted")]
    assert [event.module for event in changes] == ["0"] * 4
    first, back, again, last = (event.step for event in changes)
    assert (first, again) == (5, 300) and 256 <= back - first < 280 and 512 <= last - again < 540
    with rig.precision.autocast():
        assert rig.model(rig.x).dtype is torch.float32


def test_a_place_that_keeps_needing_fp32_between_audits_is_not_demoted():
    rig = Rig(audit_every=16)
    for step in range(1, 600):
        rig.step(BEYOND_HALF if step % 100 == 5 else 1)
    assert len(rig.events("promoted")) == 1 and not rig.events("demoted")


def test_each_optimizers_loss_is_audited():
    rig, case = Rig(), CASES["rotary_long_positions"]()
    optimizers = [rig.optimizer, case.optimizer(case.model.parameters())]
    precision = MixedPrecision({"healthy": rig.model, "rotary": case.model}, optimizers)
    precision.backward(rig.loss)
    precision.step(rig.optimizer)
    precision.backward(lambda: case.model(*case.batch))
    assert precision.promoted == ["rotary:self"]


def test_the_search_takes_few_passes_in_a_large_model():
    case, calls = CASES["rotary_long_positions"](), itertools.count()
    idle = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(200))
    precision = MixedPrecision([idle, case.model])
    precision.backward(lambda: 0 * next(calls) + case.model(*case.batch))
    assert precision.promoted == ["1:self"] and next(calls) < 40
    (event,) = (event for event in precision.events if event.kind == "promoted")
    assert event.operator == "matmul" and "wrong in fp16" in event.message


def test_a_mismatch_obeys_on_overflow():
    case = CASES["ssim_variance_cancellation"]()
    skipping = MixedPrecision(case.model, on_overflow="skip")
    skipping.backward(lambda: case.model(*case.batch))
    assert not skipping.promoted and "audit" in {event.kind for event in skipping.events}
    with pytest.raises(PrecisionError, match="the root module"):
        MixedPrecision(case.model, on_overflow="raise").backward(lambda: case.model(*case.batch))


def test_an_audit_that_runs_out_of_memory_is_skipped():
    rig = Rig()

    def loss():
        if rig.model(rig.x).dtype is torch.float32:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return rig.loss()

    rig.precision.backward(loss)
    assert rig.gradient_error() < 0.01 and len(rig.events("audit_skipped")) == 1
