"""The stack of function modes, and what switches torch's own interception off."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from safetrain.compat.lookup import function

_FEATURE = "the operator table"
_count = function("torch._C._len_torch_function_stack", _FEATURE)
_mode_at = function("torch._C._get_function_stack_at", _FEATURE)
_transforms_active = function("torch._C._are_functorch_transforms_active", _FEATURE)
pop = function("torch._C._pop_torch_function_stack", _FEATURE)
push = function("torch._C._push_on_torch_function_stack", _FEATURE)
# Turns autocast off on every device, at a tenth of the cost of ``torch.autocast``.
without_autocast = function("torch._C._DisableAutocast", _FEATURE)
# Hides a block's calls from every function mode.
without_torch_function = function("torch._C.DisableTorchFunction", _FEATURE)
# Whether modes and tensor subclasses see calls at all.
interception = function("torch._C._get_torch_function_state", _FEATURE)
set_interception = function("torch._C._set_torch_function_state", _FEATURE)


def function_transforms_active() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is running."""
    return _transforms_active() or torch.autograd.forward_ad._current_level >= 0


def stack() -> list[TorchFunctionMode]:
    """This thread's function modes, outermost first."""
    return list(map(_mode_at, range(_count())))


def innermost() -> TorchFunctionMode | None:
    count = _count()
    return _mode_at(count - 1) if count else None


def set_stack(modes: list[TorchFunctionMode]) -> None:
    for _ in range(_count()):
        pop()
    for mode in modes:
        push(mode)


def opened(original: Callable[..., Any]) -> Callable[..., Any]:
    """A twin of one of torch's Python functions that does not hand itself to a function mode.

    A mode is off inside a function that it intercepts. Through the twin it sees the inner calls.
    """
    namespace = {**original.__globals__, "has_torch_function": _never}
    twin = types.FunctionType(
        original.__code__, namespace, original.__name__, original.__defaults__, original.__closure__
    )
    twin.__kwdefaults__ = original.__kwdefaults__
    return twin


def decorating_autocast(function: Any) -> torch.dtype | None:
    """The dtype of an enabled ``torch.autocast`` among a function's decorators."""
    while (inner := getattr(function, "__wrapped__", None)) is not None:
        if getattr(getattr(function, "__code__", None), "co_name", "") == "decorate_autocast":
            for cell in function.__closure__:
                if isinstance(block := cell.cell_contents, torch.autocast) and block._enabled:
                    return block.fast_dtype
        function = inner
    return None


def _never(arguments: object) -> bool:
    return False
