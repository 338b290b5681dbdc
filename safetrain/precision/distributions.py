"""Builds and evaluates ``torch.distributions`` objects in fp32, with no edit to the model.

A function mode sees operators, not the objects that call them. So ``Distribution.__new__`` is
defined, once, and wraps the methods of a class when a pass first builds one of its objects.
Outside a pass a wrapper only calls its method.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any

import torch
from torch.distributions import Distribution, TransformedDistribution
from torch.distributions.utils import lazy_property

from safetrain.compat import compiler, distributions, modes
from safetrain.precision.mode import PrecisionMode, active_mode, without
from safetrain.precision.scope import call_in_scope
from safetrain.runtime.tensors import Function, widen_call

# These compute nothing, and validation calls them often.
_BOOKKEEPING = {"batch_shape", "event_shape", "param_shape", "arg_constraints", "support"}
_wrapped: weakref.WeakSet[type] = weakref.WeakSet([Distribution])


@functools.cache
def install() -> None:
    def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
        if active_mode() is not None:
            _wrap_with_bases(cls)
        return object.__new__(cls)

    setattr(Distribution, "__new__", staticmethod(__new__))  # noqa: B010
    distributions.wrap_divergences(functools.partial(_in_fp32, self_contained=False))


@compiler.constant_when_compiled
def _wrap_with_bases(cls: type) -> bool:
    for each in () if cls in _wrapped else cls.__mro__:
        if issubclass(each, Distribution) and each not in _wrapped:
            _wrapped.add(each)
            _wrap_class(each)
    return True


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
            with without(mode), modes.without_autocast():
                args, kwargs = widen_call(args, kwargs)
                return method(*args, **kwargs)
        return call_in_scope(mode, True, method, *widen_call(args, kwargs))

    return wrapper


def _may_leave(mode: PrecisionMode, distribution: Distribution) -> bool:
    """Whether a method may run without the mode, which saves most of its host time.

    Without validation it may not: the mode has to keep a NaN from the sampling kernels.
    """
    if torch.compiler.is_dynamo_compiling() or mode.inspects:
        return False
    return distributions.validates(distribution)
