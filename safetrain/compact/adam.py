"""Adam's update of a compact weight: one function, which ``torch.compile`` makes one kernel.

The moments rest in bf16. Rounded to nearest, one that decays by a thousandth would never move, so
they are rounded up or down at random, in proportion.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from safetrain.compact import bits, kernels
from safetrain.compat import foreach

MOMENTS = ("exp_avg", "exp_avg_sq")


def update(
    gradient: Tensor, high: Tensor, low: Tensor, first: Tensor, second: Tensor, numbers: Tensor
) -> None:
    """Flat tensors. What changes from step to step is in ``numbers``, so nothing recompiles."""
    factor, coupled, decay, rate1, rate2, step_size, correction, eps, salt = numbers.unbind()
    weight = bits.join(high, low)
    slope = gradient.float() * factor + coupled * weight
    mean = torch.lerp(first.float(), slope, rate1)
    square = torch.lerp(second.float(), slope * slope, rate2)
    weight = weight * decay - step_size * mean / (square.sqrt() / correction + eps)
    rounded, rest = bits.split(weight)
    high.copy_(rounded.view(torch.bfloat16))
    low.copy_(rest)
    # A hash stands in for a generator: it is the same on every rank, and after a resume.
    noise = (weight.view(torch.int32) ^ salt.int()) * 1103515245
    noise = (noise ^ (noise >> 15)) * 739982445
    first.copy_(_dithered(mean, noise >> 16))
    second.copy_(_dithered(square, noise ^ (noise >> 13)))


def _dithered(value: Tensor, noise: Tensor) -> Tensor:
    rounded = ((value.view(torch.int32) + (noise & 0xFFFF)) & -0x10000).view(torch.float32)
    return torch.where(value.isnan(), value, rounded)


def can_update(group: dict[str, Any]) -> bool:
    return not (group["amsgrad"] or group["capturable"])


def step(optimizer: Any, group: dict[str, Any], weights: list[Tensor]) -> None:
    """Update some of a group's weights. Subclasses are off, and each weight has a gradient."""
    # A GradScaler sets these two for the length of a step.
    if not weights or getattr(optimizer, "found_inf", False):
        return
    scale = float(getattr(optimizer, "grad_scale", None) or 1)
    total = sum(sum(map(Tensor.numel, each["params"])) for each in optimizer.param_groups)
    # The compiler tunes its kernel for the first size that it meets.
    weights = sorted(weights, key=Tensor.numel, reverse=True)
    foreach.add_(counts := [_count_in(optimizer.state[each]) for each in weights], 1)
    by_count: dict[tuple[float, torch.device], list[Tensor]] = defaultdict(list)
    for weight, count in zip(weights, torch.stack(counts).tolist(), strict=True):
        by_count[count, weight.device].append(weight)
    for (count, device), alike in by_count.items():
        rows = (_operands(each, optimizer.state[each]) for each in alike)
        kernels.run(update, rows, kernels.piece_of(total), _numbers(group, scale, count, device))
    torch.autograd.graph.increment_version(weights)
    if scale != 1:
        foreach.div_([each.grad for each in weights], scale)


def hand_back(optimizer: Any) -> None:
    """torch's fused kernel wants the count on the weight's device."""
    for group in (each for each in optimizer.param_groups if each.get("fused")):
        for weight in group["params"]:
            if "step" in (state := optimizer.state.get(weight, {})):
                state["step"] = state["step"].to(weight.device)


def suits(weight: Tensor) -> bool:
    """Whether the kernel can update it. It has a gradient."""
    is_sparse = weight.grad.is_sparse  # type: ignore[union-attr]
    return weight.dtype is torch.bfloat16 and not is_sparse and kernels.is_dense(weight)


def _count_in(state: dict[str, Any]) -> Tensor:
    """It stays on the host, where it is read without a wait."""
    count = state.get("step", 0.0)
    if not (type(count) is Tensor and count.is_cpu and count.dtype is torch.float32):
        count = state["step"] = torch.as_tensor(count, dtype=torch.float32, device="cpu")
    return count


def _operands(weight: Tensor, state: dict[str, Any]) -> kernels.Row:
    for name in MOMENTS:
        state[name] = _like(weight, state[name]) if name in state else torch.zeros_like(weight)
    torch.autograd.graph.increment_version(low := bits.make_room(weight))
    moments = state["exp_avg"], state["exp_avg_sq"]
    return kernels.flattened((_like(weight, weight.grad), weight, low, *moments))


def _like(weight: Tensor, tensor: Any) -> Tensor:
    is_alike = tensor.dtype is weight.dtype and tensor.stride() == weight.stride()
    is_alike = is_alike and tensor.shape == weight.shape and tensor.device == weight.device
    return tensor if is_alike else torch.empty_like(weight).copy_(tensor)


def _numbers(group: dict[str, Any], scale: float, step: float, device: torch.device) -> Tensor:
    rate, decay = float(group["lr"]), float(group["weight_decay"])
    beta1, beta2 = map(float, group["betas"])
    is_decoupled = group["decoupled_weight_decay"]
    numbers = [
        (-1 if group["maximize"] else 1) / scale,
        0 if is_decoupled else decay,
        1 - rate * decay if is_decoupled else 1,
        1 - beta1,
        1 - beta2,
        rate / (1 - beta1**step),
        (1 - beta2**step) ** 0.5,
        group["eps"],
        step * 40503 % 2**24,  # Whole numbers below 2**24 are exact in fp32.
    ]
    return torch.tensor(numbers, dtype=torch.float32, device="cpu").to(device, non_blocking=True)
