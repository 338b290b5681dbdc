"""Finds the modules in whose own code plain torch.autocast does just what the operator table does.

Those can run with no function mode. Whatever is not listed here keeps it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safetrain import emulation
from safetrain.compat import autograd, modes
from safetrain.compat.operators import REGISTERED
from safetrain.precision import hiding, operators, small_weights
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.operators import functions
from safetrain.precision.rules.calls import is_on
from safetrain.precision.rules.pure import needs_range
from safetrain.runtime import random_streams
from safetrain.runtime.tensors import CASTABLE, HALF, Args, Function, Kwargs, tensors_in

DEVICES = "cpu", "cuda"  # Those whose autocast lists are known here.
# The autocast of a CPU and that of CUDA both run these in 16 bits.
_NARROWED = functions("""
    linear matmul __matmul__ mm bmm addmm baddbmm scaled_dot_product_attention
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
""")
# CUDA's runs these in fp32.
_WIDENED_ON_CUDA = functions("""
    layer_norm group_norm softmax log_softmax sum cumsum exp expm1 log log1p pow __pow__ square
    rsqrt reciprocal softplus
""")
# Neither changes these for fp32 operands, as they would if there were a matmul inside.
_LEFT_IN_FP32 = _WIDENED_ON_CUDA | functions("""
    mean var std var_mean norm logsumexp sqrt sin cos erf sigmoid logsigmoid floor ceil round outer
    rms_norm instance_norm normalize cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss kl_div
    binary_cross_entropy_with_logits interpolate avg_pool1d avg_pool2d avg_pool3d pad
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d repeat_interleave __rdiv__
    __rtruediv__ scatter scatter_add index_add index_put
""")
# Of the classes that keep their dtype, those that one of the two converts.
_CONVERTED = functions("""
    prelu embedding_bag pad constant_pad_nd index_copy max_pool3d max_pool3d_with_indices
    adaptive_max_pool3d adaptive_max_pool3d_with_indices instance_norm
