"""Training that stays finite and ends worse than float32, or gives up 16 bits for nothing.

Each case takes a door's class. What it tests is inside its model, so that ``wrap`` has to guard it
too. Most follow public bug reports.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import Normal
from torch.optim import SGD, Adam, Optimizer

from tests.cases.more_models import Net
from tests.cases.usage import (
    Plain,
    PrecisionClass,
    UsageCase,
    assert_matches_plain,
    mlp,
    seed,
    weights,
)

ACCURACY_CASES: dict[str, UsageCase] = {}
MAX_EXCESS = 1.25  # The final error, as a multiple of float32's.


def accuracy_case(*dtypes: str) -> Callable[[UsageCase], UsageCase]:
    def register(case: UsageCase) -> UsageCase:
        for dtype in dtypes:
            ACCURACY_CASES[f"{case.__name__}[{dtype}]"] = lambda mixed, dtype=dtype: case(
                functools.partial(mixed, dtype=dtype)
            )
        return case

    return register


def update(precision: object, optimizer: Optimizer, loss: Callable[[], Tensor]) -> None:
    optimizer.zero_grad()
    precision.backward(loss)
    assert precision.step(optimizer), "a good batch was dropped"


def assert_ends_as_well(train: Callable[[PrecisionClass], float], mixed: PrecisionClass) -> None:
    """``train`` returns an error measured in float32."""
    seed()
    expected = train(Plain)
    seed()
    actual = train(mixed)
    assert actual <= MAX_EXCESS * expected, f"final error {actual:.3g}, float32's {expected:.3g}"


def dtypes_of(layer: nn.Module) -> list[torch.dtype]:
    seen: list[torch.dtype] = []
    layer.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    return seen


# ---- An error that the loss amplifies


@accuracy_case("fp16", "bf16")
def value_head_near_300(mixed: PrecisionClass) -> None:
    """The output's rounding is larger than what is left to learn. The body needs no promotion."""

    def train(each: PrecisionClass) -> float:
        model = nn.Sequential(
            nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 1)
        )
        nn.init.constant_(model[4].bias, 300)
        optimizer = SGD(model.parameters(), 0.05)
        precision, body = each(model, optimizer), dtypes_of(model[2])

        def error(x: Tensor) -> Tensor:
            noise = 0.01 * torch.randn(len(x), 1)
            return F.mse_loss(model(x), 300 + 0.02 * x.sum(1, keepdim=True) + noise)

        for x in torch.randn(200, 64, 8):
            update(precision, optimizer, lambda: error(x))
        assert each is Plain or body[-1] is not torch.float32, "the body left 16 bits"
        return error(torch.randn(2048, 8)).item()

    assert_ends_as_well(train, mixed)


