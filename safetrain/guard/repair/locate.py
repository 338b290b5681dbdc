"""Finds the operator at which a value left the 16-bit range, and repairs it on the spot."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safetrain.guard.flags import OVERWRITING, RECURRENT, may_overflow, written_by
from safetrain.precision import operators
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.operators import operator_name
from safetrain.precision.scope import call_in_scope, running_place
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import (
    HALF,
    Args,
    Function,
    Kwargs,
    floats_in,
    largest_finite,
    widen_call,
)


@dataclass(frozen=True)
class Site:
    """An operator in a place, and the largest magnitude that it has in fp32."""

    place: str
    operator: str | None = None
    magnitude: float | None = None
    in_backward: bool = False
    error: str | None = None  # What it raises in 16 bits, if it does.


def quoted(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"


class Checker(Observer):
    """Reads each 16-bit result at once. If ``repairs(site)``, one that failed is redone in fp32.

    An operator has overflowed if it gives fewer non-finite values in fp32. That tells it from one
    that only passes on a ``-inf`` mask or a NaN from elsewhere.
    """

    def __init__(self, tree: ModelTree, repairs: Callable[[Site], bool]) -> None:
        self._tree, self._repairs = tree, repairs

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        name = operator_name(func)
        if not may_overflow(mode, func, name, args):
            return proceed(func, args, kwargs)
        if name in RECURRENT and not mode.fp32:
            size = largest_finite(args[:2])  # The input and the state.
            if size > torch.finfo(mode.dtype).max and self.found(name, size, (args, kwargs)):
                return call_in_scope(mode, True, proceed, (func, args, kwargs), {})
        target = args[0] if operators.is_in_place(name) else None
        fresh = args if target is None or name in OVERWRITING else (target.clone(), *args[1:])
        result = refusal = None
        try:
            result = proceed(func, args, kwargs)
        except RuntimeError as error:  # As for a scalar that 16 bits cannot hold.
            if isinstance(error, torch.OutOfMemoryError):
                raise
            refusal = error
        faults = math.inf if refusal else _non_finite_count(written_by(func, name, args, result))
        if not faults:
            return result
        wide_args, wide_kwargs = _in_fp32(fresh, kwargs)
        wide = call_in_scope(mode, True, proceed, (func, wide_args, wide_kwargs), {})
        produced = wide if target is None else wide_args[0]
        if _non_finite_count(floats_in(produced)) < faults and self.found(
            name, largest_finite([produced, wide_args, wide_kwargs]), (args, kwargs), refusal
        ):
            if target is not None and not (target.requires_grad or produced.requires_grad):
                target.data = produced  # Whoever holds the target now holds the fp32 result.
                return None if wide is None else target
            return wide
        if refusal:
            raise refusal
        return result

    def found(self, name: str, size: float, operands: Any, error: Exception | None = None) -> bool:
        place = running_place(self._tree)
        return self._repairs(Site(place, name, size, error=quoted(error) if error else None))


class Finder(Checker):
    """Lists the places that fail, in order. With ``repairs`` one pass finds them all."""

    def __init__(self, tree: ModelTree, *, repairs: bool = True) -> None:
        sites: dict[str, Site] = {}
        super().__init__(tree, lambda site: bool(sites.setdefault(site.place, site)) and repairs)
        self.sites = sites


def _non_finite_count(tensors: list[Tensor]) -> int:
    count = 0
    for tensor in tensors:
        # Detached, or the check would save tensors and confuse activation checkpointing.
        low, high = tensor.detach().aminmax()
        if not math.isfinite(high - low):
            count += int(tensor.detach().isfinite().logical_not().sum())
    return count


def _in_fp32(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    def wide_dtype(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    args, kwargs = widen_call(args, kwargs)
    return tuple(map(wide_dtype, args)), {key: wide_dtype(each) for key, each in kwargs.items()}
