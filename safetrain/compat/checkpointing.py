"""A say in how ``torch.utils.checkpoint`` recomputes a function."""

import functools
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from safetrain.compat.autograd import next_node_number
from safetrain.compat.lookup import require

Function = Callable[..., Any]
_FEATURE = "activation checkpointing"
_GENERATOR = "_checkpoint_without_reentrant_generator"


def intercept(
    carry: Callable[..., Function], avoids_reentry: Callable[[], bool], ended: Callable[[int], None]
) -> None:
    """Have every checkpoint recompute ``carry(function, is_reentrant=)``, asked for in forward.

    While ``avoids_reentry()``, a reentrant checkpoint is made as a non-reentrant one. After the
    first run of one of those, ``ended`` is given the number of its first autograd node.
    """
    module: Any = torch.utils.checkpoint
    # torch 2.14 still has the older name, but no longer calls it.
    name = f"{_GENERATOR}_impl" if hasattr(module, f"{_GENERATOR}_impl") else _GENERATOR
    begin = require(f"{module.__name__}.{name}", _FEATURE)
    reentrant = module.CheckpointFunction.apply

    @functools.wraps(begin)
    def begin_carried(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        first_node = next_node_number()
        yield from begin(carry(function, is_reentrant=False), *args, **kwargs)
        ended(first_node)

    def apply(function: Function, preserve_rng_state: bool, *args: Any) -> Any:
        linked = any(isinstance(each, torch.Tensor) and each.requires_grad for each in args)
        if linked and avoids_reentry():
            options = {"use_reentrant": False, "preserve_rng_state": preserve_rng_state}
            return module.checkpoint(function, *args, **options)
        return reentrant(carry(function, is_reentrant=True), preserve_rng_state, *args)

    setattr(module, name, begin_carried)
    module.CheckpointFunction.apply = staticmethod(apply)
