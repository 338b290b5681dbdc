"""FSDP2 modules, whose fp32 shards are the masters and whose gathered weights may be 16-bit."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from safetrain.compat import distributed
from safetrain.errors import ConfigError
from safetrain.runtime.tensors import HALF, is_gathered_in_fp16

_KEY = "_safetrain_casts"


def take_over_casts(units: Iterable[nn.Module]) -> None:
    """FSDP would round each block's inputs and outputs, outside any place that can be promoted."""
    for unit in units:
        if _KEY not in vars(unit) and distributed.gathered_dtype(unit) in HALF:
            is_fp16 = distributed.gathered_dtype(unit) is torch.float16
            hook = unit.register_forward_pre_hook(_widen_gradients) if is_fp16 else None
            _widen_gradients(unit, ())  # A call of it may have begun.
            vars(unit)[_KEY] = distributed.stop_casting_activations(unit), hook


def give_casts_back(modules: Iterable[nn.Module]) -> None:
    for module in reversed(list(modules)):  # Several may share one policy.
        if _KEY in vars(module):
            policy, hook = vars(module).pop(_KEY)
            distributed.set_policy(module, policy)
            if hook is not None:
                hook.remove()


def require_wide_shards(units: Iterable[nn.Module]) -> None:
    for unit in units:
        if any(each.requires_grad and each.dtype in HALF for each in distributed.shards_of(unit)):
            raise ConfigError(
                "fully_shard was given 16-bit weights to train, which would lose small updates; "
                "call model.float() before it, and gather in 16 bits with "
                "mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16)"
            )


def _widen_gradients(unit: nn.Module, args: Any) -> None:
    """A true gradient is too small for fp16. This runs after FSDP's own hook has gathered."""
    for each in filter(is_gathered_in_fp16, unit.parameters()):
        each.grad_dtype = torch.float32
