"""Every matmul-class function, with its widened kernel and its count of multiply-adds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.compat.modes import function_transforms_active
from safetrain.emulation import attention, cells, convolutions, counts, products
from safetrain.emulation.hardware import has_native, tiny_sizes
from safetrain.emulation.recomputed import call_widened, recomputed
from safetrain.emulation.traced import traced
from safetrain.runtime.tensors import Args, Function, Kwargs, tensors_in


class Kernel(NamedTuple):
    widened: Callable[[Function, Args, Kwargs, torch.dtype], Any]
    multiply_adds: Callable[[Args, Kwargs, Any], int]


def _spellings(*names: str) -> list[Function]:
    """The functions and Tensor methods of these names that this torch has."""
    found = (getattr(owner, name, None) for name in names for owner in (torch, Tensor))
    return [function for function in found if function is not None]


RECURRENT: list[Function] = [torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu]
GROUPED = _spellings("_grouped_mm")  # Behind F.grouped_mm, which no mode sees.

_FAMILIES: list[tuple[Kernel, list[Function]]] = [
    (Kernel(products.linear, counts.linear), [F.linear]),
    (
        Kernel(products.product, counts.product),
        [
            *_spellings("matmul", "mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"),
            Tensor.__matmul__,
            torch.linalg.matmul,
        ],
    ),
    (Kernel(products.reflected_product, counts.reflected_product), [Tensor.__rmatmul__]),
    (Kernel(products.product, counts.summed_product), _spellings("addbmm")),
    (
        Kernel(convolutions.convolution, counts.convolution),
        [torch.conv1d, torch.conv2d, torch.conv3d],
    ),
    (
        Kernel(convolutions.transposed_convolution, counts.transposed_convolution),
        [torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d],
    ),
    (
        Kernel(convolutions.general_convolution, counts.general_convolution),
        _spellings("convolution"),
    ),
    (Kernel(recomputed, counts.time_convolution), _spellings("conv_tbc")),
    (Kernel(recomputed, counts.bilinear), _spellings("bilinear")),
    (Kernel(recomputed, counts.einsum), [torch.einsum]),
    (Kernel(recomputed, counts.contraction), [torch.tensordot, *_spellings("inner")]),
    (Kernel(recomputed, counts.chain), [torch.linalg.multi_dot, *_spellings("chain_matmul")]),
    (Kernel(attention.attention, counts.attention), [F.scaled_dot_product_attention]),
    (Kernel(recomputed, counts.grouped), GROUPED),
    (Kernel(recomputed, counts.recurrent_layer), RECURRENT),
    (Kernel(cells.cell, counts.recurrent_cell), list(cells.GATES)),
]

MATMULS: dict[Function, Kernel] = {func: kernel for kernel, funcs in _FAMILIES for func in funcs}


def run(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call a function of ``MATMULS`` whose floating operands share one dtype."""
    first = args[0] if args and type(args[0]) is Tensor else next(tensors_in((args, kwargs)))
    dtype, device_type = first.dtype, "cpu" if first.is_cpu else first.device.type
    if has_native(device_type, dtype) or (kwargs and kwargs.get("out") is not None):
        return func(*args, **kwargs)
    kernel = MATMULS[func]
    if torch.compiler.is_dynamo_compiling():
        return traced(func, args, kwargs, dtype)
    size = _largest_dense(args + tuple(kwargs.values()) if kwargs else args)
    if size is None or function_transforms_active():  # Only torch's own formulas cover these.
        return call_widened(func, args, kwargs, dtype)
    # A function that is recomputed may hide its large operands in a list.
    if size <= tiny_sizes[dtype] and kernel.widened is not recomputed:
        return func(*args, **kwargs)
    return kernel.widened(func, args, kwargs, dtype)


def flops(func: Function, args: Args, kwargs: Kwargs, result: Any) -> int:
    """The multiply-adds that a call took: an estimate, unless it is of one of ``MATMULS``."""
    count = MATMULS[func].multiply_adds if func in MATMULS else counts.unknown
    return count(args, kwargs, result)


def _largest_dense(values: Args) -> int | None:
    """The number of elements in the largest tensor, or None if any is sparse or nested."""
    largest = 0
    for value in values:
        if isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested:
                return None
            largest = max(largest, value.numel())
    return largest
