"""Ordinary float32 loops with one added line. Each case takes the ``wrap`` function.

A loop runs with ``wrap`` and without, and the results are compared. From its fourth batch on, the
inputs are too large for float16, so each loop also has to come through a repair.
"""

from __future__ import annotations

import copy
import io
import math
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import LBFGS, SGD
from torch.utils.checkpoint import checkpoint

from tests.cases.usage import BEYOND_HALF, Results, assert_close, gradients, seed, weights

Wrap = Callable[[nn.Module], nn.Module]
WRAP_CASES: dict[str, Callable[[Wrap], None]] = {}


def unwrapped(model: nn.Module) -> nn.Module:
    return model


def wrap_case(loop: Callable[[Wrap], Results]) -> Callable[[Wrap], Results]:
    def check(wrap: Wrap) -> None:
        seed()
        expected = loop(unwrapped)
        seed()
        for name, actual in loop(wrap).items():
            assert_close(name, actual, expected[name], 0.03)

    WRAP_CASES[loop.__name__] = check
    return loop


def net(outputs: int = 1, *, dropout: float = 0) -> nn.Sequential:
    layers = nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh(), nn.Dropout(dropout)
    return nn.Sequential(*layers, nn.Linear(16, outputs))


def batches(count: int = 6) -> Iterator[tuple[Tensor, Tensor]]:
    for step, x in enumerate(torch.randn(count, 16, 4)):
        yield x * (BEYOND_HALF if step >= 3 else 1), x.sum(1, keepdim=True).sin()


def train(model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], lr: float = 0.05) -> Results:
    optimizer, start, losses = SGD(model.parameters(), lr), weights(model), []
    for x, y in batches():
        optimizer.zero_grad()
        losses.append(loss(x, y))
        losses[-1].backward()
        optimizer.step()
    return {"movement": weights(model) - start, "losses": torch.stack(losses).detach()}


@wrap_case
def plain_loop(wrap: Wrap) -> Results:
    """The loss is finite on the batch that overflows, and the healthy layer stays in 16 bits."""
    seen = []

    class Watched(nn.Linear):
        def forward(self, x: Tensor) -> Tensor:
            output = super().forward(x)
            seen.append(output.dtype)
            return output

    model = wrap(nn.Sequential(net(4, dropout=0.2), Watched(4, 4), nn.Linear(4, 1)))
    results = train(model, lambda x, y: F.mse_loss(model(x), y))
    assert wrap is unwrapped or seen[-1] is torch.float16, "a healthy layer left float16"
    return results | {"next random numbers": torch.rand(8)}


@wrap_case
def tiny_loss_needs_no_scaler(wrap: Wrap) -> Results:
    model = wrap(net())
    return train(model, lambda x, y: 1e-9 * F.mse_loss(model(x), y), lr=5e7)


