"""The state of DDP and FSDP2."""

import sys
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def is_sharded(module: nn.Module) -> bool:
    """Whether a module has been through ``fully_shard``."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def gathers_in_16_bits(module: Any) -> bool:
    """Whether a ``fully_shard`` module has a ``MixedPrecisionPolicy`` that casts its weights."""
    return module._get_fsdp_state()._mp_policy.param_dtype not in (None, torch.float32)


def holds_gradients_back(module: Any) -> bool:
    """Whether a ``fully_shard`` module has been told not to reduce its gradients."""
    state = module._get_fsdp_state()
    several = hasattr(state, "_fsdp_param_groups")  # Older versions have one at most.
    groups = state._fsdp_param_groups if several else filter(None, [state._fsdp_param_group])
    return not all(group.reduce_grads and group.all_reduce_grads for group in groups)


def reset_fsdp(module: Any) -> None:
    """Reshard a ``fully_shard`` module, and forget a forward pass that it was waiting to finish."""
    if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
    module.reshard()
