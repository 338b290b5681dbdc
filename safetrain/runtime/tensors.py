"""Finding and converting the tensors in a call's arguments or a function's result."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from safetrain.compat import autograd, modes

HALF = (torch.float16, torch.bfloat16)
# float64 is left alone everywhere: whoever asked for it meant it.
CASTABLE = (*HALF, torch.float32)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_CONSTANTS = frozenset({int, float, bool, str, type(None)})
# Attention code hides a score with -1e9 or with its dtype's lowest number, plus perhaps a bias.
MASK, _FP16_MASK = -1e9, 0.99 * torch.finfo(torch.float16).min
_device_and_dtype = operator.attrgetter("device", "dtype")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Function = Callable[..., Any]


def widen(tensor: Tensor) -> Tensor:
    if tensor.dtype not in HALF:
        return tensor
    if is_gathered_in_fp16(tensor):
        # The backward of a cast would round its gradient to fp16.
        return tensor + tensor.new_zeros((1,) * tensor.dim(), dtype=torch.float32)
    return tensor.float()


def is_gathered_in_fp16(tensor: Tensor) -> bool:
    """Only FSDP leaves a trainable weight in fp16 during a pass. Its gradient is in fp32."""
    return type(tensor) is Parameter and tensor.dtype is torch.float16 and tensor.requires_grad


def map_call(
    convert: Callable[[Tensor], Tensor], args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    """An operator's arguments with every tensor converted, also those in lists and tuples."""
    args = tuple(_map_operands(convert, args))  # First, as ``tensors_in`` finds them.
    if kwargs:
        kwargs = dict(zip(kwargs, _map_operands(convert, kwargs.values()), strict=True))
    return args, kwargs


def widen_call(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """``map_call(widen, ...)``, which is spared where there is plainly nothing to widen."""
    if kwargs and _may_hold_half(kwargs.values()):
        return map_call(widen, args, kwargs)
    return (tuple(_map_operands(widen, args)) if _may_hold_half(args) else args), kwargs


def _may_hold_half(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            if value.dtype in HALF:
                return True
        elif kind not in _CONSTANTS:
            return True
    return False


def _map_operands(convert: Callable[[Tensor], Tensor], values: Iterable[Any]) -> list[Any]:
    # On the path of most operators, so types are compared before the slower isinstance is asked.
    mapped = []
    for value in values:
        kind = type(value)
        if kind in _CONSTANTS:
            mapped.append(value)
        elif kind is tuple or kind is list:
            mapped.append(kind(_map_operands(convert, value)))
        else:
            mapped.append(convert(value) if isinstance(value, Tensor) else value)
    return mapped


def map_tuples(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Convert a tensor or a tuple's tensors. Lists and dicts stay, as their owner may edit them."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple):
        return _rebuilt(value, [map_tuples(convert, item) for item in value])
    return value


def _rebuilt(sequence: Any, items: list[Any]) -> Any:
    if all(new is old for new, old in zip(items, sequence, strict=True)):
        return sequence
    return type(sequence)(*items) if hasattr(sequence, "_fields") else type(sequence)(items)


def map_tensors(convert: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested tuples, lists, dicts and dataclasses with every tensor converted."""
    if isinstance(value, Tensor):
        return convert(value)
    if isinstance(value, tuple | list):
        return _rebuilt(value, [map_tensors(convert, item) for item in value])
    if isinstance(value, dict):
        mapping = dict(value) if type(value) is dict else copy.copy(value)  # For torch.compile.
        for key, item in value.items():
            mapping[key] = map_tensors(convert, item)
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_tensors(convert, getattr(value, field.name)))
        return record
    return value


def leaves(value: Any) -> Iterator[Any]:
    """What nested tuples, lists, mappings and dataclasses hold.

    torch's pytree would take a subclass or a dataclass that is not registered with it for a leaf.
    """
    if isinstance(value, Tensor) or type(value) in _CONSTANTS:  # Dynamo 2.11 cannot inspect None.
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, Mapping):
        yield from leaves(list(value.values()))
    elif hasattr(type(value), "__dataclass_fields__"):
        yield from leaves([getattr(value, each.name) for each in dataclasses.fields(value)])
    else:
        yield value


def tensors_in(value: Any) -> Iterator[Tensor]:
    return iter([value]) if isinstance(value, Tensor) else filter(_is_tensor, leaves(value))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def is_packed(tensor: Tensor) -> bool:
    """Whether it is a frozen weight that holds codes and scales, as those of torchao do."""
    kind = type(tensor)
    if kind is Tensor or kind is Parameter or tensor.requires_grad:
        return False
    return hasattr(kind, "__tensor_flatten__") and kind.dequantize is not Tensor.dequantize


def is_dense_float(tensor: Tensor) -> bool:
    """Whether a tensor has floating values that can be read here. FSDP frees some storages."""
    dense = tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_meta
    if not (dense and tensor.is_floating_point() and tensor.numel() > 0):
        return False
    readable = autograd.local_shard(tensor) is tensor and tensor.element_size() > 1
    readable = readable and not (is_packed(tensor) or modes.function_transforms_active())
    return readable and tensor.untyped_storage().size() > 0


def is_mask(tensor: Tensor) -> Tensor:
    """The elements that only hide a score, and say nothing of a model's range."""
    return tensor <= (_FP16_MASK if tensor.dtype is torch.float16 else MASK)


def floats_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if is_dense_float(tensor)]


def reals_in(value: Any) -> list[Tensor]:
    """Detached, and with the two parts of each complex tensor."""
    if type(value) is Tensor and value.is_floating_point():
        return [value.detach()] if is_dense_float(value) else []
    found = (each.detach() for each in tensors_in(value))
    return floats_in([torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in found])


def sample(tensor: Tensor, size: int = 257) -> Tensor:
    """About ``size`` of its elements, in fp32. The default gives an error to about a tenth."""
    with modes.without_torch_function():  # So that a subclass's is a plain tensor.
        values = tensor.detach().flatten()
        stride = max(1, values.numel() // size) | 1  # Odd, so as to visit every channel.
        return (values if stride == 1 else values[::stride]).to(torch.float32, copy=True)


def largest_finite(value: Any) -> float:
    sizes = [each.detach().nan_to_num(0, 0, 0).abs().amax() for each in floats_in(value)]
    return max(to_host(sizes), default=0.0)


def to_host(scalars: list[Tensor]) -> list[float]:
    """Scalars of any dtypes and devices, in one transfer."""
    kinds = list(map(_device_and_dtype, scalars))
    with modes.without_autocast():
        if len(set(kinds)) < 2:
            return torch.stack(scalars).tolist() if scalars else []
        # CUDA takes a launch for each tensor of a stack, unless all have one dtype.
        groups = defaultdict(list)
        for index, kind in enumerate(kinds):
            groups[kind].append(index)
        device = next((each for each, _ in groups if each.type != "cpu"), "cpu")
        stacks = [torch.stack([scalars[each] for each in group]) for group in groups.values()]
        values = torch.cat([each.to(device, non_blocking=True) for each in stacks]).tolist()
    return [value for _, value in sorted(zip(chain(*groups.values()), values, strict=True))]
