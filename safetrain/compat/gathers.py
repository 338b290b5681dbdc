"""The dtype in which FSDP2 gathers each parameter, which it has no public way to change."""

from typing import Any, NamedTuple

import torch


class Gathered(NamedTuple):
    """One parameter of a ``fully_shard`` module."""

    group: Any
    state: Any

    @property
    def owners(self) -> list[tuple[torch.nn.Module, str]]:
        """Each module that has it, with its name there."""
        info = self.state._module_info
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        return [(info.module, info.param_name), *shared]

    @property
    def shard(self) -> torch.Tensor:
        shard: torch.Tensor = self.state.sharded_param
        return shard

    @property
    def copy(self) -> torch.Tensor | None:
        """What the module computes with, from the first gather on."""
        return self.state._unsharded_param if self.state.all_gather_outputs else None

    @property
    def process_group(self) -> Any:
        return getattr(self.group.mesh_info, "shard_process_group", None)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.state.param_dtype or self.state.orig_dtype
        return dtype

    def holds_a_gradient(self) -> bool:
        """As it does under ``set_requires_gradient_sync(False)``."""
        is_in_copy = self.copy is not None and self.copy.grad is not None
        return is_in_copy or self.state.unsharded_accumulated_grad is not None

    def gather_in(self, dtype: torch.dtype) -> None:
        """No graph may be waiting for backward, since its copy is given up."""
        self.group.wait_for_unshard()
        self.group._to_sharded()
        self.state.param_dtype = None if dtype is self.state.orig_dtype else dtype
        self.state.init_dtype_attrs = _keep_dtypes  # Each `unshard()` would set them anew.
        self.state.all_gather_outputs = []
        vars(self.state).pop("_unsharded_param", None)


def _keep_dtypes(policy: Any) -> None:
    pass


def groups_of(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    several = hasattr(state, "_fsdp_param_groups")  # Older versions have one at most.
    return list(state._fsdp_param_groups if several else filter(None, [state._fsdp_param_group]))


def parameters_of(module: Any) -> list[Gathered]:
    """A ``fully_shard`` module's own, also while it is gathered."""
    return [Gathered(group, each) for group in groups_of(module) for each in group.fsdp_params]


def is_root(module: Any) -> bool:
    """For a module that is about to run, since the first to do so is the root."""
    state = module._get_fsdp_state()
    state._lazy_init()
    return bool(state._is_root)


def has_run_since_backward(root: Any) -> bool:
    return bool(root._get_fsdp_state()._comm_ctx.post_forward_order)
