"""Adam's update of a compact weight: one function, which ``torch.compile`` makes one kernel.

The moments rest in bf16. Rounded to nearest, one that decays by a thousandth would never move, so
they are rounded up or down at random, in proportion.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from safetrain.compact import bits
from safetrain.compat import compiler

logger = logging.getLogger("safetrain")

MOMENTS = ("exp_avg", "exp_avg_sq")
# Eager operators need about 40 bytes for each element, so pieces of this share of all the weights
# add under a byte to each. A piece has some thirty kernels to launch, hence the floor.
_EAGER_SHARE, _LEAST_PIECE = 1 / 64, 2**12
_uncompiled: set[str] = set()  # The types of device on which compiling has failed.


def update(
    high: Tensor, low: Tensor, gradient: Tensor, first: Tensor, second: Tensor, numbers: Tensor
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
    if getattr(optimizer, "found_inf", False):
        return
    scale = float(getattr(optimizer, "grad_scale", None) or 1)
    total = sum(each.numel() for listed in optimizer.param_groups for each in listed["params"])
    piece = max(int(total * _EAGER_SHARE), _LEAST_PIECE)
    numbers = functools.cache(functools.partial(_numbers, group, scale))
    # The compiler tunes its kernel for the first size that it meets.
    for weight in sorted(weights, key=Tensor.numel, reverse=True):
        state, low = _state_of(optimizer.state[weight], weight), bits.make_room(weight)
        operands = _flat(weight, low, weight.grad, *map(state.get, MOMENTS))
        given = numbers(int(state["step"].add_(1)), weight.device)
        _run(list(operands), given, piece)
        torch.autograd.graph.increment_version([weight, low])
        if scale != 1:
            weight.grad.div_(scale)  # type: ignore[union-attr]


def hand_back(optimizer: Any) -> None:
    """torch's fused kernel wants the count on the weight's device."""
    for group in (each for each in optimizer.param_groups if each.get("fused")):
        for weight in group["params"]:
            if "step" in (state := optimizer.state.get(weight, {})):
                state["step"] = state["step"].to(weight.device)


def is_dense(weight: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order, and its gradient is dense."""
    if weight.dtype is not torch.bfloat16 or (weight.grad is not None and weight.grad.is_sparse):
        return False
    order = sorted(range(weight.dim()), key=weight.stride, reverse=True)
    return weight.is_contiguous() or weight.permute(order).is_contiguous()


def _state_of(state: dict[str, Any], weight: Tensor) -> dict[str, Any]:
    """The count stays on the host, where it is read without a wait."""
    state["step"] = torch.as_tensor(state.get("step", 0.0), dtype=torch.float32, device="cpu")
    for name in MOMENTS:
        state[name] = _like(weight, state[name]) if name in state else torch.zeros_like(weight)
    return state


def _like(weight: Tensor, tensor: Tensor) -> Tensor:
    is_alike = tensor.dtype is weight.dtype and tensor.stride() == weight.stride()
    is_alike = is_alike and tensor.device == weight.device
    return tensor if is_alike else torch.empty_like(weight).copy_(tensor)


def _flat(weight: Tensor, low: Tensor, gradient: Any, *moments: Any) -> Iterator[Tensor]:
    """In the order of the weight's memory. ``.data`` hides from the compiler what they view."""
    for each in (weight, low, _like(weight, gradient), *moments):
        yield each.as_strided((weight.numel(),), (1,)).data


def _numbers(group: dict[str, Any], scale: float, step: int, device: torch.device) -> Tensor:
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
    given = torch.tensor(numbers, dtype=torch.float32, device="cpu").to(device, non_blocking=True)
    compiler.keep_shape(given)
    return given


def _run(operands: list[Tensor], numbers: Tensor, piece: int) -> None:
    device = numbers.device.type
    # The compiler would make another kernel for a size of 0 or 1.
    if device not in _uncompiled and len(operands[0]) > 1:
        try:
            return _compiled()(*operands, numbers)
        except Exception as error:
            if not compiler.is_compiler_error(error):
                raise
            _uncompiled.add(device)
            cause = str(error).strip().partition("\n")[0]
            logger.warning(f"Adam's update of compact weights runs uncompiled, and slower: {cause}")
    for part in zip(*(each.split(piece) for each in operands), strict=True):
        update(*part, numbers)  # type: ignore[call-arg]
    return None


@functools.cache
def _compiled() -> Callable[..., None]:
    return torch.compile(update, dynamic=True, fullgraph=True)
