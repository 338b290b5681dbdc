"""What torch's GradScaler and optimizers say to each other."""

import torch
from torch import Tensor

from safetrain.compat.lookup import function

_unscale = function("torch._amp_foreach_non_finite_check_and_unscale_", "GradScaler")


def declare_own_unscaling(optimizer: torch.optim.Optimizer) -> None:
    """Have torch's GradScaler set ``grad_scale`` and ``found_inf`` on it, and leave it the rest."""
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


def innermost(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """The one that takes step hooks: those of Opacus and accelerate only stand around another."""
    held = (each for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer))
    has_hooks = "_optimizer_step_post_hooks" in vars(optimizer)
    return optimizer if has_hooks or (inner := next(held, None)) is None else innermost(inner)


def multiply_and_check(tensors: list[Tensor], factor: float) -> Tensor:
    """Multiply tensors of one device and dtype in place; 1 if any was non-finite before, else 0."""
    found = torch.zeros((), dtype=torch.float32, device=tensors[0].device)
    _unscale(tensors, found, torch.full_like(found, factor))
    return found
