"""What a module keeps in its private attributes."""

import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from safetrain.compat.lookup import require

# From a module's attributes: its dicts of children, of parameters and of buffers.
members = operator.itemgetter("_modules", "_parameters", "_buffers")
# And those of the hooks that its call runs.
forward_hooks = operator.itemgetter("_forward_pre_hooks", "_forward_hooks")
# And all that may run in a pass.
all_hooks = operator.itemgetter(
    "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
)
# The dicts that say how each forward hook is to be called.
hook_settings = operator.itemgetter(
    "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"
)
# From a module: those that its `state_dict` and `load_state_dict` run.
state_hooks = operator.attrgetter("_state_dict_hooks", "_load_state_dict_pre_hooks")
own_parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
# From a convolution: its forward, as a function of the input, the weight and the bias.
convolution = operator.attrgetter("_conv_forward")
# The attributes that every module has.
BOOKKEEPING = frozenset(vars(nn.Module()))
# Those of them that no code binds to another object in order to change what a call computes.
CONSTANT = frozenset(
    name for name in BOOKKEEPING if "state_dict" in name or "hooks_" in name or "_is_full" in name
) | {"_non_persistent_buffers_set"}
# The name of the frame in which a module is called.
CALL = "_call_impl"
_GLOBALS = vars(nn.modules.module)


def being_called(frame: types.FrameType) -> Any:
    """The module whose ``forward`` this frame is calling, if it is the frame of a module's call."""
    own = frame.f_globals is _GLOBALS and frame.f_code.co_name in (CALL, "inner")
    return frame.f_locals["self"] if own else None


def attributes(module: nn.Module) -> dict[str, Any]:
    """The dict that has its ``members``. A traced module keeps them in another module."""
    return vars(vars(module).get("_actual_script_module", module))


def parametrization_caches() -> list[Any]:
    """The dict in which an open ``parametrize.cached()`` keeps weights."""
    return [parametrize._cache] if parametrize._cache_enabled else []


def is_parametrizing() -> bool:
    """Whether a parametrization is computing a weight for the caller."""
    frame, own = inspect.currentframe(), vars(parametrize)
    while frame is not None and frame.f_globals is not own:
        frame = frame.f_back
    return frame is not None


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_lazy(attributes: dict[str, Any]) -> bool:
    """Whether these are the attributes of a lazy module before its first call."""
    return "_initialize_hook" in attributes


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def wrap_backward_hooks(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Pass each backward hook through ``wrap`` when a module's call puts it on the graph."""
    owner = f"{nn.Module.__module__}.Module"
    hooks = require(f"{owner}._get_backward_hooks", "backward hooks")
    pre_hooks = require(f"{owner}._get_backward_pre_hooks", "backward hooks")

    def wrapped_hooks(module: nn.Module) -> tuple[list[Any], list[Any]]:
        full, others = hooks(module)
        return [wrap(each) for each in full], [wrap(each) for each in others]

    def wrapped_pre_hooks(module: nn.Module) -> list[Any]:
        return [wrap(each) for each in pre_hooks(module)]

    setattr(nn.Module, "_get_backward_hooks", wrapped_hooks)  # noqa: B010
    setattr(nn.Module, "_get_backward_pre_hooks", wrapped_pre_hooks)  # noqa: B010
