"""Which rule each operator follows on compact tensors. Any that is not named gets the masters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safetrain import emulation
from safetrain.compact import traced
from safetrain.compact.assignments import copy_into, set_data, set_gradient
from safetrain.compact.masters import untouched
from safetrain.compact.operators import (
    copied,
    detached,
    halved,
    like_other_operands,
    on_masters,
    one_by_one,
    rearranged,
    reinterpreted,
    shared,
    to_numpy,
    viewed,
)
from safetrain.compact.posing import raw, read_dtype, read_gradient
from safetrain.compat import compiler
from safetrain.runtime.tensors import Args, Function, Kwargs

Rule = Callable[[Function, Args, Kwargs], Any]

_TABLE: dict[Rule, str] = {
    untouched: """
        size stride numel nelement dim ndimension dim_order element_size storage_offset get_device
        has_names storage_type requires_grad_ detach_ retain_grad register_hook record_stream set_
        register_post_accumulate_grad_hook backward grad result_type __len__ __hash__ __dir__
        _has_compatible_shallow_copy_type _typed_storage _is_view _use_count __setstate__
        _clear_non_serializable_cached_data squeeze_ unsqueeze_ t_ transpose_ as_strided_ resize_
    """,
    raw: "data_ptr const_data_ptr untyped_storage storage __dlpack__",
    viewed: """
        t transpose permute squeeze unsqueeze expand expand_as view_as narrow select
        as_strided unflatten split chunk unbind __iter__
    """,
    detached: "detach",
    reinterpreted: "view",
    rearranged: "__getitem__ reshape flatten contiguous cpu cuda pin_memory",
    copied: "clone to type bfloat16",
    halved: "half",
    copy_into: "copy_",
    shared: "share_memory_",
    to_numpy: "numpy __array__",
    like_other_operands: "equal eq ne __eq__ __ne__ allclose isclose",
}
_BY_NAME = {name: rule for rule, names in _TABLE.items() for name in names.split()}
_PROPERTIES: dict[tuple[str, str], Rule] = {
    **{(name, "__get__"): viewed for name in ("data", "T", "mT", "H", "mH", "real")},
    ("data", "__set__"): set_data,
    ("grad", "__get__"): read_gradient,
    ("grad", "__set__"): set_gradient,
    ("dtype", "__get__"): read_dtype,
}


@functools.lru_cache(maxsize=4096)
def rule_for(func: Function) -> Rule:
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        described = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        return _PROPERTIES.get((described, name), untouched)
    if func in emulation.MATMULS:
        return like_other_operands
    if name.startswith("is_") or traced.is_operator(func):
        return untouched
    return one_by_one if name.startswith("_foreach_") else _BY_NAME.get(name, on_masters)


def is_arithmetic(func: Function) -> bool:
    """Whether a function computes with its operands' values, and does not describe or edit one."""
    describes = rule_for(func) in (untouched, raw, read_dtype, read_gradient)
    return not (describes or _edits(getattr(func, "__name__", "")))


@compiler.constant_when_compiled
def only_reads(func: Function) -> bool:
    """``.data`` and ``detach()`` are taken in order to edit."""
    is_data = getattr(getattr(func, "__self__", None), "__name__", "") == "data"
    return is_arithmetic(func) and not (is_data or rule_for(func) is detached)


@compiler.constant_when_compiled
def kind_when_traced(func: Function) -> str:
    rule, name = rule_for(func), getattr(func, "__name__", "")
    if rule in (untouched, read_dtype, read_gradient):
        return "untouched"
    if rule is like_other_operands:
        return "like others"
    reads = rule in (on_masters, copied, halved) and not _edits(name)
    return "reads" if reads else "other"


def _edits(name: str) -> bool:
    return name.removesuffix("__").endswith("_") or name.startswith(("__i", "__set"))