@wrap_case
def loop_that_already_has_autocast_and_a_scaler(wrap: Wrap) -> Results:
    model, on, device = wrap(net()), wrap is not unwrapped, torch.get_default_device().type
    optimizer, start = SGD(model.parameters(), 0.05), weights(model)
    scaler = torch.amp.GradScaler(device, enabled=on)
    for x, y in batches():
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16, enabled=on):
            loss = F.mse_loss(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    return {"movement": weights(model) - start}


@wrap_case
def two_calls_and_accumulation(wrap: Wrap) -> Results:
    """Two views of a batch go through BatchNorm before one backward pass, as in SimCLR."""
    model = wrap(nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    for x, y in batches():
        (F.mse_loss(model(x), y) + F.mse_loss(model(x.flip(1)), y)).backward()
    norm = model[1]
    return {"gradient": gradients(model), "mean": norm.running_mean, "n": norm.num_batches_tracked}


@wrap_case
def gan_with_gradient_penalty(wrap: Wrap) -> Results:
    generator, critic = wrap(net(4)), wrap(net())
    optimizers = [SGD(each.parameters(), 0.02) for each in (generator, critic)]
    start = weights(generator), weights(critic)
    for z, _ in batches():
        real, fake = torch.randn(16, 4).requires_grad_(), generator(z)
        (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        optimizers[1].zero_grad()
        (critic(fake.detach()).mean() - critic(real).mean() + slope.square().mean()).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (-critic(fake).mean()).backward()
        optimizers[0].step()
    return {"generator": weights(generator) - start[0], "critic": weights(critic) - start[1]}


@wrap_case
def graph_used_twice(wrap: Wrap) -> Results:
    model = wrap(net(2))
    for x, y in batches():
        first, second = model(x).chunk(2, 1)
        F.mse_loss(first, y).backward(retain_graph=True)
        F.l1_loss(second, y + 5).backward()
    return {"gradient": gradients(model)}


@wrap_case
def auxiliary_loss_left_on_an_attribute(wrap: Wrap) -> Results:
    """As mixture-of-experts layers leave their balancing loss."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body, self.head = net(8), nn.Linear(8, 1)

        def forward(self, x: Tensor) -> dict[str, Tensor | None]:
            hidden = self.body(x)
            self.auxiliary = (hidden - 1).square().mean()
            return {"output": self.head(hidden), "unused": hidden, "nothing": None}

    model = wrap(Model())
    return train(model, lambda x, y: F.mse_loss(model(x)["output"], y) + model.auxiliary)


@wrap_case
def features_taken_by_a_hook(wrap: Wrap) -> Results:
    """As in distillation and perceptual losses."""
    model, features = wrap(net()), {}
    model[2].register_forward_hook(lambda module, args, output: features.update(hidden=output))
    return train(model, lambda x, y: F.mse_loss(model(x), y) + features["hidden"].float().mean())


@wrap_case
def parts_called_directly(wrap: Wrap) -> Results:
    """The model has no forward method of its own."""
    model = wrap(nn.ModuleDict({"encoder": net(4), "decoder": net()}))
    return train(model, lambda x, y: F.mse_loss(model["decoder"](model["encoder"](x)), y))


@wrap_case
def reentrant_checkpoint_inside(wrap: Wrap) -> Results:
    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.first, self.second = net(4), net(dropout=0.2)

        def forward(self, x: Tensor) -> Tensor:
            return checkpoint(self.second, self.first(x), use_reentrant=True)

    model = wrap(Model())
    return train(model, lambda x, y: F.mse_loss(model(x), y))


@wrap_case
def closure_optimizer(wrap: Wrap) -> Results:
    model, (x, y) = wrap(net()), list(batches())[-1]
    optimizer, first = LBFGS(model.parameters(), max_iter=10), F.mse_loss(model(x), y).item()

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    optimizer.step(closure)
    return {"fall": first - F.mse_loss(model(x), y).detach()}


@wrap_case
def model_stays_ordinary(wrap: Wrap) -> Results:
    """Its keys are the same, and a copy, such as an EMA, computes with its own weights."""
    model = wrap(net())
    train(model, lambda x, y: F.mse_loss(model(x), y))
    average, file, x = copy.deepcopy(model), io.BytesIO(), torch.randn(8, 4)
    nn.init.ones_(average[4].weight)
    torch.save(model, file)
    file.seek(0)
    net().load_state_dict(model.state_dict(), strict=True)
    with torch.no_grad():
        assert model(x).dtype is torch.float32
        return {"copy": average(x), "pickle": torch.load(file, weights_only=False)(x)}


def bad_batch_changes_nothing(wrap: Wrap) -> None:
    """The loop has no test for NaN. The loss shows it, and the weights and statistics do not."""
    seed()
    model = wrap(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)))
    optimizer = SGD(model.parameters(), 0.05)
    for gain in (1, math.nan, 1):
        before = copy.deepcopy(model.state_dict())
        optimizer.zero_grad()
        loss = model(gain * torch.randn(16, 4)).square().mean()
        loss.backward()
        optimizer.step()
        unchanged = all(torch.equal(now, before[key]) for key, now in model.state_dict().items())
        assert bool(loss.isnan()) == unchanged == math.isnan(gain), f"after a batch times {gain}"


WRAP_CASES[bad_batch_changes_nothing.__name__] = bad_batch_changes_nothing
