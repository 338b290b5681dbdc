"""Every use of a private torch API. Each has a test that fails when torch changes it."""

import torch


def function_transforms_active() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is running."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def without_autocast() -> torch._C._DisableAutocast:
    """Turn autocast off on every device, at a tenth of the cost of ``torch.autocast``."""
    return torch._C._DisableAutocast()


def declare_own_unscaling(optimizer: torch.optim.Optimizer) -> None:
    """Have torch's GradScaler set ``grad_scale`` and ``found_inf`` on it, and leave it the rest."""
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


def multiply_and_check(tensors: list[torch.Tensor], factor: float) -> torch.Tensor:
    """Multiply tensors of one device and dtype in place; 1 if any was non-finite before, else 0."""
    found = torch.zeros((), dtype=torch.float32, device=tensors[0].device)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, torch.full_like(found, factor))
    return found
