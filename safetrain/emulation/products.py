"""Widened linear layers and matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.emulation.recomputed import Gradients, recomputed, run_backward
from safetrain.runtime.tensors import Args, Function, Kwargs

# The products' names for their operands, in positional order.
_OPERANDS = ("input", "mat1", "batch1", "mat", "other", "mat2", "batch2", "vec", "tensor")


def linear(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Tensor:
    if kwargs or len(args) != 3:
        args = _linear_operands(*args, **kwargs)
    if args[1].dim() != 2:
        return recomputed(func, args, {}, dtype)
    return _Linear.apply(*args) if torch.is_grad_enabled() else _linear(*args)


def product(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Tensor:
    """``a @ b`` or ``beta * addend + alpha * (a @ b)``, in any of torch's spellings."""
    operands = product_operands(args, kwargs)
    if not all(isinstance(operand, Tensor) for operand in operands):
        return recomputed(func, args, kwargs, dtype)
    options = {name: value for name, value in kwargs.items() if name not in _OPERANDS}
    return _Product.apply(func, options, *operands)


def reflected_product(func: Function, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Tensor:
    if not isinstance(args[1], Tensor):
        return NotImplemented
    return product(torch.matmul, args[::-1], kwargs, dtype)


def product_operands(args: Args, kwargs: Kwargs) -> Args:
    return (*args, *(kwargs[name] for name in _OPERANDS if name in kwargs)) if kwargs else args


def _linear_operands(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Args:
    return input, weight, bias


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(_in_rows(x), weight.float(), None if bias is None else bias.float()).type_as(x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        need_x, need_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if need_weight else None, weight if need_x else None)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return run_backward(_linear_gradients, ctx, grad)


def _linear_gradients(ctx: Any, grad: Tensor, x: Tensor | None, weight: Tensor | None) -> Gradients:
    grad = _in_rows(grad)
    grad_x = None if weight is None else grad.matmul(weight.float())
    grad_weight = None if x is None else _rows(grad).t().mm(_rows(_in_rows(x)))
    return grad_x, grad_weight, grad if ctx.needs_input_grad[2] else None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, func: Function, options: Kwargs, *operands: Tensor) -> Tensor:
        a, b = operands[-2:]
        need_a, need_b = ctx.needs_input_grad[-2:]
        ctx.save_for_backward(a if need_b else None, b if need_a else None)
        ctx.options, ctx.dims = options, (a.dim(), b.dim())
        addend = [operand.float() for operand in operands[:-2]]
        wide_a = _in_rows(a) if b.dim() <= 2 else a.float()
        return func(*addend, wide_a, b.float(), **options).type_as(a)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return None, None, *run_backward(_product_gradients, ctx, grad)


def _product_gradients(ctx: Any, grad: Tensor, a: Tensor | None, b: Tensor | None) -> Gradients:
    grad = _in_rows(grad) if ctx.dims[1] <= 2 else grad.float()
    factors = _factor_gradients(_times(grad, ctx.options.get("alpha", 1)), a, b, *ctx.dims)
    addend = ctx.needs_input_grad[2:-2]
    return *(
        _times(grad, ctx.options.get("beta", 1)) if need else None for need in addend
    ), *factors


def _factor_gradients(
    grad: Tensor, a: Tensor | None, b: Tensor | None, a_dim: int, b_dim: int
) -> Gradients:
    """The gradients of ``a @ b``. As in matmul, a vector ``a`` is a row and ``b`` a column."""
    grad = grad.unsqueeze(-1) if b_dim == 1 else grad
    grad = grad.unsqueeze(-2) if a_dim == 1 else grad
    grad_a = grad_b = None
    if b is not None:
        grad_a = grad.matmul(b.float().unsqueeze(0) if b_dim == 1 else b.float().mT)
    if a is not None:
        if b_dim <= 2:  # One product over all rows, not one for each batch and then a sum.
            grad_b = _rows(_in_rows(a)).t().mm(_rows(grad))
        else:
            grad_b = (a.float().unsqueeze(1) if a_dim == 1 else a.float().mT).matmul(grad)
        grad_b = grad_b.squeeze(-1) if b_dim == 1 else grad_b
    return grad_a, grad_b


def _in_rows(tensor: Tensor) -> Tensor:
    """Widened, and laid out so that a batch of matrices is one matrix: a far faster product."""
    if tensor.dim() <= 2 or tensor.is_contiguous():
        return tensor.float()
    return tensor.float(memory_format=torch.contiguous_format)  # type: ignore[call-arg]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.unsqueeze(0)


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
