"""Decides whether a way of training in 16 bits follows fp32 on a case.

A case holds when 30 updates follow fp32's and no batch is lost. Under safetrain, a healthy layer
beside the model must also stay in 16 bits, so that running everything in fp32 fails.
"""

import contextlib
from dataclasses import dataclass, field

import torch
from torch import nn

from tests.cases.doors import DOORS

STEPS = 30
MIN_COSINE = 0.99  # Of the first gradient with fp32's.
MAX_LOSS_GAP = 0.1  # At the end, as a share of the fall in fp32's loss.
PEER_RETRIES = 40  # torch.amp may skip steps while its scale settles.
PEERS = ("model.half()", "torch.amp fp16", "torch.amp bf16")


class WithBystander(nn.Module):
    """A case's model beside a healthy layer that adds nothing to the loss."""

    def __init__(self, model):
        super().__init__()
        self.model = model
        self.bystander = nn.Linear(8, 8)
        self.bystander_dtypes = set()

    def forward(self, *batch):
        output = self.bystander(self.bystander.weight.new_ones(4, 8))
        self.bystander_dtypes.add(output.dtype)
        return self.model(*batch) + 0 * output.float().mean()


@dataclass
class Run:
    losses: list
    first_gradient: torch.Tensor
    promoted: list = field(default_factory=list)


def flat_gradient(model):
    grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
    real = (torch.view_as_real(g) if g.is_complex() else g.to_dense() for g in grads)
    return torch.cat([g.double().flatten() for g in real])


@contextlib.contextmanager
def without_tf32():
    """On CUDA, fp32 convolutions have fp16's mantissa by default."""
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def train(build, engine, device):
    """``engine`` is fp32, one of ``PEERS``, or a door and a dtype, such as "wrap fp16"."""
    spec = build()
    model, batch = WithBystander(spec.model).to(device), [each.to(device) for each in spec.batch]
    if engine == "model.half()":
        model.half()
        batch = [each.half() if each.is_floating_point() else each for each in batch]
    optimizer = spec.optimizer(model.parameters())
    door, dtype = engine.split()[0], torch.bfloat16 if engine.endswith("bf16") else torch.float16
    precision = DOORS[door](model, optimizer, dtype=dtype) if door in DOORS else None
    scaler = torch.amp.GradScaler(device, enabled=engine == "torch.amp fp16")

    def update():
        if precision:
            optimizer.zero_grad()
            loss = precision.backward(lambda: model(*batch))
            assert precision.step(), "a batch was dropped"
            return loss.item()
        for _ in range(PEER_RETRIES if scaler.is_enabled() else 1):
            optimizer.zero_grad()
            with torch.autocast(device, dtype, enabled=door == "torch.amp"):
                loss = model(*batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if flat_gradient(model).isfinite().all():
                return loss.item()
        raise AssertionError("the gradient is not finite")

    run = Run([update()], flat_gradient(model))
    for _ in range(STEPS):
        model.bystander_dtypes.clear()
        run.losses.append(update())
    if precision:
        assert dtype in model.bystander_dtypes, "a healthy layer left 16 bits"
        run.promoted = precision.promoted
    return run


def follows_fp32(build, engine, device="cpu"):
    """The run, or an error that says how it differs from fp32's."""
    with without_tf32():
        reference = train(build, "fp32", device)
    run = train(build, engine, device)
    cosine = torch.cosine_similarity(run.first_gradient, reference.first_gradient, 0, 1e-30)
    assert cosine >= MIN_COSINE, f"the first gradient has cosine {cosine:.3f} with fp32's"
    first, last = reference.losses[0], reference.losses[-1]
    assert last < first, "the case does not train in fp32"
    gap = abs(run.losses[-1] - last) / (first - last)
    assert gap <= MAX_LOSS_GAP, f"the final loss is {run.losses[-1]:.4g}, fp32's {last:.4g}"
    return run
