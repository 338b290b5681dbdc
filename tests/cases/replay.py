"""What a replayed pass must not leave behind. Each case takes the ``MixedPrecision`` class."""

from __future__ import annotations

import itertools
import math
import traceback

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD

from tests.cases.usage import (
    BEYOND_HALF,
    PrecisionClass,
    Results,
    UsageCase,
    assert_matches_plain,
    gradients,
    mlp,
    seed,
    weights,
)

REPLAY_CASES: dict[str, UsageCase] = {}
# What these edit is edited by the model, so they test ``wrap`` too.
INSIDE_A_CALL = {
    "input_scaled_in_place",
    "cache_object_passed_in",
    "statistics_in_a_dict_survive_a_bad_batch",
    "kernel_error_is_quoted",
}


def replay_case(case: UsageCase) -> UsageCase:
    REPLAY_CASES[case.__name__] = case
    return case


@replay_case
def input_scaled_in_place(mixed: PrecisionClass) -> None:
    class Model(nn.Linear):
        def forward(self, pixels: Tensor) -> Tensor:
            pixels /= 255
            return super().forward(pixels)

    def loop(each: PrecisionClass) -> Results:
        model, pixels, y = Model(16, 1), 255 * torch.rand(8, 16), torch.randn(8, 1)
        each(model).backward(lambda: F.mse_loss(model(pixels), y))
        return {"gradient": gradients(model), "pixels": pixels}

    assert_matches_plain(loop, mixed)


@replay_case
def labels_shifted_in_place_by_the_loss(mixed: PrecisionClass) -> None:
    def loop(each: PrecisionClass) -> Results:
        model, x, labels = mlp(4, 30), torch.randn(16, 4), torch.randint(20, 30, (16,))
        each(model).backward(lambda: F.cross_entropy(model(x), labels.sub_(1)))
        return {"gradient": gradients(model), "labels": labels}

    assert_matches_plain(loop, mixed)


@replay_case
def function_that_cannot_run_twice(mixed: PrecisionClass) -> None:
    """If only a replay fails, the result is right or the error says that it was a replay."""

    def loop(each: PrecisionClass) -> Results:
        model, batch = mlp(), {"x": torch.randn(16, 4), "y": torch.randn(16, 1)}
        each(model).backward(lambda: F.mse_loss(model(batch["x"]), batch.pop("y")))
        return {"gradient": gradients(model)}

    try:
        assert_matches_plain(loop, mixed)
    except AssertionError:
        raise
    except Exception as error:
        text = "".join(traceback.format_exception_only(error))
        assert "replay" in text, f"nothing points to the replay in {text}"


@replay_case
def cache_object_passed_in(mixed: PrecisionClass) -> None:
    """A prefilled key-value cache grows once."""

    class Cache:
        def __init__(self) -> None:
            self.layers = [torch.randn(4, 8)]

    class Model(nn.Linear):
        def forward(self, x: Tensor, cache: Cache) -> Tensor:
            cache.layers[0] = torch.cat([cache.layers[0], super().forward(x)])
            return cache.layers[0].square().mean()

    def loop(each: PrecisionClass) -> Results:
        model, cache, x = Model(4, 8), Cache(), torch.randn(4, 4)
        each(model).backward(lambda: model(x, cache))
        return {"gradient": gradients(model), "cache": cache.layers[0].detach()}

    assert_matches_plain(loop, mixed)


@replay_case
def statistics_in_a_dict_survive_a_bad_batch(mixed: PrecisionClass) -> None:
    class Model(nn.Linear):
        def __init__(self) -> None:
            super().__init__(4, 1)
            self.running, self.history = {"mean": torch.zeros(())}, []

        def forward(self, x: Tensor) -> Tensor:
            y = super().forward(x)
            self.running["mean"] = 0.9 * self.running["mean"] + 0.1 * y.detach().mean()
            self.history.append(len(x))
            return y - self.running["mean"]

    seed()
    model = Model()
    precision = mixed(model)
    for gain in (1, math.nan, 1):
        x = gain * torch.randn(8, 4)
        loss = precision.backward(lambda: model(x).square().mean())
    assert loss.isfinite(), f"the model keeps {model.running}"
    assert len(model.history) == 2, f"{len(model.history)} entries for two good batches"


@replay_case
def unregistered_criterion_in_a_dict(mixed: PrecisionClass) -> None:
    class Counting(nn.MSELoss):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, output: Tensor, target: Tensor) -> Tensor:
            self.calls += 1
            return super().forward(output, target)

    def loop(each: PrecisionClass) -> Results:
        model, losses, x = mlp(), {"main": Counting()}, torch.randn(16, 4)
        each(model).backward(lambda: losses["main"](model(x), x[:, :1]))
        return {"calls": losses["main"].calls}

    assert_matches_plain(loop, mixed, 0)


@replay_case
def generator_of_the_users_own(mixed: PrecisionClass) -> None:
    """As diffusion scripts draw their noise. Every pass sees the same, and it advances once."""

    def loop(each: PrecisionClass) -> Results:
        model, generator = mlp(), torch.Generator(torch.get_default_device()).manual_seed(1)
        each(model).backward(lambda: model(torch.randn(4, 4, generator=generator)).square().mean())
        return {"gradient": gradients(model), "next": torch.randn(8, generator=generator)}

    assert_matches_plain(loop, mixed)


@replay_case
def weights_are_never_disturbed(mixed: PrecisionClass) -> None:
    """Another thread may be acting with them. This converged model's gradient is noise."""
    seed()
    model, x = mlp(), torch.randn(8, 4)
    y = model(x).detach() + 1e-5 * torch.randn(8, 1)
    before, disturbed = weights(model), itertools.count()

    def loss() -> Tensor:
        if not torch.equal(weights(model), before):
            next(disturbed)
        return F.mse_loss(model(x), y)

    mixed(model).backward(loss)
    assert not next(disturbed), "a pass saw other weights"


@replay_case
def first_batch_takes_few_passes(mixed: PrecisionClass) -> None:
    """A loss that needs a much lower scale than the first is the usual case, not a search."""
    seed()
    model, x, passes = mlp(), torch.randn(16, 4), itertools.count()

    def loss() -> Tensor:
        next(passes)
        return 3000 * model(x).square().mean()

    mixed(model).backward(loss)
    assert (count := next(passes)) <= 5, f"{count} passes"


@replay_case
def kernel_error_is_quoted(mixed: PrecisionClass) -> None:
    """A place that raises in 16 bits is not reported as having overflowed."""

    class Picky(nn.Module):
        def forward(self, x: Tensor) -> Tensor:
            if x.dtype is not torch.float32:
                raise RuntimeError("this kernel takes float32 alone")
            return x

    seed()
    model, x = nn.Sequential(nn.Linear(4, 4), Picky(), nn.Linear(4, 1)), torch.randn(8, 4)
    precision = mixed(model, SGD(model.parameters(), 0.1))
    precision.backward(lambda: model(x).square().mean())
    text = " ".join(event.message for event in precision.events)
    assert precision.step() and "float32 alone" in text and "not finite" not in text, text


@replay_case
def overflow_behind_an_edited_input(mixed: PrecisionClass) -> None:
    """The same as the first case, on a late step that nothing expected to replay."""

    def loop(each: PrecisionClass) -> Results:
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1))
        precision = each(model)
        for gain in [1] * 22 + [BEYOND_HALF]:
            model.zero_grad()
            x = gain * torch.randn(16, 4)
            precision.backward(lambda: model(x.add_(gain)).square().mean())
        return {"gradient": gradients(model), "x": x}

    assert_matches_plain(loop, mixed)
