"""Widened scaled dot-product attention."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from safetrain.compat import operators
from safetrain.emulation.recomputed import Gradients, recomputed, run_backward
from safetrain.runtime.tensors import Args, Function, Kwargs, widen


def attention(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Tensor:
    return _attention(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    args = (query, key, value, attn_mask, dropout_p, is_causal)
    options: Kwargs = {"scale": scale, "enable_gqa": enable_gqa}
    if not operators.uses_cpu_flash_attention(*args, **options):
        return recomputed(_unfused, args, options, query.dtype)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -math.inf))
    return _Flash.apply(query, key, value, attn_mask, is_causal, scale)


def _unfused(*args: Any, **kwargs: Any) -> Tensor:
    """Backward runs this again, perhaps outside the user's own choice of back end."""
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, **kwargs)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        is_causal: bool,
        scale: float | None,
    ) -> Tensor:
        ctx.options = {"dropout_p": 0.0, "is_causal": is_causal, "scale": scale}
        wide, wide_mask = map(widen, (query, key, value)), None if mask is None else widen(mask)
        result, log_sums = operators.cpu_flash(*wide, attn_mask=wide_mask, **ctx.options)
        result = result.type_as(query)
        ctx.save_for_backward(mask, query, key, value, result, log_sums)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return *run_backward(_flash_gradients, ctx, grad), None, None, None


def _flash_gradients(ctx: Any, grad: Tensor, mask: Tensor | None, *saved: Tensor) -> Gradients:
    wide, wide_mask = map(widen, (grad, *saved)), None if mask is None else widen(mask)
    return operators.cpu_flash_backward(*wide, attn_mask=wide_mask, **ctx.options)
