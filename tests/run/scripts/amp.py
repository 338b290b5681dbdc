"""Loops for torch.amp with a mistake each. It prints what they end with."""

import json
import sys

import torch
from torch import nn

AMP = sys.argv[1] == "amp"


def train(model, loss, clips):
    scaler = torch.amp.GradScaler("cpu", enabled=AMP)
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16, enabled=AMP):
            latest = loss()
        scaler.scale(latest).backward()
        clips(scaler)
        scaler.step(optimizer)
        scaler.update()
    return scaler


def clipping(clip):
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    loss = lambda: (model(x) - x[:, :1]).square().mean()  # noqa: E731
    scaler = train(model, loss, lambda scaler: clip(list(model.parameters()), scaler))
    assert scaler.state_dict().get("scale", 1024) >= 1024
    return loss().item()


def by_norm():
    return clipping(lambda weights, _: nn.utils.clip_grad_norm_(weights, 1.0))


def by_hand():
    return clipping(lambda weights, _: [each.grad.clamp_(-1, 1) for each in weights])


def at_the_scale():
    return clipping(lambda weights, scaler: nn.utils.clip_grad_norm_(weights, scaler.get_scale()))


def own_16_bit_code():
    """Its gradient underflows without a scale."""
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    narrow = torch.Tensor.half if AMP else torch.Tensor.float
    train(model, lambda: narrow(model(x)).float().mean() * 1e-7, lambda _: None)
    return model.bias.grad.item() * 1e7


def clipping_beside_16_bit_code():
    """This scale is needed, so only the line that clips without regard to it is at fault."""
    model, x = nn.Linear(4, 1), torch.randn(32, 4)
    weights, clip = list(model.parameters()), nn.utils.clip_grad_norm_
    loss = lambda: model(x).half().float().mean() / 100  # noqa: E731
    train(model, loss, lambda _: clip(weights, 1.0))  # At fault.
    train(model, loss, lambda scaler: clip(weights, scaler.get_scale()))


class Rotary(nn.Linear):
    def __init__(self, register):
        super().__init__(8, 1)
        register(self, 1000 ** -(torch.arange(8) / 8))

    def forward(self, positions):
        return super().forward(
            (positions[:, None] * self.table.float()).sin().to(self.weight.dtype)
        )


def rotary(register):
    model, positions = Rotary(register), torch.arange(8000.0, 8064.0)
    target = (positions * model.table[1]).sin()[:, None]
    model = model.to(torch.bfloat16) if AMP else model
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for _ in range(20):
        optimizer.zero_grad()
        (loss := (model(positions).float() - target).square().mean()).backward()
        optimizer.step()
    return loss.item()


def rotary_buffer():
    return rotary(lambda model, table: model.register_buffer("table", table))


def rotary_parameter():
    return rotary(lambda model, table: setattr(model, "table", nn.Parameter(table, False)))


def is_fp32_outside_blocks():
    model, metric, x = nn.Linear(512, 512), nn.Linear(512, 512), torch.randn(400, 512)
    with torch.autocast("cpu", torch.bfloat16, enabled=AMP):
        assert torch.equal(y := model(x), y.bfloat16().to(y.dtype)) == AMP
    calls = [(each, call) for each in (model, metric) for call in (each, each, each.forward)]
    plain = nn.functional.linear
    return all(torch.equal(call(x), plain(x, each.weight, each.bias)) for each, call in calls)


clipping_beside_16_bit_code()
results = {}
for case in (
    *(by_norm, by_hand, at_the_scale, own_16_bit_code),
    *(rotary_buffer, rotary_parameter, is_fp32_outside_blocks),
):
    torch.manual_seed(0)
    results[case.__name__] = case()
print(json.dumps(results))
