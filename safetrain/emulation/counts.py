"""Multiply-adds of each family of functions, from the shapes of a call and its result."""

import math
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from safetrain.compat import autograd
from safetrain.emulation.products import product_operands
from safetrain.runtime.tensors import Args, Kwargs, tensors_in


def linear(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return result.numel() * _argument(args, kwargs, 1, "weight").size(-1)


def bilinear(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return result.numel() * math.prod(_argument(args, kwargs, 2, "weight").shape[1:])


def product(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return result.numel() * product_operands(args, kwargs)[-2].size(-1)


def reflected_product(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return product(args[::-1], kwargs, result)


def summed_product(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return product_operands(args, kwargs)[-2].numel() * result.size(-1)


def contraction(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    """Two operands: a summed index is in both, and any other in one of them and in the result."""
    first, second, *_ = tensors_in((args, kwargs))
    return int((first.numel() * second.numel() * result.numel()) ** 0.5)


def grouped(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    first, second = args[:2]
    if second.dim() == 2:  # The groups share out its rows or its columns.
        return math.prod(first.shape[-2:]) * second.size(-1)
    return result.numel() * first.size(-1)


def unknown(args: Args, kwargs: Kwargs, result: Any) -> int:
    """With a weight matrix, as if it met the largest other operand. Else one for each result."""
    made = sum(each.numel() for each in tensors_in(result))
    weights, others = [0], [0]
    for each in tensors_in((args, kwargs)):
        is_weight = isinstance(autograd.base(each), Parameter) and each.dim() > 1
        (weights if is_weight else others).append(each.numel())
    return max(made, math.isqrt(max(weights) * max(others) * made))


def chain(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    """As if multiplied from the left; torch may find a cheaper order."""
    first, *others = tensors_in((args, kwargs))
    return math.prod(first.shape[:-1]) * sum(matrix.numel() for matrix in others)


def einsum(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    """The product of the sizes of all indices, which is exact for two operands."""
    operands = tensors_in(args)
    sizes: dict[Any, int] = {}
    for operand, labels in zip(operands, _einsum_labels(args), strict=False):
        split = labels.index(...) if ... in labels else len(labels)
        unnamed = range(len(labels) - 1 - operand.dim(), 0) if ... in labels else ()
        named = [*labels[:split], *unnamed, *labels[split + 1 :]]
        for label, size in zip(named, operand.shape, strict=True):
            sizes[label] = max(size, sizes.get(label, 0))
    return math.prod(list(sizes.values()))


def _einsum_labels(args: Args) -> list[list[Any]]:
    if not isinstance(args[0], str):
        return [list(labels) for labels in args[1::2]]
    terms = args[0].replace(" ", "").replace("...", ".").split("->")[0].split(",")
    return [[... if letter == "." else letter for letter in term] for term in terms]


def convolution(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return result.numel() * math.prod(_argument(args, kwargs, 1, "weight").shape[1:])


def transposed_convolution(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return convolution(args, kwargs, _argument(args, kwargs, 0, "input"))


def general_convolution(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    transposed = _argument(args, kwargs, 6, "transposed")
    return (transposed_convolution if transposed else convolution)(args, kwargs, result)


def time_convolution(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    return result.numel() * math.prod(_argument(args, kwargs, 1, "weight").shape[:2])


def attention(args: Args, kwargs: Kwargs, result: Tensor) -> int:
    query, key = _argument(args, kwargs, 0, "query"), _argument(args, kwargs, 1, "key")
    return (query.numel() + result.numel()) * key.size(-2)


def recurrent_layer(args: Args, kwargs: Kwargs, result: Any) -> int:
    # A packed batch's sizes come second, which moves the weights from third place to fourth.
    packed = len(args) > 1 and isinstance(args[1], Tensor) and not args[1].is_floating_point()
    return _rows_times(result[0], _argument(args, kwargs, 3 if packed else 2, "params"))


def recurrent_cell(args: Args, kwargs: Kwargs, result: Any) -> int:
    weights = [_argument(args, kwargs, 2, "w_ih"), _argument(args, kwargs, 3, "w_hh")]
    return _rows_times(_argument(args, kwargs, 0, "input"), weights)


def _argument(args: Args, kwargs: Kwargs, position: int, name: str) -> Any:
    return args[position] if position < len(args) else kwargs[name]


def _rows_times(rows: Tensor, weights: list[Tensor]) -> int:
    """Each weight matrix meets each row once."""
    return math.prod(rows.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)
