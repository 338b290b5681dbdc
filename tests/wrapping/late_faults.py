"""Run by torchrun: faults on one rank that first appear after 40 healthy steps, against fp32."""

import contextlib
import copy
import math
import random
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from safetrain import guard_of, unwrap, wrap
from safetrain.wrapping.reducer import Reducer, listen_to_every_ddp

BLOCKS, HEALTHY_STEPS = 6, 40
BACKWARD = [("backward", block) for block in (0, 2, BLOCKS - 1)]
FAULTS = [*BACKWARD, ("forward", 0), ("label", 0), ("input", 0), ("faint", 0), ("no loss", 0)]


def with_gradient_times(x, factor):
    return x.detach() + (x - x.detach()) * factor


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, gain):
        """Only the gradients of ``down`` feel the gain."""
        hidden = with_gradient_times(self.up(F.layer_norm(x, (8,))).tanh().float(), 1 / gain)
        return x + with_gradient_times(self.down(hidden).float(), gain)


class Model(nn.Module):
    def __init__(self, *, tied=False, checkpoints=False, unused=False):
        super().__init__()
        self.first, self.head = nn.Linear(8, 8), nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.rare, self.checkpoints = nn.Linear(8, 8) if unused else None, checkpoints
        if tied:
            self.head.weight = self.first.weight

    def forward(self, x, gains, rare):
        x = F.layer_norm(self.first(x), (8,))
        for block, gain in zip(self.blocks, gains, strict=False):
            x = (
                checkpoint(block, x, gain, use_reentrant=False)
                if self.checkpoints
                else block(x, gain)
            )
        x = self.head(self.rare(x) if rare and self.rare else x)
        return with_gradient_times(x.float(), gains[-1])


def loss_of(model, seed, fault, *, is_reference=False, shares_head=False):
    """The reference gives a bad batch no weight."""
    (kind, block), generator = fault, torch.Generator().manual_seed(seed)
    x, y = (torch.randn(16, 8, generator=generator) for _ in range(2))
    gains = torch.ones(BLOCKS + 1)
    gains[block] = 2.0**12 if kind == "backward" else 1
    gains[-1] = 2.0**-26 if kind == "faint" else 1
    x = x * (1e6 if kind == "forward" else math.nan if kind == "input" and not is_reference else 1)
    y = y * (math.nan if kind == "label" and not is_reference else 1)
    output = model(x, gains, rare=seed % 3 == 0)
    if kind == "no loss":  # As scripts do for an empty batch.
        return 0 * sum(each.sum() for each in model.parameters()) + 0 * output.sum().detach()
    output = output * model.module.head.bias if shares_head else output
    weight = 0 if is_reference and kind in ("label", "input") else 2**26 if kind == "faint" else 1
    return weight * F.mse_loss(output, y)


def gradients_of(model, step, fault, loop=None, **options):
    """A fault lies in either of two batches, if the loop takes two."""
    model.zero_grad()
    seed, faults = 4 * step + 2 * dist.get_rank(), [fault, ("", 0)][:: 1 if step % 2 else -1]
    if loop == "no_sync":
        with model.no_sync():
            loss_of(model, seed, faults[0], **options).backward()
        loss_of(model, seed + 1, faults[1], **options).backward()
    elif loop == "two calls":
        sum(loss_of(model, seed + i, x, **options) for i, x in enumerate(faults)).backward()
    else:
        loss_of(model, seed, fault, **options).backward()
    return [each.grad for each in model.parameters()]


def compare(name, seed, *, model=None, ddp=None, loop=None, faults=FAULTS, **options):
    torch.manual_seed(seed)
    rank, plain, dtype = dist.get_rank(), Model(**model or {}), options.get("dtype", "fp16")
    own = copy.deepcopy(plain)
    pair = [
        DistributedDataParallel(each, bucket_cap_mb=1e-3, **ddp or {})
        for each in (plain, own if seed % 2 else wrap(own, dtype=dtype))
    ]
    if seed % 2:
        wrap(pair[1], dtype=dtype)
    if options.get("hook"):
        pair[1].register_comm_hook(None, allreduce_hook)
    optimizer, draws = torch.optim.SGD(own.parameters(), 1e-2), random.Random(seed)
    schedule = [("", 0)] * HEALTHY_STEPS
    for fault in draws.sample(faults, len(faults)):
        schedule += [fault, ("", 0), ("", 0)]
    owed.clear()
    for step, fault in enumerate(schedule):
        fault = fault if draws.randrange(2) == rank else ("", 0)
        settings = {"shares_head": options.get("shares_head", False)}
        found = gradients_of(pair[1], step, fault, loop, is_reference=False, **settings)
        if step >= HEALTHY_STEPS - 1:
            plain.load_state_dict(own.state_dict())
            expected = gradients_of(pair[0], step, fault, loop, is_reference=True, **settings)
            assert_close(found, expected, dtype, (name, step, fault))
        if step == HEALTHY_STEPS - 1:
            assert not owed and not guard_of(own).summary()["dropped_steps"], name
        if step == HEALTHY_STEPS and options.get("unwraps") and rank == 0:
            unwrap(pair[1])
        nn.utils.clip_grad_norm_(own.parameters(), 1)
        optimizer.step()
        if step == HEALTHY_STEPS - 1:
            healthy = guard_of(own).loss_scale
        elif fault[0] == "backward" and not options.get("unwraps"):  # The next is to overflow too.
            guard_of(own)._history.latest_scale.value = healthy
    assert are_identical(weights_of(own)), name
    if dtype == "fp16" and not options.get("unwraps"):
        dist.all_reduce(
            count := torch.tensor(sum("overflowed at" in x.message for x in guard_of(own).events))
        )
        assert count == len(BACKWARD), (name, count)
    dist.all_reduce(count := torch.tensor(len(owed)))
    assert bool(count) == options.get("is_late", True), (name, count)
    print(f"{name} holds", flush=True)


