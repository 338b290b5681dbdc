"""Trainer and Fabric on two ranks, each against its own fp32 run."""

import os
import sys

import lightning
import torch
from lightning.fabric.strategies import DDPStrategy

from safetrain.integrations.lightning import FabricPrecision, TrainerPrecision
from tests.integrations.toy import Task, assert_same_updates, batches, fabric_loop, loader, trainer


def assert_ranks_agree(net):
    for parameter in net.parameters():
        first = parameter.detach().clone()
        torch.distributed.broadcast(first, src=0)
        assert torch.equal(first, parameter)


def with_trainer(plugin):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    runner, module = trainer(plugin, strategy="ddp", devices=2, **options), Task()
    runner.fit(module, loader(batches(rank=runner.global_rank)))
    return module.net


def with_fabric(plugin, replay=False):
    strategy = DDPStrategy(gradient_as_bucket_view=True)
    fabric = lightning.Fabric(accelerator="cpu", strategy=strategy, devices=2, plugins=plugin)
    fabric.launch()
    return fabric_loop(fabric, batches(rank=fabric.global_rank), replay=replay)


def compare_on(rank, store):
    os.environ["LOCAL_RANK"] = str(rank)  # Tells Lightning not to launch processes of its own.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=2)
    plain = FabricPrecision(fp32_modules=["loud"], loss_scale={"init": 1024})
    for found, expected in [
        (with_trainer(TrainerPrecision()), with_trainer(None)),
        (with_fabric(FabricPrecision(), replay=True), with_fabric(None)),
        (with_fabric(plain), with_fabric(None)),
    ]:
        assert_ranks_agree(found)
        assert_same_updates(found, expected)


def test_two_ranks_follow_fp32(tmp_path):
    # A fork spares each rank the import of Lightning, which takes far longer than the test.
    method = "fork" if sys.platform == "linux" and not torch.cuda.is_available() else "spawn"
    torch.multiprocessing.start_processes(compare_on, (tmp_path / "store",), 2, start_method=method)
