"""Builds and evaluates ``torch.distributions`` objects in fp32, with no edit to the model.

A function mode sees operators, not the objects that call them, so the methods of every
distribution class are wrapped, once. Outside a precision mode a wrapper only calls its method.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch.distributions import Distribution, TransformedDistribution
from torch.distributions.utils import lazy_property

from safetrain.precision import torch_private
from safetrain.precision.casting import Function, widen_call
from safetrain.precision.mode import PrecisionMode, active_mode
from safetrain.precision.scope import scope

# These compute nothing, and validation calls them often.
_BOOKKEEPING = {"batch_shape", "event_shape", "param_shape", "arg_constraints", "support"}


@functools.cache
def install() -> None:
    """Wrap the distribution classes that exist, and those that are defined later."""
    pending: list[type] = [Distribution]
    seen: set[type] = set()
    while pending:
        subclasses: list[type] = pending.pop().__subclasses__()
        for subclass in set(subclasses) - seen:
            seen.add(subclass)
            pending.append(subclass)
            _wrap_class(subclass)

    def __init_subclass__(cls: Any, **options: Any) -> None:
        super(Distribution, cls).__init_subclass__(**options)
        _wrap_class(cls)

    setattr(Distribution, "__init_subclass__", classmethod(__init_subclass__))  # noqa: B010
    torch_private.wrap_divergences(functools.partial(_in_fp32, self_contained=False))


def _wrap_class(cls: type) -> None:
    # torch's own classes touch only their arguments; a transform or a user's class may hold more.
    own = cls.__module__.startswith("torch.") and not issubclass(cls, TransformedDistribution)
    for name, member in list(vars(cls).items()):
        if name in _BOOKKEEPING or (name.startswith("_") and name != "__init__"):
            continue
        if inspect.isfunction(member):
            setattr(cls, name, _in_fp32(member, self_contained=own))
        elif type(member) is property and member.fget is not None:
            setattr(cls, name, member.getter(_in_fp32(member.fget, self_contained=own)))
        elif isinstance(member, lazy_property):
            member.wrapped = _in_fp32(member.wrapped, self_contained=own)


def _in_fp32(method: Function, *, self_contained: bool) -> Function:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        mode = active_mode()
        if mode is None or not mode.setup.fp32_distributions:
            return method(*args, **kwargs)
        if self_contained and _may_leave(mode, args[0]):
            torch_private.pop_function_mode()
            try:
                with torch_private.without_autocast():
                    args, kwargs = widen_call(args, kwargs)
                    return method(*args, **kwargs)
            finally:
                torch_private.push_function_mode(mode)
        args, kwargs = widen_call(args, kwargs)
        enabled = torch.is_autocast_enabled(mode.device)
        with scope(mode.device, mode.dtype, enabled=enabled, fp32=True):
            return method(*args, **kwargs)

    return wrapper


def _may_leave(mode: PrecisionMode, distribution: Distribution) -> bool:
    """Whether a method may run without the mode, which saves most of its host time.

    Without validation it may not: the mode has to keep a NaN from the sampling kernels.
    """
    if torch.compiler.is_dynamo_compiling() or mode.inspects:
        return False
    return torch_private.validates(distribution) and torch_private.innermost_function_mode() is mode
