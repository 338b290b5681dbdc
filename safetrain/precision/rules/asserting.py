"""Rules that keep an overflow from the kernels that assert, after which CUDA is unusable.

They change only an operand that would have made its kernel fail, and then raise an alarm, so that
the pass is not accepted. Nothing here waits for the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from safetrain.precision import operators
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.rules.calls import can_signal
from safetrain.precision.rules.pure import arithmetic, wide
from safetrain.runtime.tensors import Args, Function, Kwargs

# Makes an index lie from a lowest value up to a size. It may also have one other value.
Bound = Callable[..., Any]

# ---- Probabilities, rates and deviations


def probabilities(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    shield = _weights if func.__name__ == "multinomial" else finite
    given = [each if func is torch.normal else shield(mode, each) for each in args[:1]]
    given += [shield(mode, each) for each in args[1:2]]
    options = {key: shield(mode, each) if key in _GIVEN else each for key, each in kwargs.items()}
    return wide(mode, func, (*given, *args[2:]), options)


_GIVEN = {"input", "target", "p", "std"}  # Not a normal's mean, which may be anything.


def finite(mode: PrecisionMode, value: Any) -> Any:
    if not can_signal(mode, value):
        return value
    mode.signals.alarms.append(value.detach().sum(dtype=torch.float32).abs())
    return value.nan_to_num(0.5, 0.5, 0.5)


def _weights(mode: PrecisionMode, value: Any) -> Any:
    """A row may also have underflowed to zeros."""
    if not can_signal(mode, value):
        return value
    sizes = value.detach().sum(-1, keepdim=True, dtype=torch.float32).log().abs()
    mode.signals.alarms.append(sizes.sum())
    return torch.where(sizes < math.inf, value, 1)


# ---- Where a float becomes an integer


def suspect(mode: PrecisionMode, value: Any, *, flags: bool = True) -> None:
    """Integers are being made of ``value``. From here on, the pass's indices are bounded.

    The integers themselves stay: code may well make one of an inf and then mask it.
    """
    if not can_signal(mode, value):
        return
    total, suspects = value.detach().sum(dtype=torch.float32), mode.notes.suspects
    if flags:
        mode.signals.overflow_flags.append(total)
    if not suspects:  # Other passes do not pay for a rule on every `x[i]`.
        mode.rules = mode.setup.rules | dict.fromkeys(_INDEXED, _indexing)
    suspects[total.device] = total + suspects[total.device] if total.device in suspects else total


def hiding(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """Code that tests for NaN, or replaces it, would turn an overflow into a finite result."""
    if args and can_signal(mode, args[0]):
        mode.signals.overflow_flags.append(args[0].detach().amax())  # -inf may be a mask.
    return (
        wide(mode, func, args, kwargs) if "nan_to_num" in func.__name__ else func(*args, **kwargs)
    )


def binning(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    position = int(func is torch.searchsorted)
    suspect(mode, args[position] if len(args) > position else kwargs.get("input"))
    return wide(mode, func, args, kwargs)


def ordering(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``(x >= edges).sum(-1) - 1`` is a bin's index, and -1 for a NaN."""
    for each in args[:2]:
        if isinstance(each, Tensor) and each.ndim:
            suspect(mode, each, flags=False)
    return arithmetic(mode, func, args, kwargs)


# ---- Where an integer becomes an index


def _indexing(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    rule = mode.setup.rules.get(func)
    if not (func is Tensor.__getitem__ and type(args[1]) in (int, slice)):
        args, kwargs = _bounded(mode, func, args, kwargs)
    return func(*args, **kwargs) if rule is None else rule(mode, func, args, kwargs)


def _bounded(
    mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    def bound(index: Any, size: int, lowest: int = 0, also: int | None = None) -> Any:
        if type(index) is not Tensor or index.dtype not in (torch.int64, torch.int32) or not size:
            return index
        total = mode.notes.suspects.get(index.device)
        if total is None or not can_signal(mode, total):
            return index
        # While every float was finite, a bad index is the user's own, and has to fail as it is.
        bad = (index.clamp(lowest, size - 1) != index) & ~(total.abs() < math.inf)
        bad = bad if also is None else bad & (index != also)
        mode.signals.alarms.append(torch.where(bad.any(), math.nan, 0.0))
        return index.masked_fill(bad, 0)

    names, position, bounded = _INDEXED[func]
    given = dict(zip(names, args, strict=False)) | kwargs
    if position < len(args):
        args = (*args[:position], bounded(bound, given), *args[position + 1 :])
    elif names[position] in kwargs:
        kwargs = {**kwargs, names[position]: bounded(bound, given)}
    return args, kwargs


def _along(bound: Bound, given: Kwargs) -> Any:
    source = given["input"]
    return bound(given["index"], source.size(given["dim"]) if source.dim() else 1)


def _taken(bound: Bound, given: Kwargs) -> Any:
    source, dim = given["input"], given.get("dim")
    size = source.numel() if dim is None else source.size(dim)
    return bound(given.get("index", given.get("indices")), size, -size)


def _row(bound: Bound, given: Kwargs) -> Any:
    return bound(given["input"], len(given["weight"]))


def _hot(bound: Bound, given: Kwargs) -> Any:
    classes = given.get("num_classes", -1)
    return bound(given["input"], classes if classes > 0 else 2**31)


def _label(bound: Bound, given: Kwargs) -> Any:
    classes = given["input"].size(min(1, given["input"].dim() - 1))
    return bound(given["target"], classes, also=given.get("ignore_index"))


def _subscripts(bound: Bound, given: Kwargs) -> Any:
    key = given["indices"]
    parts = list(key) if isinstance(key, tuple | list) else [key]
    if not any(isinstance(part, Tensor) for part in parts):
        return key
    sizes, dim = given["input"].shape, 0
    for position, part in enumerate(parts):
        if part is ...:
            dim = len(sizes) - sum(map(_dimensions, parts[position + 1 :]))
        elif 0 <= dim < len(sizes):
            parts[position] = bound(part, sizes[dim], -sizes[dim])
        dim += _dimensions(part)
    return type(key)(parts) if type(key) in (tuple, list) else key if parts[1:] else parts[0]


def _dimensions(part: Any) -> int:
    """How many dimensions a subscript uses up."""
    if part is None or part is ... or isinstance(part, bool):
        return 0
    is_mask = getattr(part, "dtype", None) in (torch.bool, torch.uint8, bool)
    return part.ndim if is_mask else 1


_ALONG = """
    gather index_select scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_
    index_add index_add_ index_copy index_copy_ index_fill index_fill_ index_reduce index_reduce_
"""
# For each function: the names of its first arguments, the index's position, and its bounds.
_INDEXED: dict[Function, tuple[list[str], int, Callable[[Bound, Kwargs], Any]]] = {
    **{
        function: (arguments.split(), position, bounded)
        for names, arguments, position, bounded in (
            (_ALONG, "input dim index", 2, _along),
            ("take put put_", "input index", 1, _taken),
            ("take_along_dim", "input indices dim", 1, _taken),
            ("one_hot", "input num_classes", 0, _hot),
            ("cross_entropy nll_loss", "input target", 1, _label),
            ("__getitem__ __setitem__ index_put index_put_", "input indices", 1, _subscripts),
        )
        for name in names.split()
        for function in operators.spellings(name)
    },
    **dict.fromkeys((F.embedding, F.embedding_bag), (["input", "weight"], 0, _row)),
}