""")
_PROMOTING = functions("cat concat concatenate stack")  # As when a cache of keys is in fp32.
# Code that reads a value may take another path on the next batch. It waits for the device anyway.
_READS = functions("__bool__ __int__ __float__ __index__ __contains__ item tolist equal allclose")
_UNCONVERTED = {"conversion", "embedding", "method", "aliasing", "editing"}
_SAME_DTYPE = {"activation", "dropout", "narrow", "joining"}
_ARITHMETIC = {"arithmetic", "multiplication", "division", "ordering"}
# A layer turns an inf into one of either sign for each output, and a floor hides only -inf. With
# this many outputs, all have the same sign by chance once in four billion.
_WIDE_LAYER = 32
_FUSED_IF_UNWATCHED = nn.TransformerEncoder, nn.TransformerEncoderLayer  # Outside CUDA.


class Learner(Observer):
    """Watches one call, and adds each module that needs the mode to ``watched``.

    ``is_saved`` tells the tensors that a replay puts back although nobody has seen them change.
    With ``checks_outputs``, only the call's outputs will show whether it has overflowed.
    """

    def __init__(
        self, shared: set[int], is_saved: Callable[[Tensor], bool], *, checks_outputs: bool
    ) -> None:
        self.seen: set[str] = set()
        self.watched: set[str] = set()
        # For each call of a layer: its weights' ids, or none unless they could be cast first.
        self._layers: dict[str, list[set[int]]] = defaultdict(list)
        self._has_graph = torch.is_grad_enabled()
        self._uses: Counter[int] = Counter()  # Of each parameter, in the graph.
        self._edits_a_weight, self._position = False, random_streams.position()
        self._shared, self._is_saved, self._checks_outputs = shared, is_saved, checks_outputs
        self._place = ""
        self._forward: Function | None = None  # Of the latest module to be called.
        self._new: set[int | None] = set()  # The storages that the call has allocated.
        self._of_narrow_layers = WeakIdKeyDictionary()  # Their results.
        # For a tensor, a token of the one whose inf it would carry, and of the one it inverts.
        self._sources, self._inverted = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._divisors: dict[object, str] = {}  # By source: the module that may hide its inf.

    def route(
        self, mode: PrecisionMode, place: str, forward: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        self._note_draws()
        outer, self._place, self._forward = self._place, place, forward
        self.seen.add(place)
        module = mode.setup.scopes.tree.modules.get(place)
        is_fused = mode.device != "cuda" and isinstance(module, _FUSED_IF_UNWATCHED)
        if is_fused or place in mode.plan.places:
            self.watched.add(place)
        try:
            return forward(*args, **kwargs)
        finally:
            self._note_draws()
            self._place, self._forward = outer, None
            if not outer:
                self.watched.update(self._divisors.values())

    def _note_draws(self) -> None:
        """Code that draws a number on the host may take another path on the next batch."""
        before, self._position = self._position, random_streams.position()
        if before != self._position:
            self.watched.add(self._place)

    def small_layers(self) -> set[str]:
        """Those whose weights can be cast first. A tied one's sum would get another order."""
        if self._edits_a_weight or not small_weights.can_be_used():
            return set()
        return {
            place
            for place, calls in self._layers.items()
            if all(calls) and all(self._uses[each] <= len(calls) for each in calls[0])
        }

    def repeated_layers(self) -> set[str]:
        return {place for place, calls in self._layers.items() if any(calls[:-1])}

    def before_write(self, target: Tensor) -> None:
        if _storage(target) not in self._new and not self._is_saved(target):
            self.watched.add(self._place)
            self._edits_a_weight = True  # Perhaps, as through `.data`.

    def on_mask(self, value: float) -> None:
        self.watched.add(self._place)

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        place, agrees = self._place, False
        if modes.function_transforms_active():
            self.watched.add(place)
            return proceed(func, args, kwargs)
        operands, kind = list(tensors_in((args, kwargs))), operators.classes().get(func)
        floats = [each for each in operands if each.dtype in CASTABLE]
        is_plain = self._is_plain(mode, func, args, floats) and not mode.fp32
        flags, notes = len(mode.signals.overflow_flags), _footprint(mode)
        try:
            result = proceed(func, args, kwargs)
            is_shown = self._follow(func, kind, floats, result)
            agrees = is_plain and _footprint(mode) == notes
            agrees = agrees and (is_shown or len(mode.signals.overflow_flags) == flags)
            agrees = agrees and _is_native(mode, func, kind, floats, args, kwargs, result)
            if kind == "layer":
                is_usual = is_on(mode.device) and torch.is_grad_enabled() == self._has_graph
                is_small = is_usual and small_weights.is_small_layer(self._forward, args)
                self._layers[place].append(set(map(id, floats[1:])) if is_small else set())
        finally:
            if not agrees:
                self.watched.add(place)
        if any(each.requires_grad for each in tensors_in(result)):
            self._uses.update(id(each) for each in floats if isinstance(each, nn.Parameter))
        self._new |= set(map(_storage, tensors_in(result))) - {None, *map(_storage, operands)}
        return result

    def _is_plain(
        self, mode: PrecisionMode, func: Function, args: Args, floats: list[Tensor]
    ) -> bool:
        """False for a call whose operands need the mode, whatever dtype it computes in."""
        if is_on(mode.device) and torch.get_autocast_dtype(mode.device) is not mode.dtype:
            return False  # The table does not follow a block of the model's own.
        if func in emulation.MATMULS:  # Autocast would make a copy of a weight for each use.
            copied = {id(each) for each in floats if mode.setup.weights.has_copy(each)}
            self._shared |= copied.difference(*self._layers.get(self._place, ())[-1:])
            return self._shared.isdisjoint(map(id, floats))
        if not (self._checks_outputs and floats and hiding.flag_for(func, args)):
            return True
        return func in hiding.FLOORS and floats[0] not in self._of_narrow_layers

    def _follow(self, func: Function, kind: str | None, floats: list[Tensor], result: Any) -> bool:
        """True if this divides a tensor by its own norm, or may: an inf then becomes a NaN."""
        if not isinstance(result, Tensor):
            return False
        if kind == "layer" and len(floats) > 1 and len(floats[1]) < _WIDE_LAYER:
            self._of_narrow_layers[result] = True
        if not (kind in ("division", "inverting") or func in hiding.PROPAGATING):
            return False
        sources = {self._sources.setdefault(each, object()) for each in floats}
        for each in floats if kind == "multiplication" else ():
            if self._inverted.get(each) in sources:
                self._divisors.pop(self._inverted[each], None)
        if len(sources) != 1 or result.dtype in HALF:
            return False
        if kind == "inverting":
            self._inverted[result] = source = sources.pop()
            self._divisors[source] = self._place
            return True
        if kind != "division":
            self._sources[result] = sources.pop()
        return kind == "division" and len(floats) == 2


