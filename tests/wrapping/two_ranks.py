"""Run by torchrun: a wrapped model in a plain loop on two ranks, against the fp32 model."""

import copy
import math
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from safetrain import guard_of, wrap

# For each update, what is wrong with its two micro-batches, on rank 1 only.
FAULTS = [(None, None), (None, "overflow"), ("nan", None), (None, "label"), (None, "nan")]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(F.layer_norm(x, (8,))).tanh())


class Model(nn.Module):
    def __init__(self, *, unused=False, checkpoints=False, shares_mean=False):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.token, self.gain = nn.Parameter(torch.zeros(8)), nn.Parameter(torch.ones(1))
        self.rare = nn.Linear(8, 8) if unused else None
        self.checkpoints, self.shares_mean = checkpoints, shares_mean

    def forward(self, x, rare=False):
        x = F.layer_norm(self.first(x), (8,)) + self.token
        if self.shares_mean:
            x = x - all_reduce(x.mean(0)) / 2
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.gain * self.head(self.rare(x) if rare and self.rare else x)


def train(model, faults, *, is_reference):
    """The reference gives a bad batch no weight."""
    optimizer, rank = torch.optim.SGD(model.parameters(), 0.02), dist.get_rank()
    for step, pair in enumerate(faults):
        optimizer.zero_grad()
        for index, fault in enumerate(pair if rank else (None, None)):
            generator = torch.Generator().manual_seed(4 * step + 2 * index + rank)
            x, y = (torch.randn(16, width, generator=generator) for width in (4, 1))
            x, weight = (
                x * (1e6 if fault == "overflow" else 1),
                float(fault not in ("nan", "label")),
            )
            if not (is_reference or weight):
                x, y, weight = (math.nan * x, y, 1) if fault == "nan" else (x, math.nan * y, 1)
            holds_back = index == 0 and isinstance(model, DistributedDataParallel)
            with model.no_sync() if holds_back else torch.enable_grad():
                (weight * F.mse_loss(model(x, rare=step == rank), y)).backward()
        optimizer.step()
    whole = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole])


def sharded(model):
    for block in model.blocks:
        fully_shard(block)
    return fully_shard(model)


def compare(name, distribute, faults=FAULTS, **options):
    model = Model(**options)
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    expected = train(distribute(copy.deepcopy(model)), faults, is_reference=True) - start
    model = wrap(distribute(model)) if "inside" in name else distribute(wrap(model))
    found = train(model, faults, is_reference=False) - start
    both = [torch.empty_like(found) for _ in range(2)]
    dist.all_gather(both, found)
    assert torch.equal(*both), f"{name}: the ranks differ"
    assert (error := (found - expected).norm() / expected.norm()) < 0.01, f"{name}: {error}"
    summary, rank = guard_of(model).summary(), dist.get_rank()
    bad = sum(fault in ("nan", "label") for pair in faults for fault in pair)
    assert summary["promoted"] == ["first"] * rank and summary["half_fraction"] > 0.9, summary
    assert summary["dropped_steps"] == bad * rank, summary
    print(f"{name} holds", flush=True)


def overlap():
    """The last block's reduction has begun before the first block's backward pass does."""
    model, order = wrap(Model()), []
    parallel = DistributedDataParallel(model, bucket_cap_mb=1e-4)
    parallel.register_comm_hook(
        None, lambda _, bucket: order.append("reduce") or allreduce_hook(None, bucket)
    )

    def watch(module, args, output):
        output.register_hook(lambda gradient: order.append("first block"))

    model.blocks[0].down.register_forward_hook(watch)
    for _ in range(3):
        order.clear()
        parallel(torch.randn(16, 4)).square().mean().backward()
    assert order.count("first block") == 1
    assert order.index("first block") > order.count("reduce") / 2, order
    print("overlap holds", flush=True)


def functional_collective():
    """Its backward sums gradients across ranks, whose hidden scales would differ."""

    class Contrastive(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = Block()

        def forward(self, x):
            features = all_gather_tensor_autograd(self.encoder(x), 0, dist.group.WORLD)
            return (features @ features.T).square().mean()

    torch.manual_seed(0)
    model, rank, found = Contrastive(), dist.get_rank(), []
    x = torch.randn(2, 8, 8)[rank]
    for each in (copy.deepcopy(model), wrap(model)):
        for _ in range(3):
            (1000**rank * each(x)).backward()
        found.append(torch.cat([p.grad.flatten() for p in each.parameters()]))
    assert 0 < (found[1] - found[0]).norm() / found[0].norm() < 0.01
    print("functional collective holds", flush=True)


def half_weights():
    model = DistributedDataParallel(wrap(Model().half()))
    model(torch.randn(16, 4).half()).square().mean().backward()
    assert {each.grad.dtype for each in model.parameters()} == {torch.float32}
    print("half weights holds", flush=True)


def with_unused(model):
    return DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    compare("ddp", DistributedDataParallel)
    compare("ddp inside", DistributedDataParallel, checkpoints=True)
    compare("unused parameters", with_unused, unused=True)
    compare("a collective", DistributedDataParallel, FAULTS[:2], shares_mean=True)
    compare("fsdp", sharded)
    compare("fsdp inside", sharded, checkpoints=True)
    overlap()
    functional_collective()
    half_weights()
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5)  # A thread that frees a tensor after Python has ended aborts the process.
