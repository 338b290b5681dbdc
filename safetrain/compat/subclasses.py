"""Tensor subclasses, and the code between an optimizer's hooks."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from safetrain.compat.lookup import function

_FEATURE = 'weights="compact"'
# Has a block treat every subclass as a plain tensor. Function modes still see its calls.
without_subclasses = function("torch._C.DisableTorchFunctionSubclass", _FEATURE)
# From a class and a tensor, a leaf of that class with the same memory.
make_subclass = function("torch.Tensor._make_subclass", _FEATURE)


def is_converting_a_module() -> bool:
    """Whether the caller is ``Module.to``, ``float`` or the like."""
    return _caller() == "Module._apply"


def is_making_a_parameter() -> bool:
    """Whether the caller is ``nn.Parameter``, which wants ``detach`` to keep a subclass."""
    return _caller() == "Parameter.__new__"


def is_comparing() -> bool:
    """Whether the caller is ``torch.testing``, about to compare two tensors."""
    return _caller() == "TensorLikePair._process_inputs"


def is_calling_a_module() -> bool:
    """Whether a module's ``forward``, or one of its hooks, is among the callers."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_qualname != "Module._call_impl":
        frame = frame.f_back
    return frame is not None


def _caller() -> str:
    """The innermost function outside safetrain."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith("safetrain."):
        frame = frame.f_back
    return "" if frame is None else frame.f_code.co_qualname


def intercept_step(kind: type[Optimizer], around: Callable[..., Any]) -> bool:
    """Have ``around(step, optimizer, ...)`` run between the hooks of this class's ``step``.

    Called from a pre-hook, it holds for the step that is running. False if none was found.
    """
    cells = [cell for base in kind.__mro__ for cell in _step_cells(vars(base).get("step"))]
    for cell in cells:
        if getattr(step := cell.cell_contents, "func", None) is not around:
            cell.cell_contents = functools.partial(around, step)
    return bool(cells)


def _step_cells(step: Any) -> list[Any]:
    """Where the functions that run the hooks keep the step that they call."""
    if not inspect.isfunction(step):
        return []
    code, inner = step.__code__, _step_cells(getattr(step, "__wrapped__", None))
    if code.co_qualname.startswith("Optimizer.profile_hook_step.") and "func" in code.co_freevars:
        return [(step.__closure__ or ())[code.co_freevars.index("func")], *inner]
    return inner


def around_module_loading(around: Callable[[nn.Module, dict[str, Any], str], Any]) -> None:
    """Have each module load its own tensors in the block ``around(module, state_dict, prefix)``.

    torch's own hooks would be saved with a model.
    """
    load = function("torch.nn.Module._load_from_state_dict", "resuming a 16-bit model")

    @functools.wraps(load)
    def hooked(module: nn.Module, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        with around(module, state_dict, prefix):
            return load(module, state_dict, prefix, *args, **kwargs)

    setattr(nn.Module, "_load_from_state_dict", hooked)  # noqa: B010


def around_module_conversion(around: Callable[[nn.Module], Any]) -> None:
    """Have ``to``, ``half`` and the like convert each module in the block ``around(module)``."""
    convert = function("torch.nn.Module._apply", "casting a wrapped model")

    @functools.wraps(convert)
    def hooked(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with around(module):
            return convert(module, *args, **kwargs)

    setattr(nn.Module, "_apply", hooked)  # noqa: B010
