"""The operator table: which functions run in 16 bits, and which in fp32, on every device.

A function that is not in the table is left untouched. That is right for views, metadata,
factories and anything unknown: given a temporary copy, their writes would be lost.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from safetrain import emulation
from safetrain.compat import compiler
from safetrain.compat import operators as private
from safetrain.runtime.tensors import Function

# Python's operators that write to their left side.
_ASSIGNMENTS = {
    *("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ifloordiv", "imod", "ipow"),
    *("iand", "ior", "ixor"),
}

# Each key names a function in rules/. A name stands for all of its spellings.
TABLE = {
    # Exact or nearly so in 16 bits, and limited by memory traffic. torch promotes mixed operands.
    # They widen for `x * x` and for a scalar that 16 bits cannot hold, such as 1e-12 or -1e9.
    "arithmetic": """
        add sub subtract rsub __add__ __radd__ __sub__ __rsub__
        clamp clip clamp_min clamp_max maximum minimum where masked_fill eq ne __eq__ __ne__
    """,
    # A sigmoid is wide, until it is multiplied by 16 bits. Otherwise that is arithmetic.
    "sigmoid": "sigmoid",
    "multiplication": "mul multiply __mul__ __rmul__",
    # As arithmetic, and as wide. The guard looks at the divisor, whose inf would give a zero.
    "division": "div divide true_divide __div__ __truediv__",
    "inverting": "rsqrt reciprocal __rdiv__ __rtruediv__",
    # No result is much larger than its input, and no device's autocast has a rule for them.
    "activation": """
        relu relu6 leaky_relu elu selu celu gelu silu mish glu tanh threshold
        hardtanh hardswish hardsigmoid hardshrink softshrink abs absolute neg negative sign sgn
    """,
    # Selections of one tensor, some of which torch.autocast would widen.
    "narrow": """
        max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
        adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices
        adaptive_max_pool3d_with_indices pixel_shuffle pixel_unshuffle channel_shuffle
        amax amin topk sort flip roll rot90 tril triu gather index_select masked_select
        take take_along_dim repeat tile unfold fliplr flipud
    """,
    "repeating": "repeat_interleave",
    # As activations, but an audit draws their masks in fp32.
    "dropout": """
        dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout
    """,
    # As narrow, but some of their kernels refuse a mixture of dtypes.
    "joining": """
        cat concat concatenate stack hstack vstack dstack max min pad constant_pad_nd
        lerp addcmul index_copy masked_scatter prelu meshgrid allclose embedding_bag
    """,
    # As joining, but wide when they accumulate.
    "putting": "scatter index_put",
    # They write running statistics in place. Batch norm reads 16 bits; instance norm is wide.
    "batch_norm": "batch_norm native_batch_norm instance_norm",
    # Wide, and enough arithmetic to count against half_fraction.
    "contracting": "cdist linear_cross_entropy",
    # Wide, and able to read 16 bits and write fp32 without a copy in between.
    "accumulating": "sum mean softmax log_softmax cumsum",
    # Random numbers depend on the dtype that they are drawn in, so they are drawn in fp32.
    "drawing": "rand randn rand_like randn_like",
    "drawing_in_place": "normal_ uniform_ exponential_ log_normal_ cauchy_",
    # Given a NaN, their CUDA kernels assert, and the process cannot use the device again.
    "probabilities": "multinomial bernoulli poisson normal binary_cross_entropy",
    "sampling_in_place": "bernoulli_",
    # As wide, and as arithmetic. Like conversions, they may make a bad index of a NaN.
    "binning": "bucketize searchsorted",
    "ordering": "lt le gt ge __lt__ __le__ __gt__ __ge__",
    "hiding": "nan_to_num isnan isinf isfinite",
    "copying": "copy_",
    # In place, and refusing a source whose dtype is not the target's.
    "writing": "__setitem__ index_copy_ masked_scatter_ lerp_ heaviside_",
    # In place, by way of fp32: sums, which would stop growing, and what has no 16-bit kernel.
    "summing": "index_add_ index_reduce_ scatter_add_ scatter_reduce_ cumsum_ cumprod_ rrelu_",
    # As summing if they accumulate, and otherwise as writing.
    "putting_in_place": "index_put_ put_ scatter_",
    # As summing when they come again and again. A mask such as -1e9 that is added stays finite.
    "adding": "add_ sub_ subtract_ addcmul_ addcdiv_ __iadd__ __isub__",
    "adding_product": "addmm_ addmv_ addbmm_ baddbmm_ addr_",
    # In place and untouched, but noted, so that a write to a parameter can be undone for a replay.
    # So is every other function whose name ends in one underscore.
    "editing": " ".join(
        f"__{name}__" for name in sorted(_ASSIGNMENTS - {"setitem", "iadd", "isub"})
    ),
    # Untouched, but with max_norm they edit their weight.
    "embedding": "embedding",
    "masking_in_place": "masked_fill_",
    # Untouched, except that an fp32 place does not follow its frozen weights down to 16 bits.
    "conversion": """
        to type type_as long int short char byte tensor as_tensor asarray arange linspace
    """,
    "complex_view": "view_as_complex",
    # Pure by their schemas, but they copy a dtype, may return their input, or write to it.
    # The last line's are in place by their names, but change no value.
    "untouched": """
        clone data grad chalf empty_like zeros_like ones_like full_like randint_like
        new_empty new_empty_strided new_full new_ones new_zeros resize resize_as sum_to_size
        atleast_1d atleast_2d atleast_3d broadcast_tensors unsafe_chunk unsafe_split
        unsafe_split_with_sizes to_dense to_sparse to_mkldnn
        isneginf isposinf all any argmax argmin nonzero count_nonzero
        native_dropout cudnn_batch_norm miopen_batch_norm batch_norm_stats
        batch_norm_elemt batch_norm_gather_stats batch_norm_gather_stats_with_counts
        batch_norm_backward_elemt batch_norm_backward_reduce batch_norm_update_stats
        grouped_mm scaled_mm scaled_grouped_mm
        requires_grad_ share_memory_ detach_
    """,
    # Every other pure operator is wide. These few have no schema under their own name.
    "wide": "__pow__ __rpow__ __mod__ __rmod__ __floordiv__ __rfloordiv__",
}

# The classes whose functions write to their first argument.
IN_PLACE = (
    *("editing", "copying", "writing", "summing", "adding", "adding_product"),
    *("putting_in_place", "masking_in_place", "drawing_in_place", "sampling_in_place"),
)

_COLLECTIVES = """
    all_reduce all_gather all_gather_into_tensor all_to_all all_to_all_single broadcast gather
    all_gather_single reduce_scatter_single
    reduce reduce_scatter reduce_scatter_tensor scatter send recv isend irecv
