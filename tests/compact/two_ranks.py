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
from safetrain.compact import kernels
from safetrain.errors import ConfigError
from safetrain.precision.policy import DTYPES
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
    model, sent, firsts = Model(checkpoints=True), set(), []
    if door == "wrap first":
        safetrain.wrap(model)
    backward, guard = guarded(door, sharded(model, param_dtype=dtype, **policy))

    def moved(model, backward):
        optimizer = torch.optim.SGD(model.parameters(), 0.02 / 1e-7)
        return train(model, backward, optimizer, loud=loud, weight=1e-7)

    def note(module, args):
        sent.add(module.up.weight.dtype)
        firsts.append(model.first.weight.dtype)

    model.blocks[0].register_forward_pre_hook(note)
    found, expected = moved(model, backward), moved(sharded(Model()), guarded(None, None)[0])
    summary, is_fp16 = guard.summary(), dtype is torch.float16
    assert (size := error(found, expected)) < (0.01 if is_fp16 else 0.05), size
    assert dtype in sent and {each.dtype for each in model.parameters()} == {torch.float32}
    assert summary["dtype"] == ("fp16" if is_fp16 else "bf16") and not summary["dropped_steps"]
    is_repaired = is_fp16 and loud and (dist.get_rank() or door == "MixedPrecision")
    assert summary["promoted"] == ["first"] * bool(is_repaired), summary
    assert summary["half_fraction"] > 0.9, summary
    assert firsts[-1] is (torch.float32 if is_fp16 and loud else dtype)  # On both ranks.
    assert door == "MixedPrecision" or sent == {dtype}  # Its audits gather everything whole.


def masters_of_promoted(door, dtype, **policy):
    """Rounded to 16 bits, the two rows of the weight are the same."""

    class Difference(torch.nn.Linear):
        def forward(self, x):
            return 2**14 * super().forward(x).diff()

    def build():
        model = Model()
        model.head = Difference(8, 2, bias=False)
        model.head.weight.data = 1 + torch.arange(2.0)[:, None] * torch.arange(8) / 2**17
        return model

    model, seen = sharded(build(), param_dtype=dtype, **policy), set()
    backward, guard = guarded(door, model, fp32_modules=["head", "blocks.1.up"], audit_every=0)
    model.blocks[1].register_forward_pre_hook(
        lambda block, _: seen.add((block.up.weight.dtype, block.down.weight.dtype))
    )
    reference, x = build(), torch.linspace(-1, 1, 8).view(2, 4)
    (expected := reference(x)).sum().backward()
    with torch.no_grad(), contextlib.nullcontext() if door == "wrap" else guard.autocast():
        found = model(x)
    assert error(found, expected.detach()) < 0.05
    for is_last in (False, True):
        model.set_requires_gradient_sync(is_last or door != "wrap")
        model.blocks[1].unshard()
        backward(lambda: model(x[:1]).sum() / 2 + model(x[1:]).sum() / 2)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert error(ours.grad.full_tensor(), theirs.grad) < 0.1
    assert seen == {(torch.float32, dtype)}


def trainer_gathers(folder, precision):
    """Only matrices travel in 16 bits, so the run is DDP's."""
    seen = set()

    class Watched(toy.Toy):
        def compute_loss(self, *args, **kwargs):
            if torch.is_grad_enabled():
                seen.add((self.model[0].weight.dtype, self.model[0].bias.dtype))
            return super().compute_loss(*args, **kwargs)

    options = "trainer.max_steps=4", "precision.audit_every=0", f"precision={precision}"
    with pytest.MonkeyPatch.context() as patch:
        toy.leave_out_charts(patch)
        found = toy.fit(Watched, folder / "fsdp", "trainer.strategy=fsdp", *options)
        expected = toy.fit(toy.Toy, folder / "ddp", "trainer.strategy=ddp", *options)
    assert seen == {(DTYPES[precision], torch.float32)}
    torch.testing.assert_close(whole(found.model), whole(expected.model), rtol=0, atol=1e-6)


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
    kernels._uncompiled.add("cpu")
    for door in (*DOORS, "wrap first", "wrap inside"):
        check(replicated, door, torch.float32, "compact", gradient_as_bucket_view=door == "wrap")
        check(replicated, door, torch.bfloat16, "fp32")
    for door in DOORS:
        check(summed, door)
        check(gathered, door, torch.bfloat16, None, reduce_dtype=torch.float32)  # As torchtitan.
        check(gathered, door, torch.bfloat16, 1, output_dtype=torch.bfloat16)  # As accelerate.
        check(gathered, door, torch.float16, 1, output_dtype=torch.float16)
        check(masters_of_promoted, door, torch.bfloat16, reduce_dtype=torch.float32)
        check(masters_of_promoted, door, torch.bfloat16)
        check(masters_of_promoted, door, torch.float16)
    for precision in ("bf16", "fp16"):
        check(trainer_gathers, Path(sys.argv[1]).with_name(precision), precision)
    check(gathered, "wrap first", torch.float16, 1)
    check(gathered, "wrap first", torch.bfloat16, None)
    check(collectives)
    check(trainer, Path(sys.argv[1]))
    check(refusals)
    check(unwrapped)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(0.5)  # A thread that frees a tensor after Python has ended aborts the process.
