"""Run by torchrun: a user's own loop on two ranks, against one rank with the doubled batch."""

import copy
import math
import sys
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.fsdp import fully_shard
from torch.distributions import Normal
from torch.nn.parallel import DistributedDataParallel

from safetrain import MixedPrecision
from safetrain.errors import ConfigError
from tests.guard.rigs import relative_error

# For each update, what is wrong with its two micro-batches, on rank 1 only.
FAULTS = [
    (None, None),
    (None, "overflow"),
    ("nan", None),
    ("large gradient", None),
    (None, "rounded angles"),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.angle = nn.Linear(4, 8), nn.Linear(1, 8, bias=False).requires_grad_(False)
        self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x, time):
        return self.head(F.layer_norm(self.first(x), (8,)) / 4 + self.angle(time).sin())


def loss(model, index, rank, fault):
    generator = torch.Generator().manual_seed(2 * index + rank)
    x, time, y = (torch.randn(16, width, generator=generator) for width in (4, 1, 1))
    fault = fault if rank == 1 else None
    x = x * {"overflow": 1e6, "nan": math.nan}.get(fault, 1)
    time = time * (1e4 if fault == "rounded angles" else 1)
    weight = 100 if fault == "large gradient" else 1
    return -weight * Normal(model(x, time), 1.0).log_prob(y).mean()  # A NaN raises here.


def wrap(model, engine):
    if engine == "fsdp":
        fully_shard(model.head)
        return fully_shard(model)
    return DistributedDataParallel(model, gradient_as_bucket_view=engine == "ddp with views")


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return torch.cat([p.detach().flatten() for p in whole])


def check(engine):
    torch.manual_seed(0)
    plain = Model()
    start, model = weights(plain), wrap(copy.deepcopy(plain), engine)
    optimizer, plain_optimizer = (torch.optim.SGD(m.parameters(), 0.01) for m in (model, plain))
    precision = MixedPrecision(model, optimizer, audit_every=1)
    for update, faults in enumerate(FAULTS):
        optimizer.zero_grad()
        plain_optimizer.zero_grad()
        for part, fault in enumerate(faults):
            index = 2 * update + part
            if engine != "fsdp":
                model.require_backward_grad_sync = part == 1  # What no_sync() sets.
            result = precision.backward(lambda: loss(model, index, dist.get_rank(), fault))
            assert result.isnan() == (fault == "nan")
            if fault != "nan":
                (sum(loss(plain, index, rank, fault) for rank in (0, 1)) / 2).backward()
        assert precision.step()
        plain_optimizer.step()
        moved, expected = weights(model) - start, weights(plain) - start
        assert (moved - expected).norm() < 0.01 * expected.norm(), f"{engine}, update {update}"
    mine, everyones = (precision.promoted, precision.loss_scale, moved.tolist()), [None, None]
    dist.all_gather_object(everyones, mine)
    assert everyones[0] == everyones[1] and precision.promoted == ["first", "angle"], mine[:2]
    assert precision.summary()["dropped_steps"] == 1
    print(f"{engine} holds on rank {dist.get_rank()}\n", end="")


def check_demotion():
    """Only rank 1 has outliers, and both ranks count the wait from its last."""
    torch.manual_seed(0)
    model = DistributedDataParallel(Model())
    precision = MixedPrecision(model, audit_every=20)
    for step in range(1, 330):
        fault = "overflow" if step in (3, 40) else None
        precision.backward(lambda: loss(model, step, dist.get_rank(), fault))
    changes = [(e.step, e.kind) for e in precision.events if e.kind in ("promoted", "demoted")]
    assert changes == [(3, "promoted"), (300, "demoted")], changes
    print(f"demotion holds on rank {dist.get_rank()}\n", end="")


def check_collectives():
    """A gradient that crosses ranks is right if they decide together, and refused if not."""

    def gathered_loss(model):
        x = torch.randn(8, 4, generator=torch.Generator().manual_seed(dist.get_rank()))
        features = all_gather_tensor_autograd(model(x), 0, dist.group.WORLD)
        return 1000 ** dist.get_rank() * (features @ features.T).square().mean()

    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    twin = copy.deepcopy(model)
    gathered_loss(twin).backward()
    with pytest.raises(ConfigError, match="process_group"):
        MixedPrecision(model).backward(lambda: gathered_loss(model))
    MixedPrecision(model, process_group=dist.group.WORLD).backward(lambda: gathered_loss(model))
    assert relative_error(model.weight.grad, twin.weight.grad) < 0.01

    sharded = wrap(Model(), "fsdp")
    precision = MixedPrecision(sharded)
    sharded.set_requires_gradient_sync(False)
    with pytest.raises(ConfigError, match="set_requires_gradient_sync"):
        precision.backward(lambda: loss(sharded, 0, dist.get_rank(), None))
    sharded.set_requires_gradient_sync(True)
    assert precision.backward(lambda: loss(sharded, 0, dist.get_rank(), None)).isfinite()
    print(f"a collective holds on rank {dist.get_rank()}\n", end="")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        check(name)
    check_demotion()
    check_collectives()
    dist.destroy_process_group()
    time.sleep(0.5)  # A thread that frees a tensor after Python has ended aborts the process.
