"""Run by torchrun: 16-bit weights on two ranks, against the fp32 model."""

import contextlib
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import safetrain
from safetrain.compact import adam
from safetrain.errors import ConfigError
from tests.compact.rigs import DOORS, error, gradients, masters, network, pair
from tests.training import toy
from tests.wrapping.two_ranks import Model


def whole(model):
    found = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    return torch.cat([each.detach().float().flatten() for each in found])


def guarded(door, model, **options):
    """A function that takes a loss function, and the guard."""
    if door == "MixedPrecision":
        precision = safetrain.MixedPrecision(model, **options)
        return precision.backward, precision
    if door:
        safetrain.wrap(model.module if door == "wrap inside" else model, **options)
    return lambda loss: loss().backward(), door and safetrain.guard_of(model)


def train(model, backward, optimizer, *, loud=None, weight=1.0):
    """Returns how the weights have moved. At step ``loud``, rank 1's input is beyond fp16."""
    start, rank = whole(model), dist.get_rank()
    for step in range(3):
        optimizer.zero_grad()
        for index in range(2):
            generator = torch.Generator().manual_seed(4 * step + 2 * index + rank)
            x, y = (torch.randn(16, width, generator=generator) for width in (4, 1))
            x *= 1e6 if step == loud and rank else 1
            holds_back = index == 0 and isinstance(model, DistributedDataParallel)
            with model.no_sync() if holds_back else contextlib.nullcontext():
                backward(lambda: weight * F.mse_loss(model(x), y))
        optimizer.step()
    both = [torch.empty_like(start) for _ in range(2)]
    dist.all_gather(both, whole(model))
    assert torch.equal(*both), "the ranks differ"
    return both[0] - start


def replicated(door, dtype, weights, **settings):
    """The ranks start from different weights, and DDP may come before or after the guard."""

    def moved(door):
        model = Model()
        model.first.weight.data += dist.get_rank() / 7
        model = model.to(dtype) if door else model.to(dtype).float()
        if door == "wrap first":
            safetrain.wrap(model, weights=weights)
        model, reduced = DistributedDataParallel(model, **settings), []
        model.register_comm_hook(
            None, lambda _, bucket: reduced.append(1) or allreduce_hook(None, bucket)
        )
        backward, _ = guarded(door, model, weights=weights)
        found = train(model, backward, torch.optim.AdamW(model.parameters(), 1e-4, eps=1e-2))
        assert reduced
        return found

    assert (size := error(moved(door), moved(None))) < 0.03, size


def summed(door):
    model, x = DistributedDataParallel(network()), torch.ones(4, 16)
    backward, _ = guarded(door, model, weights="compact")
    with model.no_sync():
        backward(lambda: model(x).sum())
        single = gradients(model)
        for _ in range(31):
            backward(lambda: model(x).sum() / 1024)
    backward(lambda: model(x).sum() / 1024)
    torch.testing.assert_close(gradients(model), single * (1 + 2**-5), rtol=2**-8, atol=0)


def collectives():
    """ZeRO sends each rank's updated weights to the other, and local SGD averages them."""

    def moved(door):
        model = DistributedDataParallel(Model())
        backward, _ = guarded(door, model, weights="compact")
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1e-4)
        return train(model, backward, optimizer)

    assert error(moved("wrap"), moved(None)) < 0.03
    models = pair(dist.get_rank())
    for each in (p.data for model in models for p in model.parameters()):
        dist.all_reduce(each.div_(2))
    assert torch.equal(*map(masters, models))


def trainer(folder):
    options = "trainer.max_steps=4", "trainer.accumulate=2", "optimizer.lr=1e-4", "precision=bf16"
    with pytest.MonkeyPatch.context() as patch:
        toy.leave_out_charts(patch)
        fitted = toy.fit(toy.Toy, folder, "precision.weights=compact", *options)
    both = [None, None]
    dist.all_gather_object(both, masters(fitted.model))
    assert torch.equal(*both) and fitted.model[0].weight.dtype is torch.bfloat16


def sharded(model, **policy):
    for unit in (*model.blocks, model):
        fully_shard(unit, mp_policy=MixedPrecisionPolicy(**policy))
    return model


def gathered(door, dtype, loud, **policy):
    """The loss is so small that its true gradients would vanish in fp16."""
    model, sent = Model(checkpoints=True), set()
    if door == "wrap first":
        safetrain.wrap(model)
    backward, guard = guarded(door, sharded(model, param_dtype=dtype, **policy))

    def moved(model, backward):
        optimizer = torch.optim.SGD(model.parameters(), 0.02 / 1e-7)
        return train(model, backward, optimizer, loud=loud, weight=1e-7)

    def note(module, args):
        sent.add(module.up.weight.dtype)

    model.blocks[0].register_forward_pre_hook(note)
    found, expected = moved(model, backward), moved(sharded(Model()), guarded(None, None)[0])
    summary, is_fp16 = guard.summary(), dtype is torch.float16
    assert (size := error(found, expected)) < (0.01 if is_fp16 else 0.05), size
    assert sent == {dtype} and {each.dtype for each in model.parameters()} == {torch.float32}
    assert summary["dtype"] == ("fp16" if is_fp16 else "bf16") and not summary["dropped_steps"]
    is_repaired = is_fp16 and loud and (dist.get_rank() or door == "MixedPrecision")
    assert summary["promoted"] == ["first"] * bool(is_repaired), summary
    assert summary["half_fraction"] > 0.9, summary


def refusals():
    with pytest.raises(ConfigError, match=r"compact.*fully_shard"):
        safetrain.wrap(sharded(Model()), weights="compact")
    with pytest.raises(ConfigError, match=r"model.float\(\)"):
        safetrain.wrap(sharded(Model().bfloat16()))(torch.ones(2, 4))


def unwrapped():
    model = safetrain.wrap(sharded(Model(), param_dtype=torch.float16))
    assert model(torch.ones(2, 4)).dtype is torch.float32
    assert safetrain.unwrap(model)(torch.ones(2, 4)).dtype is torch.float16


def check(function, *args, **kwargs):
    name = f"{function.__name__}{args}"
    try:
        function(*args, **kwargs)
    except Exception as failure:
        failure.add_note(name)
        raise
    print(f"{name} holds", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    adam._uncompiled.add("cpu")
    for door in (*DOORS, "wrap first", "wrap inside"):
        check(replicated, door, torch.float32, "compact", gradient_as_bucket_view=door == "wrap")
        check(replicated, door, torch.bfloat16, "fp32")
    for door in DOORS:
        check(summed, door)
        check(gathered, door, torch.bfloat16, None, reduce_dtype=torch.float32)  # As torchtitan.
        check(gathered, door, torch.bfloat16, 1, output_dtype=torch.bfloat16)  # As accelerate.
        check(gathered, door, torch.float16, 1, output_dtype=torch.float16)
    check(gathered, "wrap first", torch.float16, 1)
    check(gathered, "wrap first", torch.bfloat16, None)
    check(collectives)
    check(trainer, Path(sys.argv[1]))
    check(refusals)
    check(unwrapped)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5)  # A thread that frees a tensor after Python has ended aborts the process.
