"""Lets gloo take the simulated devices' tensors, by way of the host as on a real GPU."""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_library = torch.library.Library("c10d", "IMPL")


def install():
    # DDP's statistics need a CUDA timer.
    torch.distributed.Logger.set_runtime_stats_and_log = lambda self: None
    with warnings.catch_warnings(action="ignore"):  # That these replace torch's own kernels.
        for name in ("allreduce_", "broadcast_", "allgather_"):
            _library.impl(name, functools.partial(_staged, getattr(torch.ops.c10d, name)), "CUDA")


def _staged(operator, *args):
    staged = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
    _, work = operator(*staged)
    torch.distributed.Work.unbox(work).wait()
    for own, result in zip(tree_leaves(args[0]), tree_leaves(staged[0]), strict=True):
        own.copy_(result)
    return args[0], work
