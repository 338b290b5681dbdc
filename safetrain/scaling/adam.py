"""Adam and AdamW that are safe on parameters stored in 16 bits."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from safetrain.compact.masters import is_compact
from safetrain.compat.optimizers import declare_own_unscaling
from safetrain.errors import ConfigError
from safetrain.runtime.tensors import HALF, widen
from safetrain.runtime.wording import KEYWORDS, Wording

# The keys of a parameter group that torch's functional Adam takes under the same name.
_OPTIONS = ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize")
_BACK_ENDS = ("foreach", "fused", "capturable", "differentiable")

logger = logging.getLogger("safetrain")


def raise_eps(
    optimizer: torch.optim.Optimizer,
    floor: float,
    *,
    level: int = logging.WARNING,
    wording: Wording = KEYWORDS,
) -> bool:
    """Raise an Adam-family optimizer's eps to ``floor``, and log it. True if any was lower."""
    groups = [group for group in optimizer.param_groups if _eps_is_below(group, floor)]
    if groups:
        name, lowest = type(optimizer).__name__, min(group["eps"] for group in groups)
        text = f"{name}'s eps raised from {lowest:g} to {floor:g} ({wording.key('adam_eps')})"
        logger.log(level, wording.about(text))
    if _eps_is_below(optimizer.defaults, floor):  # For groups added later.
        optimizer.defaults["eps"] = floor
    for group in groups:
        group["eps"] = floor
    return bool(groups)


def _eps_is_below(options: dict[str, Any], floor: float) -> bool:
    eps = options.get("eps")
    return "betas" in options and isinstance(eps, int | float) and eps < floor


class Adam(torch.optim.Adam):
    """``torch.optim.Adam``, with the same arguments, whose arithmetic is never in 16 bits.

    In fp16, torch's rounds eps and small squared gradients to zero, then divides by their sum,
    and loses any update below a two-thousandth of the weight. Here a 16-bit parameter has fp32
    moments and an fp32 master in its state, and eps is added in fp32. Others get torch's bits.
    """

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        self._ask_for_scaled_gradients()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._ask_for_scaled_gradients()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)  # This rounds the state to each parameter's dtype.
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, param in zip(keys, self._parameters(), strict=True):
            if param.dtype not in HALF or is_compact(param):
                self.state.get(param, {}).pop("master", None)
                continue
            for name, value in state_dict["state"].get(key, {}).items():
                if name != "step" and isinstance(value, Tensor):
                    self.state[param][name] = value.to(param.device, torch.float32, copy=True)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. Returns what ``closure`` returned."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            for group in self.param_groups:
                self._update(group)
        return loss

    def _update(self, group: dict[str, Any]) -> None:
        params = [param for param in group["params"] if param.grad is not None]
        if any(param.grad.is_sparse for param in params):
            raise ConfigError("Adam does not take sparse gradients; use torch.optim.SparseAdam")
        # A GradScaler sets these two for the length of a step.
        scaling = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        grads = [widen(param.grad) for param in params]
        if scaling["grad_scale"] is not None:
            _unscale(params, grads, scaling["grad_scale"])
        if not group["fused"] and scaling["found_inf"]:
            return
        states = [self._state_of(param, group) for param in params]
        weights = [_weight(param, state) for param, state in zip(params, states, strict=True)]
        adam(
            weights,
            grads,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            [state["step"] for state in states],
            has_complex=any(param.is_complex() for param in params),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            found_inf=scaling["found_inf"] if group["fused"] else None,
            **{name: group[name] for name in _OPTIONS + _BACK_ENDS},
        )
        for param, weight in zip(params, weights, strict=True):
            if weight is not param:
                param.copy_(weight)

    def _state_of(self, param: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        state = self.state[param]
        if not state:
            device = param.device if group["capturable"] or group["fused"] else "cpu"
            state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            dtype = torch.float32 if param.dtype in HALF else param.dtype
            for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]:
                state[name] = torch.zeros_like(param, dtype=dtype)
        return state

    def _parameters(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _ask_for_scaled_gradients(self) -> None:
        """Unscaled in fp16, small gradients would vanish; torch's scaler refuses to do it."""
        if any(param.dtype in HALF for param in self._parameters()):
            declare_own_unscaling(self)


class AdamW(Adam, torch.optim.AdamW):
    """``torch.optim.AdamW``, with the same arguments, safe on 16-bit parameters like ``Adam``."""


def _unscale(params: list[Any], grads: list[Tensor], scale: Tensor) -> None:
    """Divide the wide gradients, and leave ``.grad`` unscaled too, as a scaler's step does."""
    for param, grad in zip(params, grads, strict=True):
        grad.div_(scale.to(grad.device))
        if grad is not param.grad:
            param.grad.copy_(grad)


def _weight(param: Tensor, state: dict[str, Tensor]) -> Tensor:
    """The tensor to update: a 16-bit parameter's master, or any other parameter itself."""
    if param.dtype not in HALF:
        return param
    if "master" not in state:
        state["master"] = param.detach().float()
    master = state["master"]
    # An entry that is no longer its master rounded has been edited since the last step.
    return master.copy_(torch.where(master.to(param.dtype) == param, master, param))
