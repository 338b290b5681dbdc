"""A few training steps through one door, and the gradients and events that they gave.

The doors are ``fp32``, ``amp`` (torch.autocast with a fixed scale), ``wrap`` and ``mp``
(MixedPrecision), with ``:bf16`` for bf16. The weights stay fixed, so that steps can be compared.
"""

import contextlib
import math
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import safetrain

AMP_SCALE = 256.0


def mse(model, x, y):
    out = model(x)
    return F.mse_loss(out.float(), y), out


def mlp(width=64, outputs=16):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, outputs))


class Gained(nn.Module):
    """Ends in a gain of 1, whose gradient shows which dropout masks the backward pass has used."""

    def __init__(self, body, width, call=None):
        super().__init__()
        self.body, self.gain, self.call = body, nn.Parameter(torch.ones(width)), call

    def whole(self, x):
        return self.body(x) * self.gain

    def forward(self, x):
        return self.call(self.whole, x) if self.call else self.whole(x)


@dataclass(frozen=True)
class Setup:
    """What to train. Audits fall on steps 1, 2, 4 and 8."""

    build: Callable
    data: Callable  # From the step's number to its batch.
    loss: Callable = mse
    steps: int = 8
    # On this step fp16's loss scale is set too high, as a growing scale is every few thousand.
    overflow_at: int | None = 7
    before_wrap: Callable = lambda model: model
    after_wrap: Callable = lambda model: model
    around_forward: Callable = contextlib.nullcontext
    before_backward: Callable = lambda step: None
    policy: dict = field(default_factory=dict)


@dataclass
class Run:
    model: nn.Module | None = None
    gradients: list = field(default_factory=list)
    # For a Gained model: how far its gain's gradient is from what the step's outputs imply.
    gain_errors: list = field(default_factory=list)
    events: list = field(default_factory=list)
    warnings: set = field(default_factory=set)
    error: str | None = None


def train(door, setup, device):
    """An exception ends the run, and is kept as its ``error``."""
    run = Run()
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            _take_steps(run, door, setup, device)
        except Exception as error:
            traceback.print_exc(limit=-4)
            run.error = f"step {len(run.gradients) + 1} raised {brief(error)}"
    ignored = (DeprecationWarning, ResourceWarning)
    run.warnings = {brief(each.message) for each in caught if not isinstance(each.message, ignored)}
    return run


def _take_steps(run, door, setup, device):
    kind, _, dtype = door.partition(":")
    policy, controls = {"dtype": dtype or "fp16", **setup.policy}, None
    torch.manual_seed(0)
    run.model = setup.build().to(device)
    model = setup.before_wrap(run.model)
    if kind == "wrap":
        controls = safetrain.guard_of(safetrain.wrap(model, **policy))
    model = setup.after_wrap(model)
    if kind == "mp":
        controls = safetrain.MixedPrecision(model, **policy)
    half = torch.bfloat16 if dtype else torch.float16
    scale = AMP_SCALE if kind == "amp" else 1.0
    for step in range(1, setup.steps + 1):
        batch = setup.data(step)
        run.model.zero_grad()
        if controls and step == setup.overflow_at and not dtype:
            _raise_the_scale(controls)

        def forward():
            with setup.around_forward():
                return setup.loss(model, *batch)

        if kind == "mp":
            loss, out = controls.backward(forward)
        else:
            with torch.autocast(device.type, half) if kind == "amp" else contextlib.nullcontext():
                loss, out = forward()
            setup.before_backward(step)
            (loss * scale).backward()
        loss.item(), out.sum().item()  # As a loop that logs does.
        run.gradients.append(flat_gradient(run.model) / scale)
        run.events = controls.events if controls else []
        if isinstance(run.model, Gained):
            implied = _implied_gain_gradient(out.detach().float(), batch[1])
            run.gain_errors.append(relative(_gradient(run.model.gain) / scale, implied.cpu()))
        del loss, out  # A compiled graph may reuse their memory.


def _raise_the_scale(controls):
    state = controls.state_dict()
    for loss in state["losses"]:
        loss["scale"]["value"] = 2.0**36
    controls.load_state_dict(state)


def _implied_gain_gradient(out, target):
    return (2 * (out - target) * out / out.numel()).flatten(0, -2).sum(0)


def _gradient(parameter):
    found = parameter.grad
    if found is None:
        return torch.zeros(parameter.numel())
    whole = found.to_local() if isinstance(found, DTensor) else found  # There is one rank.
    return whole.detach().float().flatten().cpu()


def flat_gradient(model):
    return torch.cat([_gradient(parameter) for parameter in model.parameters()])


def relative(found, expected):
    error = float((found.double() - expected.double()).norm() / expected.double().norm())
    return error if math.isfinite(error) else math.inf


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:170]}"
