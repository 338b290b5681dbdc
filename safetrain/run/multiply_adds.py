"""Counts the multiply-adds of code that runs as plain PyTorch, and changes nothing in it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safetrain import emulation
from safetrain.compat import compiler, modes
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, tensors_in

_opened_attention = modes.opened(F.multi_head_attention_forward)


class MultiplyAdds(TorchFunctionMode):
    """``differentiated`` is called with the total, if a backward pass comes through the code."""

    def __init__(self, differentiated: Callable[[int], None] = lambda _: None) -> None:
        super().__init__()
        self.half = self.total = 0
        self._differentiated, self.is_differentiated = differentiated, False

    def run(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        with compiler.eagerly(), self:
            return function(*args, **kwargs)

    @compiler.never_compile_alone
    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return _opened_attention(*args, **kwargs)
        result = func(*args, **kwargs)
        if func in emulation.MATMULS:
            with contextlib.suppress(Exception):  # A call that cannot be counted has still run.
                self._count(func, args, kwargs, result)
        return result

    def _count(self, func: Function, args: Args, kwargs: Kwargs, result: Any) -> None:
        product = next(tensors_in(result), None)
        if type(product) is not Tensor or product.is_nested:  # A library's own kind of matrix.
            return
        count = emulation.flops(func, args, kwargs, result)
        self.total += count
        self.half += count * (product.dtype in HALF)
        if product.requires_grad:
            product.register_hook(self._in_backward)

    def _in_backward(self, gradient: Tensor) -> None:
        self.is_differentiated = True
        self._differentiated(self.total)
