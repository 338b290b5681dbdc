"""bf16 tensors on which every operator works as on their fp32 masters.

Views and copies are compact again. Any other operator is given the masters, and what it writes to
them is stored. So an average of the weights, or an edit to them, keeps what fp32 would keep.
A result of a weight's size is in fp32 and still of this class, so a cast back keeps its bits too.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from safetrain import emulation
from safetrain.compact import bits, callers, copies, pending, saving, traced
from safetrain.compact.masters import (
    Compact,
    Masters,
    has_master,
    is_compact,
    is_plain_half,
)
from safetrain.compat import autograd, compiler, modes, subclasses
from safetrain.compat.subclasses import without_subclasses
from safetrain.errors import ConfigError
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

Rule = Callable[[Function, Args, Kwargs], Any]
_BF16 = torch.bfloat16
# The name of the optimizer to which compact weights and their gradients claim to be fp32.
_stepping: ContextVar[str | None] = ContextVar("stepping", default=None)
_CASTS = ("to", "type", "bfloat16")


class CompactTensor(Compact):
    @classmethod
    @compiler.never_compile_alone
    def __torch_function__(
        cls, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _traced(func, args, kwargs or {})
        return _rule(func)(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = _rearranged(Tensor.clone, (self.data,), {})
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


class CompactParameter(CompactTensor, nn.Parameter):
    pass


class CopiedTensor(CompactTensor):
    """A copy of a weight. It may belong to an unguarded model, whose forward reads 16 bits."""

    @classmethod
    @compiler.never_compile_alone
    def __torch_function__(
        cls, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_read = "out" not in kwargs and _only_reads(func)
        is_read = is_read and all(each not in (CompactTensor, CompactParameter) for each in types)
        if torch.compiler.is_dynamo_compiling():
            return (_untouched if is_read else _traced)(func, args, kwargs)
        if is_read and subclasses.is_calling_a_module():
            return _untouched(func, args, kwargs)
        result = _rule(func)(func, args, kwargs)
        if _rule(func) is _gradient and result is not None:
            _release(args[0])
        return result


class CopiedParameter(CopiedTensor, nn.Parameter):
    pass


def _release(copy: Tensor) -> None:
    """One that has a gradient is no average. An optimizer reads that before it edits anything."""
    with without_subclasses():
        if bits.low_of(copy) is None:
            copy.__class__ = nn.Parameter if isinstance(copy, nn.Parameter) else Tensor


COMPACT = (CompactTensor, CompactParameter, CopiedTensor, CopiedParameter)
# Tensors whose memory is their own, unlike that of a subclass that wraps others.
ORDINARY = (Tensor, nn.Parameter, *COMPACT)
copies.CLASSES.update({Tensor: CopiedTensor, nn.Parameter: CopiedParameter})


@contextlib.contextmanager
def posing_as_fp32(optimizer: str | None) -> Iterator[None]:
    """For an optimizer's code, which takes its state's dtype and its eps from the weight's."""
    token = _stepping.set(optimizer)
    try:
        yield
    finally:
        _stepping.reset(token)


def with_all_bits(tensor: Tensor) -> Tensor:
    """For a file that holds only plain tensors: the master, if ``tensor`` has low bits."""
    with without_subclasses():
        has_bits = is_compact(tensor) and bits.low_of(tensor) is not None
    return tensor.float() if has_bits else tensor


def with_low_bits(tensor: Tensor) -> Tensor:
    """A tensor that has just been set on some storage, as a compact one if that has low bits."""
    return tensor if bits.low_of(tensor) is None else _as_compact(tensor)


def _as_compact(tensor: Tensor) -> Tensor:
    if type(tensor) is Tensor and tensor.dtype in CASTABLE and tensor.layout is torch.strided:
        tensor.__class__ = CompactTensor
    return tensor


# ---- Rules


def _untouched(func: Function, args: Args, kwargs: Kwargs) -> Any:
    with without_subclasses():
        return func(*args, **kwargs)


def _viewed(func: Function, args: Args, kwargs: Kwargs) -> Any:
    with without_subclasses():
        result = func(*args, **kwargs)
        is_others = bool(args) and not isinstance(args[0], CompactTensor)  # `x.view_as(weight)`
        is_others = is_others or not ((args and is_compact(args[0])) or _is_the_users())
        return result if is_others else map_tensors(_as_compact, result)


def _detached(func: Function, args: Args, kwargs: Kwargs) -> Any:
    result = _viewed(func, args, kwargs)
    if subclasses.is_making_a_parameter():
        result.__class__ = type(args[0])
    return result