@accuracy_case("bf16")
def sine_network_fits_a_signal(mixed: PrecisionClass) -> None:
    """The noise that the loss amplifies comes from the first layer, and not from the output."""

    def train(each: PrecisionClass) -> float:
        layers = {"a": nn.Linear(1, 32), "b": nn.Linear(32, 32), "c": nn.Linear(32, 1)}
        model = Net(lambda m, x: m.c((30 * m.b((30 * m.a(x)).sin())).sin()), **layers)
        nn.init.uniform_(model.b.weight, -0.014, 0.014)
        optimizer = Adam(model.parameters(), 2e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
        precision = each(model, optimizer)

        def error(x: Tensor) -> Tensor:
            return F.mse_loss(model(x), (20 * x).sin() + 0.003 * torch.randn_like(x))

        for x in 2 * torch.rand(200, 128, 1) - 1:
            update(precision, optimizer, lambda: error(x))
            schedule.step()
        return error(2 * torch.rand(1024, 1) - 1).item()

    assert_ends_as_well(train, mixed)


@accuracy_case("fp16")
def small_head_beside_a_large_one(mixed: PrecisionClass) -> None:
    """One loss scale cannot suit both, and Adam trains the small one as fast as the other."""

    def train(each: PrecisionClass) -> float:
        model = Net(lambda m, x: (m.large(x), m.small(x)), large=mlp(4, 4), small=mlp(4, 4))
        optimizer = Adam(model.parameters(), 1e-2)
        precision = each(model, optimizer)

        def loss(x: Tensor) -> Tensor:
            large, small = model(x)
            return 1e5 * F.mse_loss(large, x + torch.randn_like(x)) + 1e-5 * F.mse_loss(small, x)

        for x in torch.randn(60, 64, 4):
            update(precision, optimizer, lambda: loss(x))
        return F.mse_loss(model(x)[1], x).item()

    assert_ends_as_well(train, mixed)


@accuracy_case("bf16")
def narrow_gaussian_policy(mixed: PrecisionClass) -> None:
    """A policy's sigma is so small beside its mean that the mean's rounding is a sigma or more."""

    def train(each: PrecisionClass) -> float:
        mean, x = mlp(6, 2), torch.randn(128, 6)
        with torch.no_grad():
            mean[3].bias.add_(2)
            action = mean(x) + 3e-3 * x[:, :2] + 1e-3 * torch.randn(128, 2)
        optimizer = Adam(mean.parameters(), 5e-5)
        precision = each(mean, optimizer)
        for _ in range(40):
            update(precision, optimizer, lambda: -Normal(mean(x), 2e-3).log_prob(action).mean())
        return F.mse_loss(mean(x), action).item()

    assert_ends_as_well(train, mixed)


# ---- An error that the first batch does not show


@accuracy_case("fp16", "bf16")
def zero_initialised_gate_hides_angles(mixed: PrecisionClass) -> None:
    """As in adaLN-Zero, ControlNet and LoRA, nothing flows through the faulty branch at first."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("frequencies", torch.logspace(0, -2, 16)[None])
            self.body = nn.Sequential(nn.Linear(32, 32), nn.SiLU())
            self.gate, self.skip, self.head = nn.Linear(32, 8), nn.Linear(4, 8), nn.Linear(8, 1)
            for tensor in (self.gate.weight, self.gate.bias, self.head.weight):
                nn.init.zeros_(tensor)

        def forward(self, x: Tensor, position: Tensor) -> Tensor:
            angle = position @ self.frequencies
            features = self.body(torch.cat([angle.sin(), angle.cos()], -1))
            return self.head(self.skip(x) + self.gate(features))

    def train(each: PrecisionClass) -> float:
        model = Model()
        optimizer = Adam(model.parameters(), 3e-3)
        precision = each(model, optimizer)

        def error(x: Tensor, position: Tensor) -> Tensor:
            return F.mse_loss(model(x, position), x[:, :1] + position.sin()) + 0.01

        inputs, positions = torch.randn(300, 64, 4), torch.randint(16384, (300, 64, 1)).float()
        for x, position in zip(inputs, positions, strict=True):
            update(precision, optimizer, lambda: error(x, position))
        return error(torch.randn(2048, 4), torch.randint(16384, (2048, 1)).float()).item()

    assert_ends_as_well(train, mixed)


@accuracy_case("fp16")
def small_loss_switched_on_after_warm_up(mixed: PrecisionClass) -> None:
    """One branch's gradient underflows while the whole gradient's norm is healthy."""

    def train(each: PrecisionClass) -> float:
        main, auxiliary = mlp(8, 8), mlp(8, 8)
        optimizer = Adam([*main.parameters(), *auxiliary.parameters()], 3e-3)
        precision = each([main, auxiliary], optimizer)
        for step, x in enumerate(torch.randn(200, 256, 8)):
            weight = 2e-5 * (step >= 5)

            def loss() -> Tensor:
                error = F.mse_loss(255 * main(x), 255 * x)
                return 8 * error + weight * F.mse_loss(auxiliary(x), x)

            update(precision, optimizer, loss)
        return F.mse_loss(auxiliary(x), x).item()

    assert_ends_as_well(train, mixed)


@accuracy_case("bf16")
def error_grows_as_distillation_converges(mixed: PrecisionClass) -> None:
    """Late in training the gradient is a small difference of two softmaxes."""

    def train(each: PrecisionClass) -> float:
        teacher, student = nn.Linear(8, 32), nn.Linear(8, 32)
        with torch.no_grad():
            teacher.weight.mul_(8)
            teacher.bias.add_(20)
            student.bias.add_(20)
        optimizer = Adam(student.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 250)

        def forward(m: nn.Module, x: Tensor) -> Tensor:
            with torch.no_grad():
                wanted = m.teacher(x).softmax(-1)
            return F.kl_div(m.student(x).log_softmax(-1), wanted, reduction="batchmean")

        divergence = Net(forward, student=student, teacher=teacher)
        precision = each(divergence, optimizer)
        for x in torch.randn(250, 64, 8):
            update(precision, optimizer, lambda: divergence(x))
            schedule.step()
        return divergence(torch.randn(1024, 8)).item()

    assert_ends_as_well(train, mixed)


@accuracy_case("fp16", "bf16")
def hub_in_a_later_graph(mixed: PrecisionClass) -> None:
    """A node's degree is counted in place, past the point where adding 1 changes nothing."""

    def pooled(m: nn.Module, x: Tensor, receiver: Tensor) -> Tensor:
        message = m.message(x).relu()
        total = message.new_zeros(4, 8).index_add_(0, receiver, message)
        degree = message.new_zeros(4).index_add_(0, receiver, message.new_ones(len(x)))
        return m.head(total / degree[:, None])

    def loop(each: PrecisionClass) -> dict[str, Tensor]:
        model = Net(pooled, message=nn.Linear(4, 8), head=mlp(8, 1))
        optimizer = SGD(model.parameters(), 0.05)
        precision, start = each(model, optimizer), weights(model)
        for hub in [100] + [6000] * 15:
            receiver = torch.arange(4).repeat_interleave(torch.tensor([hub, 50, 20, 10]))
            centres = torch.randn(4, 4)
            x = centres[receiver] + 0.5 * torch.randn(len(receiver), 4)
            update(precision, optimizer, lambda: F.mse_loss(model(x, receiver), centres[:, :1]))
        return {"movement": weights(model) - start}

    assert_matches_plain(loop, mixed, 0.1)


@accuracy_case("fp16")
def confident_scores_tie(mixed: PrecisionClass) -> None:
    """In evaluation, a sigmoid of large logits gives many documents one score."""

    def loop(each: PrecisionClass) -> dict[str, Tensor]:
        model = mlp(4, 1).append(nn.Sigmoid())
        with torch.no_grad():
            model[3].weight.mul_(3)
            model[3].bias.add_(8)
        with torch.no_grad(), each(model).autocast():
            scores = model(torch.randn(100, 4)).flatten()
        return {"ranks": scores.argsort(stable=True).argsort() - 49.5}

    assert_matches_plain(loop, mixed, 0.1)


# ---- Losses of different sizes


@accuracy_case("fp16")
def three_losses_keep_their_own_scales(mixed: PrecisionClass) -> None:
    """Once they have settled, a loss takes one pass."""
    seed()
    models = [mlp(8, 8) for _ in range(3)]
    optimizers = [Adam(model.parameters()) for model in models]
    precision, late_passes = mixed(models, optimizers, audit_every=0), itertools.count()

    def count(*hook_arguments: object) -> None:
        if step >= 10:
            next(late_passes)

    for model in models:
        model[0].register_forward_hook(count)
    for step, x in enumerate(torch.randn(40, 32, 8)):  # noqa: B007
        for model, optimizer, weight in zip(models, optimizers, (1e3, 1e-4, 1e-4), strict=True):
            update(precision, optimizer, lambda: weight * F.mse_loss(model(x), x))
    assert 1 <= (passes := next(late_passes) / (3 * 30)) <= 1.1, f"{passes:.1f} passes a loss"


@accuracy_case("fp16")
def rare_large_batches_without_replay(mixed: PrecisionClass) -> None:
    """With ``backward(loss)``, the batches that matter most must not be the ones dropped."""
    seed()
    model = mlp(8, 8)
    optimizer = Adam(model.parameters())
    precision, applied = mixed(model, optimizer), []
    for step, x in enumerate(torch.randn(200, 32, 8)):
        optimizer.zero_grad()
        with precision.autocast():
            loss = (100 if step % 10 == 5 else 1e-6) * F.mse_loss(model(x), x)
        precision.backward(loss)
        applied.append(precision.step())
    assert sum(applied[5::10]) >= 18, f"{sum(applied[5::10])} of 20 large batches were applied"


# ---- 16 bits given up for nothing


@accuracy_case("fp16")
def one_outlier_is_forgotten(mixed: PrecisionClass) -> None:
    """One cell holds a missing-value code. A thousand steps later the model is in 16 bits again."""
    seed()
    model = mlp(16, 1)
    optimizer = Adam(model.parameters())
    precision, first = mixed(model, optimizer), dtypes_of(model[0])
    for step, x in enumerate(torch.randn(1100, 32, 16)):
        y = x[:, :1] + 0.3 * torch.randn(32, 1)
        if step == 10:
            x[0, 3] = 9_999_999
        update(precision, optimizer, lambda: F.smooth_l1_loss(model(x), y))
    assert first[-1] is not torch.float32, f"still promoted: {precision.promoted}"


@accuracy_case("fp16")
def large_mask_added_in_place(mixed: PrecisionClass) -> None:
    """A padded row is masked whole. That is no reason to run the projections in float32."""

    class Attention(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.project = nn.Linear(16, 16)

        def forward(self, x: Tensor, mask: Tensor) -> Tensor:
            hidden = self.project(x)
            scores = hidden @ hidden.T
            scores += mask
            return (scores.softmax(-1) @ hidden)[:-1]

    seed()
    model, mask = Attention(), torch.full((8, 8), -1e10).triu(1)
    mask[-1] = -1e10
    precision, x = mixed(model), torch.randn(8, 16)
    for _ in range(2):
        assert math.isfinite(precision.backward(lambda: model(x, mask).square().mean()))
    assert not precision.promoted, f"promoted {precision.promoted}"


@accuracy_case("fp16", "bf16")
def model_prepared_by_accelerate(mixed: PrecisionClass) -> None:
    """accelerate hides a ``torch.autocast`` under another wrapper. It must not mean float32."""
    seed()
    model = mlp()
    inner = torch.autocast(torch.get_default_device().type, torch.bfloat16)(model.forward)
    model.forward = lambda x: inner(x).float()
    precision, first, x = mixed(model), dtypes_of(model[0]), torch.randn(16, 4)
    for _ in range(2):
        precision.backward(lambda: model(x).square().mean())
    assert first[-1] is not torch.float32, "the model ran in float32"


@accuracy_case("fp16", "bf16")
def experts_in_a_grouped_matmul(mixed: PrecisionClass) -> None:
    """Most of a mixture of experts' arithmetic must be in 16 bits, as ``half_fraction`` says."""
    seed()
    offsets, seen = torch.tensor([8, 16], dtype=torch.int32), []

    def loss(m: nn.Module, x: Tensor) -> Tensor:
        output = F.grouped_mm(x, m.experts, offs=offsets)
        seen.append(output.dtype)
        return output.square().mean()

    model = Net(loss, experts=nn.Parameter(torch.randn(2, 16, 32) / 4))
    precision, x = mixed(model), torch.randn(16, 16)
    for _ in range(2):
        precision.backward(lambda: model(x))
    assert seen[-1] is not torch.float32, "the experts ran in float32"


@accuracy_case("fp16", "bf16")
def deep_chaotic_network_stays_in_16_bits(mixed: PrecisionClass) -> None:
    """A control: any rounding changes this gradient by half, and no place is to blame."""
    seed()
    blocks = [
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        for _ in range(30)
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))
    optimizer = SGD(model.parameters(), 1e-3)
    precision = mixed(model, optimizer)
    for x, y in zip(torch.randn(10, 8, 8, 8, 8), torch.randint(10, (10, 8)), strict=True):
        update(precision, optimizer, lambda: F.cross_entropy(model(x), y))
    assert precision.summary()["half_fraction"] >= 0.9, f"promoted {precision.promoted}"
