"""Wraps each model of a program when it is first called, and takes over its torch.amp."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from safetrain.compact.parameters import expect_compact_models
from safetrain.compat import compiler
from safetrain.errors import ConfigError, SafetrainError
from safetrain.guard.events import logger
from safetrain.guard.history import Counters
from safetrain.guard.locate import quoted
from safetrain.precision import plan
from safetrain.precision.mode import active_mode
from safetrain.precision.tree import ModelTree
from safetrain.scaling.scaler import GradScaler
from safetrain.wrapping import autocasts, outside
from safetrain.wrapping.models import (
    DATA_PARALLEL,
    Settings,
    StandIn,
    adopt,
    is_out_of_reach,
    is_shallow_copy,
    stand_in_of,
)


class Adopted(NamedTuple):
    """What is kept of a model to report on, which does not keep it alive."""

    name: str
    promoted: list[str]
    counters: Counters


class Everywhere:
    def __init__(self, settings: Settings) -> None:
        self.adopted: list[Adopted] = []
        self.unmatched = set(settings.policy.fp32_modules)
        self._refused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._settings = settings._replace(is_explicit=False)

    def install(self) -> None:
        original, consider = nn.Module.__call__, self._consider

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if active_mode() is None:
                if not is_dynamo_compiling():
                    consider(module)
                elif not compiler.is_exporting():
                    compiler.break_graph()
            return original(module, *args, **kwargs)

        setattr(nn.Module, "__call__", compiler.never_compile_alone(call, callees=False))  # noqa: B010
        if self._settings.policy.weights == "compact" and self._settings.policy.dtype != "fp32":
            expect_compact_models()
        setattr(nn.Module, "__reduce_ex__", _reduced_without_stand_in)  # noqa: B010
        outside.install()
        autocasts.take_over()
        for owner, kind in {
            torch: GradScaler,
            torch.amp: GradScaler,
            torch.cuda.amp: CudaGradScaler,
            torch.cpu.amp: CpuGradScaler,
        }.items():
            vars(owner)["GradScaler"] = kind

    @compiler.never_compile_alone
    def _consider(self, module: nn.Module) -> None:
        if stand_in_of(module) is not None or is_shallow_copy(module):
            return
        if isinstance(module, nn.DataParallel):
            if len(module.device_ids) > 1:
                raise ConfigError(DATA_PARALLEL)
            return
        # One whose weights are all in wrapped models, such as `model[:3]`, is the caller's code.
        owners = (each for each in module.modules() if stand_in_of(each) is None)
        is_new = any(True for each in owners for _ in each.parameters(recurse=False))
        if is_new and module not in self._refused and not (is_out_of_reach() or _is_loading_data()):
            try:
                self._adopt(module)
            except SafetrainError:
                raise
            except Exception as error:
                self._refused.update(module.modules())
                name, fault = type(module).__name__, quoted(error)
                logger.warning("safetrain could not guard %s (%s), so it runs in fp32", name, fault)

    def _adopt(self, module: nn.Module) -> None:
        policy, tree = self._settings.policy, ModelTree(module)
        own = [pattern for pattern in policy.fp32_modules if plan.resolve(tree, pattern)]
        self.unmatched.difference_update(own)
        policy = dataclasses.replace(policy, fp32_modules=own)
        wrapper = adopt(module, self._settings._replace(policy=policy))
        name = type(tree.modules[plan.ROOT]).__name__
        self.adopted.append(Adopted(name, wrapper.engine.promoted, wrapper.guard.history.counters))


class CudaGradScaler(GradScaler):
    """``torch.cuda.amp``'s spelling, which takes no device."""

    __init__ = functools.partialmethod(GradScaler.__init__, "cuda")


class CpuGradScaler(GradScaler):
    __init__ = functools.partialmethod(GradScaler.__init__, "cpu")


def _reduced_without_stand_in(module: nn.Module, protocol: Any) -> Any:
    """A copy or a pickle of a model that the script has not wrapped itself is a plain one."""
    reduced: Any = super(nn.Module, module).__reduce_ex__(protocol)
    state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
    found = state.get("forward") if isinstance(state, dict) else None
    if not isinstance(found, StandIn) or found.settings.is_explicit or found.replaced is not None:
        return reduced
    plain = {name: each for name, each in reduced[2].items() if name != "forward"}
    return *reduced[:2], plain, *reduced[3:]


def _is_loading_data() -> bool:
    """Whether a DataLoader without workers is running a transform."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("torch.utils.data"):
        frame = frame.f_back
    return frame is not None
