"""DDP's reducer, which holds each parameter's autograd node and a bucket of its dtype."""

import gc
from collections.abc import Collection
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def rebuild_reducers(parameters: Collection[Tensor]) -> None:
    """These have another dtype, and so other nodes, of which a DDP module would hear nothing.

    Nothing leads from a parameter to its DDP module, which the caller may never have been given.
    """
    if not (parameters and dist.is_available() and dist.is_initialized()):
        return
    changed = set(map(id, parameters))
    for each in gc.get_objects():
        is_built = issubclass(type(each), DistributedDataParallel) and "reducer" in vars(each)
        if is_built and not changed.isdisjoint(map(id, each.parameters())):
            _rebuild(each)


def _rebuild(replica: Any) -> None:
    replica._remove_autograd_hooks()
    parameters, are_sparse = replica._build_params_for_reducer()
    names = replica._build_debug_param_to_name_mapping(parameters)
    replica._ddp_init_helper(parameters, are_sparse, names, replica.static_graph)
    if replica.static_graph:
        replica.reducer._set_static_graph()
        replica.logger._set_static_graph()
    hooks, replica._comm_hooks = replica._comm_hooks, []
    for hook, state in hooks:
        replica.register_comm_hook(state, hook)
