"""Widened convolutions: every spelling becomes one call of ``torch.convolution``."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.emulation.recomputed import Gradients, recomputed, run_backward
from safetrain.runtime.tensors import Args, Function, Kwargs

Sizes = int | Sequence[int]

_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_SPATIAL_DIMS: dict[Function, int] = {
    torch.conv1d: 1,
    torch.conv2d: 2,
    torch.conv3d: 3,
    torch.conv_transpose1d: 1,
    torch.conv_transpose2d: 2,
    torch.conv_transpose3d: 3,
}


def convolution(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Tensor:
    return _plain(func, *args, **kwargs)


def transposed_convolution(
    func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype
) -> Tensor:
    return _transposed(func, *args, **kwargs)


def general_convolution(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Tensor:
    return _general(*args, **kwargs)


def _plain(
    func: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    strides, dilations = _each(stride, weight), _each(dilation, weight)
    named = padding == "valid" or (padding == "same" and set(strides) == {1})
    if not _fits(func, input, weight) or (isinstance(padding, str) and not named):
        # A mistake: let torch explain it in its own words.
        args = (input, weight, bias, stride, padding, dilation, groups)
        return recomputed(func, args, {}, input.dtype)
    if isinstance(padding, str):
        input, padding = _padded_same(input, weight, dilations) if padding == "same" else (input, 0)
    sizes = _each(padding, weight)
    return _batched(input, weight, bias, strides, sizes, dilations, False, _each(0, weight), groups)


def _transposed(
    func: Function,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    if not _fits(func, input, weight):
        args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
        return recomputed(func, args, {}, input.dtype)
    sizes = [_each(size, weight) for size in (stride, padding, dilation)]
    return _batched(input, weight, bias, *sizes, True, _each(output_padding, weight), groups)


def _general(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    geometry = (stride, padding, dilation, transposed, output_padding, groups)
    return _Convolution.apply(input, weight, bias, geometry)


def _fits(func: Function, x: Tensor, weight: Tensor) -> bool:
    return weight.dim() == _SPATIAL_DIMS[func] + 2 and weight.dim() - x.dim() in (0, 1)


def _each(size: Sizes, weight: Tensor) -> Sequence[int]:
    """One size for each spatial dimension."""
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    return sizes * (weight.dim() - 2) if len(sizes) == 1 else sizes


def _padded_same(x: Tensor, weight: Tensor, dilation: Sequence[int]) -> tuple[Tensor, list[int]]:
    """The kernel pads both sides alike, so an odd total leaves one zero to append here."""
    totals = [step * (size - 1) for step, size in zip(dilation, weight.shape[2:], strict=True)]
    extra = [side for total in reversed(totals) for side in (0, total % 2)]
    return F.pad(x, extra) if any(extra) else x, [total // 2 for total in totals]


def _batched(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    if x.dim() < weight.dim():
        return _Convolution.apply(x.unsqueeze(0), weight, bias, geometry).squeeze(0)
    return _Convolution.apply(x, weight, bias, geometry)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Args) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.bias_shape = geometry, None if bias is None else bias.shape
        ctx.reordered = _gains_from_channels_last(x, weight, geometry)
        wide = _wide_channels_last if ctx.reordered else Tensor.float
        wide_bias = None if bias is None else bias.float()
        result = torch.convolution(wide(x), wide(weight), wide_bias, *geometry).type_as(x)
        return result.contiguous() if ctx.reordered else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        grads = run_backward(_convolution_gradients, ctx, grad)
        if ctx.reordered:
            grads = tuple(x if x is None else x.type_as(grad).contiguous() for x in grads)
        return *grads, None


def _convolution_gradients(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    wide = map(_wide_channels_last if ctx.reordered else Tensor.float, (grad, x, weight))
    needed = ctx.needs_input_grad[:3]
    return torch.ops.aten.convolution_backward.default(*wide, ctx.bias_shape, *ctx.geometry, needed)


def _gains_from_channels_last(x: Tensor, weight: Tensor, geometry: Args) -> bool:
    """oneDNN copies contiguous images into a layout of its own, but reads channels-last as it is.

    Reordering them here, while they are still 16-bit, measured faster for wide layers on large
    images with AVX-512, and slower for narrow, pointwise and grouped ones, and with AVX2.
    """
    stride, _, _, transposed, _, groups = geometry
    if not (_AVX512 and x.is_cpu and x.dim() == weight.dim() == 4):
        return False
    plain = x.is_contiguous() and weight.is_contiguous() and not transposed and groups == 1
    wide = max(weight.shape[:2]) >= 64 and weight.size(-1) > 1 and max(stride) == 1
    return plain and wide and x.numel() >= 2048 * x.size(1)


def _wide_channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last).float()