"""

# Single functions with a rule of their own.
SPECIAL: dict[Function, str] = {
    **dict.fromkeys((F.linear, F.conv1d, F.conv2d, F.conv3d), "layer"),
    **dict.fromkeys(emulation.RECURRENT, "recurrent"),
    **dict.fromkeys(emulation.GROUPED, "grouped"),
    # No device has every sparse kernel in 16 bits.
    **dict.fromkeys(
        (torch.sparse.mm, torch.sparse.addmm, torch.sparse.sampled_addmm), "contracting"
    ),
    F.scaled_dot_product_attention: "attention",
    compiler.flex_attention: "flex",
    F.multi_head_attention_forward: "attention_layer",
    **dict.fromkeys(private.fused_edits(), "editing_each"),
    **{getattr(dist, name): "collective" for name in _COLLECTIVES.split() if hasattr(dist, name)},
    Tensor.data_ptr: "pointing",
    Tensor.numpy: "to_numpy",
    Tensor.__array__: "to_numpy",
    Tensor.register_hook: "hooking",
    Tensor.register_post_accumulate_grad_hook: "hooking",
    Tensor.retain_grad: "retaining",
    Tensor.unflatten: "method",
    Tensor.backward: "tensor_backward",
    torch.autograd.backward: "backward",
    torch.autograd.grad: "grad",
    # Whoever takes `weight.data` may be about to edit it, as a masked convolution does.
    Tensor.data.__get__: "aliasing",  # type: ignore[attr-defined]
    Tensor.data.__set__: "editing",  # type: ignore[attr-defined]
}


@functools.cache
def classes() -> dict[Function, str]:
    """The rule of every function that has one."""
    table = dict.fromkeys(_pure_functions(), "wide")
    table.update(dict.fromkeys(_in_place_functions(), "editing"))
    for rule, names in TABLE.items():
        table.update((function, rule) for name in names.split() for function in spellings(name))
    table.update(dict.fromkeys(emulation.MATMULS, "matmul"))
    table.update(SPECIAL)
    del table[Tensor.unfold]  # A view, unlike F.unfold.
    return {function: rule for function, rule in table.items() if rule != "untouched"}


def spellings(name: str) -> list[Function]:
    """The functions and Tensor methods of this name."""
    found = (getattr(owner, name, None) for owner in (torch, Tensor, F))
    return [
        function for function in found if inspect.isroutine(function) and _is_operator(function)
    ]


def functions(names: str) -> frozenset[Function]:
    """All the spellings of these names."""
    return frozenset(each for name in names.split() for each in spellings(name))


def operator_name(func: Function) -> str:
    name = getattr(func, "__name__", str(func))
    return name.strip("_") if name.endswith("__") else name


def is_in_place(name: str) -> bool:
    """Whether an operator writes to its first argument. ``iadd`` and ``__iadd__`` are the same."""
    name = name.strip("_") if name.endswith("__") else name
    return name in _ASSIGNMENTS or (name.endswith("_") and name != "requires_grad_")


def _is_operator(function: Function) -> bool:
    """False for a module's own methods, such as ``torch.__eq__``."""
    return type(function).__name__ != "method-wrapper"


def _in_place_functions() -> Iterator[Function]:
    for owner in (torch, Tensor, F, torch.nn.init):
        for name, function in inspect.getmembers_static(owner):
            if name.endswith("_") and not name.startswith("_") and inspect.isroutine(function):
                yield getattr(owner, name)


def _pure_functions() -> Iterator[Function]:
    owners = {torch: "", Tensor: "", F: "", torch.fft: "fft_"}
    owners |= {torch.linalg: "linalg_", torch.special: "special_"}
    for owner, prefix in owners.items():
        for name, function in inspect.getmembers_static(owner):
            if name.startswith("_") or name.endswith("_") or not inspect.isroutine(function):
                continue
            # torch.nn.functional has composites, such as normalize, that have no schema.
            composite = owner is F and getattr(function, "__module__", "") in _FUNCTIONAL
            if composite or private.is_pure(prefix + name):
                yield getattr(owner, name)


_FUNCTIONAL = (F.__name__, F.logsigmoid.__module__)
