"""The state of DDP and FSDP2."""

import dataclasses
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat.gathers import groups_of


def running_ddp() -> DistributedDataParallel | None:
    """The wrapper whose forward is running."""
    return DistributedDataParallel._active_ddp_module


def is_sharded(module: nn.Module) -> bool:
    """Whether a module has been through ``fully_shard``."""
    return is_sharded_class(type(module))


def is_sharded_class(kind: type) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and issubclass(kind, fsdp.FSDPModule)


def gathered_dtype(module: Any) -> torch.dtype | None:
    """The ``param_dtype`` of a ``fully_shard`` module's ``MixedPrecisionPolicy``."""
    dtype: torch.dtype | None = module._get_fsdp_state()._mp_policy.param_dtype
    return dtype


def computing_device(module: Any) -> torch.device:
    """Where a ``fully_shard`` module gathers. With CPU offload its shards are elsewhere."""
    device: torch.device = module._get_fsdp_state()._device
    return device


def stop_casting_activations(module: Any) -> Any:
    """Returns the policy that was in force. The dtypes of gathers and reductions stay."""
    policy = module._get_fsdp_state()._mp_policy
    set_policy(module, dataclasses.replace(policy, cast_forward_inputs=False, output_dtype=None))
    return policy


def set_policy(module: Any, policy: Any) -> None:
    module._get_fsdp_state()._mp_policy = policy


def holds_gradients_back(module: Any) -> bool:
    """Whether a ``fully_shard`` module has been told not to reduce its gradients."""
    groups = groups_of(module)
    return not all(group.reduce_grads and group.all_reduce_grads for group in groups)


def reset_fsdp(module: Any) -> None:
    """Reshard a ``fully_shard`` module, and forget a forward pass that it was waiting to finish."""
    state = module._get_fsdp_state()
    if state._is_root is not None and not hasattr(module, "reset_iter_state"):
        _forget_forward(state, groups_of(module))
    elif state._is_root:
        module.reset_iter_state()
    module.reshard()


def _forget_forward(state: Any, groups: list[Any]) -> None:
    """What ``reset_iter_state`` does for one module that has run. torch 2.11 does not have it."""
    state._comm_ctx.post_forward_order.clear()
    state._modules_to_run_forward.clear()
    state._state_ctx.iter_forward_root = None  # Or the next gather would not wait for the device.
    state._state_ctx.post_backward_final_callback_queued = False
    for each in (state, *groups):
        each._training_state = type(each._training_state).IDLE
    for group in groups:
        group.finalize_backward()  # It waits for a prefetch, and drops that.