def _is_native(
    mode: PrecisionMode,
    func: Function,
    kind: str | None,
    floats: list[Tensor],
    args: Args,
    kwargs: Kwargs,
    result: Any,
) -> bool:
    """Whether torch.autocast would have launched the same kernels for this call."""
    if func in _READS:
        return False
    if kind is None or kind in _UNCONVERTED:
        return type(func) not in REGISTERED
    dtypes = {each.dtype for each in floats}
    is_wide = dtypes.isdisjoint(HALF)
    if kwargs.get("out") is not None:
        return False
    if func in emulation.MATMULS:
        return _is_native_matmul(mode, func, floats, result) if is_on(mode.device) else is_wide
    if kind == "batch_norm":
        return func not in _CONVERTED and all(each.dtype not in HALF for each in floats[1:])
    if kind in operators.IN_PLACE:
        is_sum = not is_wide and floats[0].untyped_storage() in mode.notes.sums
        return is_wide or (kind == "adding" and len(dtypes) == 1 and not is_sum)
    if kind in _ARITHMETIC:  # A sigmoid that gates 16 bits is rounded.
        is_gate = kind == "multiplication" and len(dtypes) > 1 and result.dtype in HALF
        return is_wide or not (is_gate or needs_range(mode, args, kwargs))
    if kind in _SAME_DTYPE and func not in _CONVERTED:
        is_alike = len(dtypes) == 1 or (func in _PROMOTING and not result.requires_grad)
        return is_wide or (is_alike and not needs_range(mode, (), kwargs))
    if is_wide:
        return func in _LEFT_IN_FP32 or (not floats and kind in ("wide", "drawing", "hiding"))
    is_usual = kwargs.get("dtype") in (None, torch.float32) and (len(args) <= 2 or kind == "wide")
    is_there = mode.device == "cuda" and is_on("cuda") and all(each.is_cuda for each in floats)
    return is_usual and is_there and func in _WIDENED_ON_CUDA


def _is_native_matmul(
    mode: PrecisionMode, func: Function, floats: list[Tensor], result: Any
) -> bool:
    if func not in _NARROWED or not emulation.has_native(mode.device, mode.dtype):
        return False
    is_attention = operators.classes()[func] == "attention"
    if is_attention and any(each.dtype is torch.float32 for each in floats[3:]):  # Its mask.
        return False
    return result.dtype is mode.dtype and all(
        _storage(each) is not None and each.device.type == mode.device for each in floats
    )


def _footprint(mode: PrecisionMode) -> tuple[object, ...]:
    """What the rules remember. A call that changes it matters to later ones."""
    notes = mode.notes
    suspects = tuple(map(id, notes.suspects.values()))
    mirrors = object() if notes.mirrors else None  # Any write may be to one of them.
    return len(mode.signals.alarms), len(notes.sums), notes.masks, suspects, mirrors


def _storage(tensor: Tensor) -> int | None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return autograd.storage_id(tensor) if is_plain and not tensor.is_nested else None
