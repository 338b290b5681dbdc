"""FSDP2 modules, whose fp32 shards are the masters and whose gathered weights may be 16-bit.

A promoted module's are gathered whole. The ranks agree on those as each call of the root begins.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from safetrain.compat import distributed, gathers, modes
from safetrain.errors import ConfigError
from safetrain.runtime.ranks import Ranks
from safetrain.runtime.tensors import HALF

_KEY = "_safetrain_casts"
Rule = Callable[[nn.Module, str], bool]  # Of a module and the name of one of its parameters.


@dataclass
class _Unit:
    policy: Any  # The user's.
    hooks: list[Any]
    may_round: Rule = lambda module, name: True
    promoted: Collection[int] = ()  # The ids of modules.
    is_mixed: bool = False  # Whether some of its parameters are gathered whole.
    awaits_backward: bool = False


def take_over_casts(units: Iterable[nn.Module]) -> None:
    """FSDP would round each block's inputs and outputs, outside any place that can be promoted."""
    for unit in units:
        if _KEY not in vars(unit) and distributed.gathered_dtype(unit) in HALF:
            hooks = [
                unit.register_forward_pre_hook(torch.compiler.disable(_agree), prepend=True),
                unit.register_forward_pre_hook(torch.compiler.disable(_set_gradient_dtypes)),
            ]
            vars(unit)[_KEY] = _Unit(distributed.stop_casting_activations(unit), hooks)
            _set_gradient_dtypes(unit, ())  # A call of it may have begun.


def give_casts_back(modules: Iterable[nn.Module]) -> None:
    for module, unit in reversed(_taken(modules)):  # Several may share one policy.
        del vars(module)[_KEY]
        distributed.set_policy(module, unit.policy)
        for hook in unit.hooks:
            hook.remove()
        for each in gathers.parameters_of(module) if unit.is_mixed else ():
            each.gather_in(_usual_dtype(each, unit))


def promote(units: Iterable[nn.Module], modules: Collection[int]) -> None:
    """From the root's next call on, gather the masters of the modules that have these ids."""
    for _, unit in _taken(units):
        unit.promoted = modules


def round_only(units: Iterable[nn.Module], rule: Rule) -> None:
    for _, unit in _taken(units):
        unit.may_round = rule


@contextlib.contextmanager
def all_whole(units: Iterable[nn.Module]) -> Iterator[None]:
    """For a call of the root whose code runs outside any pass."""
    with contextlib.ExitStack() as rules:
        for module, unit in _taken(units):
            rules.callback(round_only, [module], unit.may_round)
            unit.may_round = lambda module, name: False
        yield


def require_wide_shards(units: Iterable[nn.Module]) -> None:
    shards = (each.shard for unit in units for each in gathers.parameters_of(unit))
    if any(each.requires_grad and each.dtype in HALF for each in shards):
        raise ConfigError(
            "fully_shard was given 16-bit weights to train, which would lose small updates; "
            "call model.float() before it, and gather in 16 bits with "
            "mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16)"
        )


def _taken(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, _Unit]]:
    return [(each, vars(each)[_KEY]) for each in modules if _KEY in vars(each)]


def _agree(root: nn.Module, args: Any) -> None:
    """Under ``wrap`` each rank promotes by itself, and all must gather the same bytes."""
    with modes.without_torch_function():
        if not gathers.is_root(root):
            return
        own = vars(root)[_KEY]
        is_busy = own.awaits_backward and gathers.has_run_since_backward(root)
        own.awaits_backward = is_busy or torch.is_grad_enabled()
        by_group = defaultdict(list)
        for module, unit in _taken(root.modules()):
            for each in gathers.parameters_of(module):
                by_group[each.process_group].append((each, unit))
        for group, listed in by_group.items():
            waits = is_busy or any(each.holds_a_gradient() for each, _ in listed)
            any_waits, *whole = Ranks(group).largest(waits, *(_is_whole(*x) for x in listed))
            if not any_waits:
                _gather_whole(listed, whole)


def _is_whole(parameter: gathers.Gathered, unit: _Unit) -> bool:
    owners = parameter.owners
    return any(id(x) in unit.promoted or not unit.may_round(x, name) for x, name in owners)


def _gather_whole(listed: list[tuple[gathers.Gathered, _Unit]], whole: list[int]) -> None:
    for _, unit in listed:
        unit.is_mixed = False
    for (each, unit), is_whole in zip(listed, whole, strict=True):
        unit.is_mixed |= bool(is_whole)
        dtype = each.shard.dtype if is_whole else _usual_dtype(each, unit)
        if dtype is not each.dtype:
            each.gather_in(dtype)


def _usual_dtype(parameter: gathers.Gathered, unit: _Unit) -> torch.dtype:
    shard = parameter.shard
    return unit.policy.param_dtype if shard.is_floating_point() else shard.dtype


def _set_gradient_dtypes(module: nn.Module, args: Any) -> None:
    """FSDP wants one for each unit, and fp16 is too small. It has gathered by now."""
    unit = vars(module)[_KEY]
    gathered, reduced = unit.policy.param_dtype, unit.policy.reduce_dtype
    is_wide = gathered is torch.float16 or (unit.is_mixed and reduced is torch.float32)
    dtype = torch.float32 if is_wide else gathered
    with modes.without_torch_function():
        for each in gathers.parameters_of(module):
            if each.copy is not None and each.copy.requires_grad and each.copy.grad is None:
                each.copy.grad_dtype = dtype
