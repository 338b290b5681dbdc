"""Rules for the operators of ``torch.ops``, of which only a schema is known.

Such an operator gets its operands as they are. If it refuses them, it is offered other dtypes,
and the first that it accepts are remembered for calls with the same dtypes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safetrain.compat import operators
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import asks_for_fp32, count, is_on, plainly
from safetrain.runtime.tensors import (
    CASTABLE,
    HALF,
    Args,
    Function,
    Kwargs,
    map_call,
    map_tensors,
    tensors_in,
    widen,
)

_REFUSALS = (RuntimeError, TypeError, ValueError, AssertionError)
_COLLECTIVES = ("c10d.", "c10d_functional.", "_c10d_functional", "_dtensor.")
_MOVE_DATA = ("fsdp.", *_COLLECTIVES)  # Between ranks. They compute nothing.


class _Offer(NamedTuple):
    dtype: torch.dtype | None  # None for the operands as they are.
    # Only those with as many dimensions as the first: statistics and gains may have to be fp32.
    alike: bool = False


_AS_THEY_ARE = _Offer(None)
_accepted: dict[tuple[Any, ...], _Offer] = {}


def registered_in_fp32(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    _noted_targets(mode, func, args, kwargs)
    _note_collective(mode, func)
    return func(*args, **kwargs)


def registered(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    targets = _noted_targets(mode, func, args, kwargs)
    _note_collective(mode, func)
    floats = [each for each in tensors_in((args, tuple(kwargs.values()))) if each.dtype in CASTABLE]
    if not floats or str(func).startswith(_MOVE_DATA):
        return func(*args, **kwargs)
    narrows = is_on(mode.device) and not asks_for_fp32(mode)

    def call(offer: _Offer) -> Any:
        operands, options, copies = args, kwargs, {}
        if offer.dtype is not None:
            chosen = (each for each in floats if not offer.alike or each.dim() == floats[0].dim())
            copies = {id(each): each.to(offer.dtype) for each in chosen}
            operands, options = map_call(lambda each: copies.get(id(each), each), args, kwargs)
        if narrows and not copies:  # The operator's own autocast rule, if it has one, applies.
            return func(*operands, **options)
        result = plainly(mode, func, operands, options)
        for target in targets:
            if (copy := copies.get(id(target), target)) is not target:
                target.copy_(copy)
                result = target if result is copy else result
        return map_tensors(widen, result) if copies and mode.fp32 and not targets else result

    key = func, mode.dtype, narrows, floats[0].is_cpu, *[each.dtype for each in floats]
    if key in _accepted:
        result = call(_accepted[key])
    else:
        _accepted[key], result = _first_accepted(call, _offers(mode, floats, narrows), targets)
    count(mode, func, args, kwargs, result)
    return result


def _offers(mode: PrecisionMode, floats: list[Tensor], narrows: bool) -> list[_Offer]:
    """The least lossy first. fp32 code has neither a loss scale nor small values, hence bf16."""
    present = [each.dtype for each in floats if each.dtype in HALF][:1]
    halves = present or ([mode.dtype] if narrows else [torch.bfloat16, torch.float16])
    wide = [_Offer(torch.float32)] if present else []
    return [_AS_THEY_ARE, *wide, *(_Offer(d, alike) for d in halves for alike in (True, False))]


def _first_accepted(
    call: Function, offers: list[_Offer], targets: list[Tensor]
) -> tuple[_Offer, Any]:
    """An error that no dtype cures is the user's own, and is raised as it first came."""
    errors, before = [], [target.detach().clone() for target in targets]
    for offer in offers:
        try:
            return offer, call(offer)
        except torch.OutOfMemoryError:
            raise
        except _REFUSALS as error:
            errors.append(error)
        try:
            for target, values in zip(targets, before, strict=True):
                target.data.copy_(values)
        except RuntimeError:  # The kernel has asserted, or resized its target.
            break
    raise errors[0]


def _note_collective(mode: PrecisionMode, func: Function) -> None:
    if mode.hooks["before_collective"] and str(func).startswith(_COLLECTIVES):
        for hook in mode.hooks["before_collective"]:
            hook()


def _noted_targets(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    if not (written := operators.written_arguments(func)):
        return []
    given = dict(enumerate(args)) | kwargs
    targets = list(tensors_in([given.get(key) for key in written]))
    for target in targets:
        mode.note_write(target)
    return targets
