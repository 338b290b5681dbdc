"""DDP's reducer, which holds each parameter's autograd node and a bucket of its dtype."""

import functools
import gc
from collections.abc import Callable, Collection
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def reduced_parameters(ddp: Any) -> list[Tensor]:
    """In the same order on every rank."""
    return [each for each in ddp._module_parameters if each.requires_grad]


def is_called_by(ddp: Any, module: Any) -> bool:
    """Whether this is the module that DDP was given, compiled or not."""
    return module is ddp.module or module is ddp.module._modules.get("_orig_mod")


def after_building_reducers(callback: Callable[[DistributedDataParallel], None]) -> None:
    """Call this with each DDP module that has been given a reducer, from now on."""
    build = DistributedDataParallel._ddp_init_helper

    @functools.wraps(build)
    def building(ddp: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        build(ddp, *args, **kwargs)
        callback(ddp)

    setattr(DistributedDataParallel, build.__name__, building)


def only_averages(ddp: Any) -> bool:
    """False with a communication hook, and under ``Join``, where a rank may run no backward."""
    return not (ddp._comm_hooks or ddp._join_config.enable)


def ready_times(reducer: Any) -> list[int]:
    """When each gradient was last marked for a reduction, in nanoseconds of its backward pass."""
    times: list[int] = reducer.get_backward_stats()
    return times


def has_finished(reducer: Any) -> bool:
    """False from a reduction's first gradient until ``.grad`` holds its result."""
    try:
        reducer._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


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
