"""DDP and FSDP2 over NCCL, or gloo on a CPU, with one rank."""

import contextlib
import functools
import math
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from safetrain.runtime.ranks import _host_group
from tests.probes.training import Setup, mlp


@contextlib.contextmanager
def _one_rank(probe):
    backend = "nccl" if probe.cuda else "gloo"
    options = {"device_id": torch.device("cuda", 0)} if probe.cuda else {}
    with mock.patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **options)
        try:
            yield
        finally:
            dist.destroy_process_group()


def _stack(*extra):
    blocks = [mlp(64, 64) for _ in range(3)]
    return nn.Sequential(*blocks, *extra, nn.LayerNorm(64), nn.Linear(64, 16))


@torch.no_grad()
def _overflowing():
    model = _stack()
    model[1][0].weight *= 1e6
    model[1][2].weight /= 1e6
    return model


def nccl_ddp(probe):
    cases = {
        "plain": {},
        "bucket views": {"gradient_as_bucket_view": True},
        "find_unused": {"find_unused_parameters": True},
        "static_graph": {"static_graph": True},
    }
    data, devices = probe.regression(), [0] if probe.cuda else None
    with _one_rank(probe):
        for label, options in cases.items():
            ddp = functools.partial(DistributedDataParallel, device_ids=devices, **options)
            probe.compare(label, Setup(_stack, data, after_wrap=ddp))
            if label in ("plain", "static_graph"):
                setup = Setup(_overflowing, data, after_wrap=ddp)
                probe.compare(f"{label}, overflow", setup, allowed=["promoted"])
        # What several ranks would do first: a gloo group beside NCCL's.
        dist.all_reduce(torch.ones(1), group=_host_group(dist.group.WORLD))


def nccl_fsdp2(probe):
    def sharded(model, **options):
        for part in (*model[:3], model):
            fully_shard(part, mesh=mesh, **options)
        return model

    def offloaded(model):
        """Between passes every parameter is on the host, so it may be taken for a CPU model."""
        return sharded(model.cpu(), offload_policy=CPUOffloadPolicy(pin_memory=probe.cuda))

    data = probe.regression()
    with _one_rank(probe):
        mesh = init_device_mesh(probe.device.type, (1,))
        probe.compare("plain", Setup(_stack, data, before_wrap=sharded))
        setup = Setup(_overflowing, data, before_wrap=sharded)
        probe.compare("overflow", setup, allowed=["promoted"])
        probe.compare("CPU offload", Setup(_stack, data, before_wrap=offloaded))
        # CUDA's generator would then not be rewound. Masks differ by dtype, so only events count.
        setup = Setup(lambda: _stack(nn.Dropout(0.3)), data, steps=4, before_wrap=offloaded)
        probe.compare("CPU offload, dropout", setup, tolerance=math.inf)


PROBES = (nccl_ddp, nccl_fsdp2)
