"""The optimizer of the authors' current code."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# Without a floor on a tensor's norm, one that starts at zero could never move.
MIN_WEIGHT_NORM = 1e-3


class LaProp(torch.optim.Optimizer):
    """Adam with the momentum taken after the division, so that eps can be all but zero.

    Each tensor's gradient is first clipped to ``clip`` times the tensor's own norm. Weight decay
    is decoupled, and spares the tensors of one axis.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
        weight_decay: float = 0.0,
        clip: float = 0.3,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "clip": clip}
        super().__init__(parameters, options)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)
        return loss

    @torch.no_grad()
    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.long, device="cpu")
            state["momentum"], state["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
        step, (beta1, beta2) = int(state["step"].add_(1)), group["betas"]
        if group["clip"]:
            limit = group["clip"] * torch.linalg.vector_norm(weight).clamp(min=MIN_WEIGHT_NORM)
            gradient = gradient / (torch.linalg.vector_norm(gradient) / limit).clamp(min=1.0)
        state["square"].lerp_(gradient.square(), 1 - beta2)
        size = (state["square"] / (1 - beta2**step)).sqrt_().add_(group["eps"])
        state["momentum"].lerp_(gradient / size, 1 - beta1)
        if group["weight_decay"] and weight.dim() > 1:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(state["momentum"], alpha=-group["lr"] / (1 - beta1**step))
