"""The optimizer of DreamerV3's current code, on all of a group's tensors at once."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import foreach, operators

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
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self._update(weights, group)
        return loss

    @torch.no_grad()
    def _update(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states, (beta1, beta2) = list(map(self._state_of, weights)), group["betas"]
        steps = [int(state["step"].add_(1)) for state in states]
        momenta, squares = ([state[key] for state in states] for key in ("momentum", "square"))
        gradients: list[Any] = [weight.grad for weight in weights]
        if group["clip"]:
            limits = operators.norms(weights)
            foreach.clamp_min_(limits, MIN_WEIGHT_NORM)
            excesses = foreach.div(operators.norms(gradients), foreach.mul(limits, group["clip"]))
            foreach.clamp_min_(excesses, 1.0)
            gradients = foreach.div(gradients, excesses)
        foreach.lerp_(squares, foreach.mul(gradients, gradients), 1 - beta2)
        sizes = foreach.div(squares, [1 - beta2**step for step in steps])
        foreach.sqrt_(sizes)
        foreach.add_(sizes, group["eps"])
        foreach.lerp_(momenta, foreach.div(gradients, sizes), 1 - beta1)
        if group["weight_decay"] and (matrices := [each for each in weights if each.dim() > 1]):
            foreach.mul_(matrices, 1 - group["lr"] * group["weight_decay"])
        for step in set(steps):
            chosen = [each == step for each in steps]
            lists = (list(itertools.compress(each, chosen)) for each in (weights, momenta))
            foreach.add_(*lists, alpha=-group["lr"] / (1 - beta1**step))

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        state = self.state[weight]
        if not state:
            state["step"] = torch.zeros((), dtype=torch.long, device="cpu")
            state["momentum"], state["square"] = torch.zeros_like(weight), torch.zeros_like(weight)
        return state
