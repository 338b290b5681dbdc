"""Under torchrun, on the simulated device: captured steps give what eager ones do."""

import tests.simulated_cuda  # noqa: F401

# isort: split
import contextlib
import math
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import safetrain
from safetrain.compat.cuda_graphs import MOVES_HELD_NODES
from safetrain.recipes.world_model.trainer import DreamerTrainer
from tests.capture.twins import Run, assert_same, batch, network, squared_error
from tests.recipes.world_model.samples import TINY_AGENT
from tests.training import toy


def replicated():
    return DistributedDataParallel(network().cuda())


def compare(script, loss=squared_error):
    eager, found = runs = [Run(loss, captured, replicated) for captured in (False, True)]
    for run in runs:
        torch.manual_seed(dist.get_rank())
        script(run)
    assert_same(found.seen, eager.seen)
    assert found.precision.summary() == eager.precision.summary()
    return found.precision


def surprises_on_one_rank(run):
    rank = dist.get_rank()
    for index in range(24):
        options = {9: {"gain": math.nan}, 11: {"rows": 5}, 13: {"gain": 1e6}}.get(index, {})
        run.step(*batch(2 * index + rank, **options if rank else {}))
        if run.precision.dropped and rank:  # A graph keeps the buffers that rank 0 has just sent.
            run.seen[-1][1].clear()


def accumulation(run):
    for index in range(12):
        with contextlib.nullcontext() if index % 2 else run.model.no_sync():
            run.note(run.loss(*batch(2 * index + dist.get_rank())))
        if index % 2:
            run.precision.step()
            run.optimizer.zero_grad()


def clipping_in_a_hook(run):
    def clip(weight):
        weight.grad.clamp_(-0.01, 0.01)

    run.model.module[4].weight.register_post_accumulate_grad_hook(clip)
    for index in range(7):
        run.step(*batch(2 * index + dist.get_rank()))


def reads_on_one_rank(model, x, y):
    loss, _ = squared_error(model, x, y)
    return loss * (loss.item() if dist.get_rank() else 1)


def reduces(model, x, y):
    dist.all_reduce(mean := y.mean())
    return squared_error(model, x, y - mean)


def dreamer(folder, cuda_graph):
    settings = "trainer.max_steps=7", "trainer.device=cuda:0", f"trainer.cuda_graph={cuda_graph}"
    trainer = DreamerTrainer(safetrain.load_config(*TINY_AGENT, *settings, f"output_dir={folder}"))
    trainer.fit()
    return trainer


class WithoutDDP(toy.Toy):
    """The simulated device has no pinned memory, which the Trainer's DDP module needs."""

    def training_step(self, batch):
        return super().training_step(batch)


def toy_trainer(folder, cuda_graph):
    settings = "trainer.max_steps=7", "trainer.device=cuda:0", f"trainer.cuda_graph={cuda_graph}"
    return toy.fit(toy.Toy if cuda_graph else WithoutDDP, folder, *settings, "samples=64")


def main(folder):
    dist.init_process_group("gloo")
    precision = compare(surprises_on_one_rank)
    assert precision.promoted
    counts = precision.captured_batches, compare(accumulation).captured_batches
    assert counts[0] >= 10 and counts[1] >= 6 if MOVES_HELD_NODES else counts == (0, 0), counts
    compare(clipping_in_a_hook)
    for loss in (reads_on_one_rank, reduces):
        assert not compare(accumulation, loss).captured_batches
    for fit in (toy_trainer, dreamer):
        eager, found = (fit(folder / f"{fit.__name__}-{on}", on) for on in (False, True))
        assert found.precision.captured_batches
        assert_same(found.model.state_dict(), eager.model.state_dict())
    dist.destroy_process_group()
    time.sleep(0.5)  # A thread that frees a tensor after Python has ended aborts the process.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