def assert_close(found, expected, dtype, where):
    for own, other in zip(found, expected, strict=True):
        if own is None or other is None:
            assert all(each is None or not each.any() for each in (own, other)), where
        else:
            error = (own - other).norm() / other.norm().clamp(min=1e-30)
            assert error < (0.02 if dtype == "fp16" else 0.1), (*where, error)
    assert are_identical(torch.cat([x.flatten() for x in found if x is not None])), where


def are_identical(values):
    both = [torch.empty_like(values) for _ in range(2)]
    dist.all_gather(both, values)
    return torch.equal(*both)


def incurable_gradient():
    """A NaN that fp32's backward has too. Stages before it have been reduced, and are true."""
    torch.manual_seed(0)
    plain, options, failing = Model(), {"is_reference": False, "shares_head": False}, []
    own = wrap(copy.deepcopy(plain))
    own.blocks[2].register_forward_hook(
        lambda module, args, x: x + with_gradient_times(x, 0).square().mul(failing[0]).sqrt()
    )
    plain.blocks[2].register_forward_hook(lambda module, args, x: x + x.detach().abs() * failing[0])
    pair = [DistributedDataParallel(each, bucket_cap_mb=1e-3) for each in (plain, own)]
    for step in range(4):
        failing[:] = [torch.tensor(float(step < 3 or dist.get_rank() == 0))]
        whole, found = (gradients_of(each, step, ("", 0), None, **options) for each in pair)
    without = gradients_of(
        pair[0], step, ("label" * dist.get_rank(), 0), None, is_reference=True, shares_head=False
    )
    assert_close(found[:2], without[:2], "fp16", ("first",))
    for each, *either in zip(found, whole, without, strict=True):
        assert min((each - other).norm() / other.norm() for other in either) < 0.02
    assert guard_of(own).summary()["dropped_steps"] == dist.get_rank()
    print("incurable gradient holds", flush=True)


def scaled_loss():
    """A GradScaler has to see a bad label's NaN on every rank, to skip its step."""
    torch.manual_seed(0)
    model = DistributedDataParallel(wrap(Model()), bucket_cap_mb=1e-3)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1e-2), torch.amp.GradScaler("cpu")
    for step in range(6):
        model.zero_grad()
        before, fault = weights_of(model), ("label" if step == 3 + dist.get_rank() else "", 0)
        scaler.scale(loss_of(model, step, fault)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(before, weights_of(model)) == (step in (3, 4))
    assert are_identical(weights_of(model))
    print("scaled loss holds", flush=True)


def wrapped_in_other_steps():
    """As under safetrain.run, where each rank wraps a model once its own batch is large enough."""
    torch.manual_seed(0)
    plain = DistributedDataParallel(Model())
    listen_to_every_ddp()
    model = DistributedDataParallel(copy.deepcopy(plain.module), bucket_cap_mb=1e-3)
    owed.clear()
    for step in range(7):
        if step == 5 * dist.get_rank():
            wrap(model)
        fault = BACKWARD[2] if step == 3 else ("", 0)
        found, expected = (gradients_of(each, step, fault) for each in (model, plain))
        assert_close(found, expected, "fp16", (step,))
    assert bool(owed) == (dist.get_rank() == 0)
    print("wrapped in other steps holds", flush=True)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def uneven_inputs():
    """A rank that has joined runs no backward pass, so none may wait for its flag."""
    torch.manual_seed(0)
    model = DistributedDataParallel(wrap(Model()), bucket_cap_mb=1e-3)
    for context in (contextlib.nullcontext, lambda: Join([model])):
        with context():
            for step in range(3 + 2 * dist.get_rank() * (context is not contextlib.nullcontext)):
                fault = BACKWARD[2] if step == 4 else ("", 0)
                found = gradients_of(
                    model, step, fault, None, is_reference=False, shares_head=False
                )
    assert all(each.isfinite().all() and each.any() for each in found)
    print("uneven inputs holds", flush=True)


owed = []
CASES = {
    "plain": {},
    "bf16": {"dtype": "bf16"},
    "bucket views": {"ddp": {"gradient_as_bucket_view": True}, "model": {"tied": True}},
    "no_sync": {"loop": "no_sync", "ddp": {"gradient_as_bucket_view": True}},
    "two calls": {"loop": "two calls", "faults": FAULTS[:-1]},
    "checkpoints": {"model": {"checkpoints": True, "tied": True}},
    "unused": {
        "model": {"unused": True},
        "ddp": {"find_unused_parameters": True},
        "faults": FAULTS[:-1],
    },
    "static graph": {"ddp": {"static_graph": True}},
    "one rank unwraps": {"unwraps": True, "faults": [BACKWARD[2]] * 4},
    "communication hook": {"hook": True, "is_late": False},
    "a parameter in the loss": {"shares_head": True, "is_late": False},
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    owe = Reducer.owe
    Reducer.owe = lambda *arguments: owed.append(None) or owe(*arguments)
    for seed, (name, options) in enumerate(CASES.items(), int(sys.argv[1]) if sys.argv[1:] else 0):
        compare(name, seed, **options)
    incurable_gradient()
    scaled_loss()
    uneven_inputs()
    wrapped_in_other_steps()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5)  # A thread that frees a tensor after Python has ended aborts the process.