def _rearranged(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """It moves values without changing them. If it copies them, the low bits go the same way."""
    with without_subclasses():
        if (
            not (args and is_compact(source := args[0]))
            or (result := func(*args, **kwargs)).dtype is not source.dtype
        ):
            result = None
        elif autograd.storage_id(result) == autograd.storage_id(source):
            return _as_compact(result)
        elif (low := bits.low_of(source)) is not None:
            moved = func(low.view(source.dtype), *args[1:], **kwargs)
            bits.make_room(result).copy_(moved.view(torch.int16))
    return _on_masters(func, args, kwargs) if result is None else _as_compact(result)


def _copied(func: Function, args: Args, kwargs: Kwargs) -> Any:
    return (_on_masters if _stepping.get() else _rearranged)(func, args, kwargs)


def _halved(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """This is how a pass in fp16 reads a weight."""
    result = _on_masters(func, args, kwargs)
    with without_subclasses():
        if args[0].dtype is _BF16 and callers.package() == "safetrain":
            saving.note_source(result, args[0])
    return result


def _reinterpreted(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """``view``, which may be given a dtype and then shows the high half's bits."""
    if any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values())):
        return _raw(func, args, kwargs)
    return _viewed(func, args, kwargs)


def _raw(func: Function, args: Args, kwargs: Kwargs) -> Any:
    if name := _stepping.get():
        raise own_kernels(name)
    with without_subclasses():
        has_bits = func is Tensor.data_ptr and bits.low_of(args[0]) is not None
    if has_bits and callers.package() == "safetensors":
        callers.warn(
            "safetensors saves compact weights rounded to 16 bits, and only the optimizer's state "
            "has the rest; to save whole fp32 weights, call safetrain.unwrap(model) first"
        )
    return _untouched(func, args, kwargs)


def own_kernels(optimizer: str) -> ConfigError:
    return ConfigError(
        f"{optimizer} updates the weights' memory with kernels of its own, which would lose the "
        'low bits of compact weights; use an optimizer written in PyTorch, or weights="fp32"'
    )


def _dtype(func: Function, args: Args, kwargs: Kwargs) -> Any:
    dtype = _untouched(func, args, kwargs)
    return torch.float32 if dtype in HALF and _stepping.get() else dtype


def _gradient(func: Function, args: Args, kwargs: Kwargs) -> Any:
    gradient = _untouched(func, args, kwargs)
    if gradient is None or not _stepping.get():
        return gradient
    with without_subclasses():
        is_narrow = gradient.dtype in HALF and not gradient.is_sparse
        return _as_compact(gradient.detach()) if is_narrow else widen(gradient)


def _set_gradient(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """One that was made with ``zeros_like``, or of the weight, is in fp32."""
    tensor, gradient = args
    with without_subclasses():
        if isinstance(gradient, Tensor) and gradient.is_floating_point() and is_compact(tensor):
            gradient = gradient.detach() if isinstance(gradient, Compact) else gradient
            gradient = gradient.to(tensor.dtype)
        return func(tensor, gradient)


def _set_data(func: Function, args: Args, kwargs: Kwargs) -> Any:
    tensor, data = args
    with without_subclasses():
        if not (is_compact(tensor) and type(data) in ORDINARY):
            return func(tensor, data)
        dtype, had_bits = tensor.dtype, bits.low_of(tensor) is not None
        is_alike = (data.dtype, data.dim(), data.device) == (dtype, tensor.dim(), tensor.device)
        if data.dtype is torch.float32 and not subclasses.is_converting_a_module():
            data = bits.narrowed(data, dtype)
        elif is_alike and had_bits and not has_master(data):
            data = bits.narrowed(_replacement(data, tensor), dtype)
        elif is_plain_half(data):
            pending.report_loss(data)
        if had_bits and data.dtype is dtype and tensor.requires_grad:
            bits.make_room(data)  # A CUDA graph that is recorded next has to find them.
        return func(tensor, data)


def _replacement(data: Tensor, present: Tensor) -> Tensor:
    """In fp32. An embedding that is resized keeps the bits of the rows that it had."""
    if data.shape == present.shape:
        return _incoming(data, present)
    if not present.numel():  # It has been offloaded.
        pending.report_loss(data)
    common, wide = tuple(map(slice, map(min, data.shape, present.shape))), data.detach().float()
    wide[common] = bits.restored(data.detach()[common], present.detach()[common])
    return wide


def _copy_into(func: Function, args: Args, kwargs: Kwargs) -> Any:
    target, source = (*args, *(kwargs[key] for key in ("other", "src") if key in kwargs))[:2]
    with without_subclasses():
        if is_compact(source) and is_plain_half(target) and not has_master(target):
            if bits.low_of(source) is not None:
                pending.note_loss(target)
            if source.dtype is target.dtype:
                return func(*args, **kwargs)
        is_plain = is_plain_half(source) and source.dtype is target.dtype
        if is_plain and not (source.requires_grad and torch.is_grad_enabled()):
            args, kwargs = (target, _incoming(source, target)), {}
    return _on_masters(func, args, kwargs)


def _incoming(source: Tensor, target: Tensor) -> Tensor:
    """The fp32 values for which plain 16-bit ones stand, as those of a checkpoint do."""
    rounded, low = source.detach().to(target.device).expand_as(target), vars(source).get(bits.LOW)
    low = pending.take(target, rounded) if low is None else low
    if low is not None:
        return bits.join(rounded, low.to(target.device))
    if pending.has_lost(source) and not rounded.equal(target):
        pending.report_loss(source)
    return bits.restored(rounded, target)


def _shared(func: Function, args: Args, kwargs: Kwargs) -> Any:
    with without_subclasses():
        if is_compact(args[0]):
            bits.make_room(args[0]).share_memory_()
        return func(*args, **kwargs)


def _to_numpy(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The array is a copy, so a write to it would be lost."""
    array = _on_masters(func, args, kwargs)
    if is_compact(args[0]):
        array.flags.writeable = False
    return array


def _like_other_operands(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A product or a comparison with a plain tensor of the weight's dtype is one in that."""
    return (_untouched if _has_plain_half(args, kwargs) else _on_masters)(func, args, kwargs)


def _has_plain_half(args: Args, kwargs: Kwargs) -> bool:
    with without_subclasses():
        tensors = list(tensors_in((args, kwargs)))
        ours = [each.dtype for each in tensors if isinstance(each, Compact) and each.dtype in HALF]
        return any(each.dtype in ours and not isinstance(each, Compact) for each in tensors)


def _one_by_one(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A foreach operator would otherwise have all the masters at once."""
    if any(isinstance(each, Tensor) and each.dim() for each in args) or not args:
        return _on_masters(func, args, kwargs)
    results: list[Tensor] = []
    for index in range(len(args[0])):
        own = tuple(x[index : index + 1] if isinstance(x, list | tuple) else x for x in args)
        results += _on_masters(func, own, kwargs) or ()
    return args[0] if func.__name__.endswith("_") else tuple(results)


def _on_masters(func: Function, args: Args, kwargs: Kwargs) -> Any:
    masters = Masters(has_sparse_gradient=kwargs.get("sparse") is True)
    operands = list(tensors_in((args, kwargs))) if _is_the_users() else []
    with without_subclasses():
        sizes = [each.numel() for each in operands if isinstance(each, Compact)]
        if plain := [x for x in operands if is_plain_half(x) and x.numel() in sizes]:
            copies.adopt_later_ones(plain)
        wide_args, wide_kwargs = map_call(masters.widen, args, kwargs)
    if not masters.pairs:
        return _untouched(func, args, kwargs)
    result = func(*wide_args, **wide_kwargs)
    if is_collective := (getattr(func, "__module__", "") or "").startswith("torch.distributed"):
        getattr(result, "wait", bool)()
    # A fused kernel's write, like a collective's, moves no version counter.
    edits = getattr(func, "__name__", "").removesuffix("__").endswith("_")
    with without_subclasses():
        masters.store(wide_args if is_collective else wide_args[:1] if edits else ())
        if masters.are_viewed_by(result):
            return _viewed(func, args, kwargs)
        result = masters.originals_of(result)
        is_new = type(result) is Tensor and all(result is not each for each in operands)
        if not (sizes and is_new and result.dim() and result.numel() in (*sizes, sum(sizes))):
            return result
        if result.dtype is torch.float32:
            return _as_compact(result)
        is_cast = getattr(func, "__name__", "") in _CASTS and is_plain_half(result)
        return _cast_back(result, args[0], wide_args[0]) if is_cast else result


def _cast_back(result: Tensor, source: Tensor, wide: Tensor) -> Tensor:
    """One to fp16 is meant to round, as for an export, unless it may be for an fp16 average."""
    is_blend = not (is_compact(source) or isinstance(source, nn.Parameter))
    if result.dtype is not _BF16 and not (is_blend and copies.any_in(result.dtype)):
        return result
    bits.store(result, wide.to(result.device))
    _as_compact(result)
    copies.adopt_later_ones([])
    return result


def _is_the_users() -> bool:
    """Whether this is code that works on the weights, and no module, optimizer or code of ours."""
    is_inside = _stepping.get() or callers.package() == "safetrain"
    return not (is_inside or subclasses.is_calling_a_module() or modes.function_transforms_active())


def _traced(func: Function, args: Args, kwargs: Kwargs) -> Any:
    """A graph can read masters. A view or a write has to be made outside it."""
    kind = _kind_when_traced(func)
    if kind == "untouched":
        return _untouched(func, args, kwargs)
    if kind == "other" or "out" in kwargs or kwargs.get("max_norm") or kwargs.get("inplace"):
        compiler.break_graph()
    operands = tensors_in((args, kwargs))
    if any(type(each) in (CompactTensor, CopiedTensor) for each in operands):
        compiler.break_graph()  # torch's check of a new graph takes no subclass but a parameter.
    if kind == "like others" and _has_plain_half(args, kwargs):
        return _untouched(func, args, kwargs)
    with without_subclasses():
        args, kwargs = map_call(_traced_master, args, kwargs)
        return func(*args, **kwargs)


@compiler.constant_when_compiled
def _kind_when_traced(func: Function) -> str:
    rule, name = _rule(func), getattr(func, "__name__", "")
    if rule in (_untouched, _dtype, _gradient):
        return "untouched"
    if rule is _like_other_operands:
        return "like others"
    reads = rule in (_on_masters, _copied, _halved) and not _edits(name)
    return "reads" if reads else "other"


def _traced_master(tensor: Tensor) -> Tensor:
    is_narrow = isinstance(tensor, CompactTensor) and tensor.dtype in HALF
    return traced.master(tensor) if is_narrow else widen(tensor)


@compiler.constant_when_compiled
def _only_reads(func: Function) -> bool:
    """``.data`` and ``detach()`` are taken in order to edit."""
    is_data = getattr(getattr(func, "__self__", None), "__name__", "") == "data"
    return is_arithmetic(func) and not (is_data or _rule(func) is _detached)


def _edits(name: str) -> bool:
    return name.removesuffix("__").endswith("_") or name.startswith(("__i", "__set"))


# ---- The table. Whatever it does not name is given the masters.

_TABLE: dict[Rule, str] = {
    _untouched: """
        size stride numel nelement dim ndimension dim_order element_size storage_offset get_device
        has_names storage_type requires_grad_ detach_ retain_grad register_hook record_stream set_
        register_post_accumulate_grad_hook backward grad result_type __len__ __hash__ __dir__
        _has_compatible_shallow_copy_type _typed_storage _is_view _use_count __setstate__
        _clear_non_serializable_cached_data squeeze_ unsqueeze_ t_ transpose_ as_strided_ resize_
    """,
    _raw: "data_ptr const_data_ptr untyped_storage storage __dlpack__",
    _viewed: """
        t transpose permute squeeze unsqueeze expand expand_as view_as narrow select
        as_strided unflatten split chunk unbind __iter__
    """,
    _detached: "detach",
    _reinterpreted: "view",
    _rearranged: "__getitem__ reshape flatten contiguous cpu cuda pin_memory",
    _copied: "clone to bfloat16",
    _halved: "half",
    _copy_into: "copy_",
    _shared: "share_memory_",
    _to_numpy: "numpy __array__",
    _like_other_operands: "equal eq ne __eq__ __ne__ allclose isclose",
}
_BY_NAME = {name: rule for rule, names in _TABLE.items() for name in names.split()}
_PROPERTIES: dict[tuple[str, str], Rule] = {
    **{(name, "__get__"): _viewed for name in ("data", "T", "mT", "H", "mH", "real")},
    ("data", "__set__"): _set_data,
    ("grad", "__get__"): _gradient,
    ("grad", "__set__"): _set_gradient,
    ("dtype", "__get__"): _dtype,
}


def is_arithmetic(func: Function) -> bool:
    """Whether a function computes with its operands' values, and does not describe or edit one."""
    describes = _rule(func) in (_untouched, _raw, _dtype, _gradient)
    return not (describes or _edits(getattr(func, "__name__", "")))


@functools.lru_cache(maxsize=4096)
def _rule(func: Function) -> Rule:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        described = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        return _PROPERTIES.get((described, name), _untouched)
    if func in emulation.MATMULS:
        return _like_other_operands
    if name.startswith("is_"):
        return _untouched
    return _one_by_one if name.startswith("_foreach_") else _BY_NAME.get(name, _on_masters)
