"""bf16 tensors on which every operator works as on their fp32 masters.

Views and copies are compact again. Any other operator is given the masters, and what it writes to
them is stored. So an average of the weights, or an edit to them, keeps what fp32 would keep.
A result of a weight's size is in fp32 and still of this class, so a cast back can keep its bits.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compact import bits, copies, traced
from safetrain.compact.masters import Compact, as_compact, has_low_bits, untouched
from safetrain.compact.operators import has_plain_half, rearranged
from safetrain.compact.posing import read_gradient
from safetrain.compact.rules import kind_when_traced, only_reads, rule_for
from safetrain.compat import compiler, subclasses
from safetrain.compat.subclasses import without_subclasses
from safetrain.runtime.tensors import HALF, Args, Function, Kwargs, map_call, tensors_in, widen


class _Comparable(type(nn.Parameter)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        """``assert_close`` refuses two tensors unless one is an instance of the other's class."""
        is_compared = isinstance(instance, Tensor) and subclasses.is_comparing()
        return is_compared or issubclass(type(instance), cls)


class CompactTensor(Compact, metaclass=_Comparable):
    @classmethod
    @compiler.never_compile_alone
    def __torch_function__(
        cls, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs or {})
        return rule_for(func)(func, args, kwargs or {})

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """A parametrization that is removed sets its fp32 result. torch asks no subclass here."""
        with without_subclasses():
            if self.dtype in HALF and [getattr(x, "dtype", None) for x in args] == [torch.float32]:
                args = (bits.narrowed(args[0], self.dtype),)
            return super().set_(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = rearranged(Tensor.clone, (self.data,), {})
        with without_subclasses():
            return subclasses.make_subclass(type(self), copy, self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A plain tensor, so that ``torch.load`` needs no safetrain, with one more attribute."""
        with without_subclasses():
            plain = self.detach().requires_grad_(self.requires_grad)
            if isinstance(self, nn.Parameter):
                plain = nn.Parameter(plain, self.requires_grad)
            low = bits.low_of(self)
        vars(plain).update(vars(self), **({} if low is None else {bits.LOW: low}))
        return plain.__reduce_ex__(protocol)


class CompactParameter(CompactTensor, nn.Parameter):  # type: ignore[metaclass]
    pass


class CopiedTensor(CompactTensor):  # type: ignore[metaclass]
    """A copy of a weight. It may belong to an unguarded model, whose forward reads 16 bits."""

    @classmethod
    @compiler.never_compile_alone
    def __torch_function__(
        cls, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_read = "out" not in kwargs and only_reads(func)
        is_read = is_read and all(each not in (CompactTensor, CompactParameter) for each in types)
        if torch.compiler.is_dynamo_compiling():
            return (untouched if is_read else _traced)(func, args, kwargs)
        if is_read and subclasses.is_calling_a_module():
            return untouched(func, args, kwargs)
        result = rule_for(func)(func, args, kwargs)
        if rule_for(func) is read_gradient and result is not None:
            _release(args[0])
        return result


class CopiedParameter(CopiedTensor, nn.Parameter):  # type: ignore[metaclass]
    pass


def _release(copy: Tensor) -> None:
    """One that has a gradient is no average. An optimizer reads that before it edits anything."""
    with without_subclasses():
        if bits.low_of(copy) is None:
            copy.__class__ = nn.Parameter if isinstance(copy, nn.Parameter) else Tensor


COMPACT = (CompactTensor, CompactParameter, CopiedTensor, CopiedParameter)
# Tensors whose memory is their own, unlike that of a subclass that wraps others.
ORDINARY = (Tensor, nn.Parameter, *COMPACT)
Compact.default = CompactTensor
copies.CLASSES.update({Tensor: CopiedTensor, nn.Parameter: CopiedParameter})


def _unpickle(tensor: Tensor, low: Tensor) -> None:
    """As a mere attribute, a file's low bits would not follow the tensor through a cast."""
    with without_subclasses():
        if tensor.dtype in HALF and tensor.shape == low.shape:
            bits.make_room(tensor).copy_(low)
            copies.convert(tensor)


setattr(Tensor, bits.LOW, property(fset=_unpickle))


def with_all_bits(tensor: Tensor) -> Tensor:
    """For a file that holds only plain tensors: the master, if ``tensor`` has low bits."""
    return tensor.float() if has_low_bits(tensor) else tensor


def with_low_bits(tensor: Tensor) -> Tensor:
    """A tensor that has just been set on some storage, as a compact one if that has low bits."""
    return tensor if bits.low_of(tensor) is None else as_compact(tensor)


def _traced(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A graph can read masters. A view or a write has to be made outside it."""
    kind = kind_when_traced(func)
    if kind == "untouched":
        return untouched(func, args, kwargs)
    if kind == "other" or "out" in kwargs or kwargs.get("max_norm") or kwargs.get("inplace"):
        compiler.break_graph()
    operands = tensors_in((args, kwargs))
    if any(type(each) in (CompactTensor, CopiedTensor) for each in operands):
        compiler.break_graph()  # torch's check of a new graph takes no subclass but a parameter.
    if kind == "like others" and has_plain_half(args, kwargs):
        return untouched(func, args, kwargs)
    with without_subclasses():
        args, kwargs = map_call(_traced_master, args, kwargs)
        return func(*args, **kwargs)


def _traced_master(tensor: Tensor) -> Tensor:
    is_narrow = isinstance(tensor, Compact) and tensor.dtype in HALF
    return traced.master(tensor) if is_narrow else widen(tensor)
