"""Rules for fused attention, and for the function behind ``nn.MultiheadAttention``."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from safetrain import emulation
from safetrain.compat import modes
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import (
    asks_for_fp32,
    is_compiling,
    is_eager_half_scope,
    is_on,
    plainly,
)
from safetrain.precision.rules.matmuls import matmul
from safetrain.runtime.tensors import Args, Function, Kwargs, widen

_opened_layer = modes.opened(F.multi_head_attention_forward)
# With any of these, the layer does arithmetic of its own besides projections and fused attention.
_EXTRAS = ("key_padding_mask", "static_k", "static_v", "q_proj_weight")
_BIAS_K = 7  # The position of another.


def attention(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    operands = tuple([kwargs.pop(name) for name in names[:3]])
    if operands[0].dtype is torch.float64:  # Its mask may be fp32, and must stay so.
        return plainly(mode, func, operands, kwargs)
    mask = kwargs.get("attn_mask")
    if type(mask).__name__ == "CausalBias":  # It has no values, and chooses its own kernel.
        kwargs.pop("attn_mask")
        if is_on(mode.device):
            operands = tuple(map(widen if asks_for_fp32(mode) else mode.narrow, operands))
        return plainly(mode, func, (*operands, mask), kwargs)
    if mask is not None and is_on(mode.device) and not asks_for_fp32(mode):
        kwargs["attn_mask"] = _kept_finite(mask, mode.dtype)
    if mode.fp32 and not is_compiling() and not torch.backends.cuda.math_sdp_enabled():
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # Flash has no fp32.
            return matmul(mode, func, operands, kwargs)
    return matmul(mode, func, operands, kwargs)


def attention_layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    if _runs_whole(mode, args, kwargs):
        return _whole_layer(mode, func, args, kwargs)
    return mode.call_within(_opened_layer, args, kwargs)


def _runs_whole(mode: PrecisionMode, args: Args, kwargs: Kwargs) -> bool:
    """Whether narrowing the layer's arguments gives what the table would for its inner calls."""
    if not is_eager_half_scope(mode) or mode.hooks["call"] or mode.hooks["on_matmul"]:
        return False
    extras = args[_BIAS_K], *map(kwargs.get, _EXTRAS)
    if kwargs["need_weights"] or any(each is not None for each in extras):
        return False
    query, mask = args[0], kwargs["attn_mask"]
    # A learnt mask would be saved in another order than a checkpoint's recomputation expects.
    if query.is_nested or query.dtype is torch.float64 or (mask is not None and mask.requires_grad):
        return False
    promoted = not mode.plan.parameters.isdisjoint(map(id, args))
    return not promoted and emulation.has_native(mode.device, mode.dtype)


def _whole_layer(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Saves the host time of dozens of views and shape queries passing through the mode."""
    narrowed: dict[int, Tensor] = {}  # The layer asks whether `query is key`.
    for value in args:
        if isinstance(value, Tensor) and id(value) not in narrowed:
            narrowed[id(value)] = mode.narrow(value)
    if (mask := kwargs["attn_mask"]) is not None:
        kwargs = {**kwargs, "attn_mask": mode.narrow(_kept_finite(mask, mode.dtype))}
    with modes.without_autocast():
        result = func(*[narrowed.get(id(value), value) for value in args], **kwargs)
    mode.note_result(result)
    return result


def flex(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The operator behind ``flex_attention``, which torch.autocast would narrow in any place."""
    if not is_on(mode.device):
        return func(*args, **kwargs)
    operands = map(widen if asks_for_fp32(mode) else mode.narrow, args[:3])
    return plainly(mode, func, (*operands, *args[3:]), kwargs)


def _kept_finite(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask such as -1e9 must stay finite in 16 bits: a row that is all -inf has no softmax."""
    if mask.dtype is not torch.float32:
        return mask
    return torch.where(mask.isinf(), mask, mask.clamp(min=torch.finfo(dtype).min))
