"""The observers of an audit's passes, which make two in different dtypes comparable."""

from __future__ import annotations

import functools
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from safetrain import emulation
from safetrain.compat import autograd, modes
from safetrain.guard.state.writes import called_by_fsdp
from safetrain.precision import operators
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.operators import operator_name
from safetrain.precision.scope import running_place
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    floats_in,
    is_mask,
    map_call,
    map_tensors,
    sample,
    tensors_in,
    widen,
)

_NO_ARITHMETIC = {None, "conversion", "aliasing", "method", "to_numpy", "collective"}
_LAYERS = {"linear", "embedding"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# The result of these leaps, and that of the kinks bends, when rounding breaks a near tie.
_DECISIONS = {
    *("argmax", "argmin", "max", "min", "topk", "sort", "argsort", "kthvalue", "median"),
    *("multinomial", "bernoulli", "gumbel_softmax", "round", "floor", "ceil", "sign"),
    *("gt", "ge", "lt", "le", "max_pool1d", "max_pool2d", "max_pool3d"),
}
_KINKS = {"relu", "relu_", "leaky_relu", "leaky_relu_", "prelu", "abs"}
# What is recorded: the elements of one decision, and the bytes of all. A kink of any size is
# pinned, at a bit an element: flipping a share p of them changes a gradient by up to sqrt(p).
_MOST_PINNED, _MOST_PINNED_BYTES = 2**20, 2.0**28


class Census(Observer):
    """Lists the places that run, in order, with their multiply-adds and heaviest operators."""

    inspects = True

    def __init__(self, tree: ModelTree, watched: frozenset[str] = frozenset()) -> None:
        self._tree, self._watched = tree, watched

    def on_start(self) -> None:
        self.costs: dict[str, Counter[str]] = defaultdict(Counter)  # By place and operator.
        self.sizes: list[Tensor] = []  # Of the watched places' 16-bit results.

    def on_matmul(
        self, mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        if not mode.in_backward():
            cost = emulation.flops(func, args, kwargs, result)
            self.costs[running_place(self._tree)][operator_name(func)] += cost

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        result = proceed(func, args, kwargs)
        if next(tensors_in(result), None) is not None and not mode.in_backward():
            self.costs.setdefault(place := running_place(self._tree), Counter())
            if place in self._watched and operators.classes().get(func) not in _NO_ARITHMETIC:
                narrow = (each for each in floats_in(result) if each.dtype is torch.float16)
                self.sizes += [t.detach().nan_to_num(0, neginf=0).abs().amax() for t in narrow]
        return result


class RoundedWeights(Observer):
    """The audit's control: matmuls read their weight matrices rounded, in fp32's range.

    ``coarseness`` is the step of the rounding, as a multiple of the 16-bit dtype's.
    """

    def __init__(self, coarseness: float) -> None:
        self._coarseness = coarseness

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        def rounded(tensor: Tensor) -> Tensor:
            # A layer's weight may be computed, as under weight_norm. A fixed filter is not one.
            computed = is_layer and tensor.requires_grad and tensor is not args[0]
            is_weight = computed or isinstance(autograd.base(tensor), nn.Parameter)
            if not (is_weight and tensor.ndim > 1 and floats_in(tensor)):
                return tensor
            values = widen(tensor.detach())
            step = (
                self._coarseness * torch.finfo(mode.dtype).eps * values.abs().log2().floor().exp2()
            )
            return tensor + ((values / step).round() * step - values).nan_to_num(0, 0, 0)

        if func in emulation.MATMULS and _is_models():
            is_layer = bool(args) and operators.classes().get(func) == "layer"
            args, kwargs = map_call(rounded, args, kwargs)
            with warnings.catch_warnings(action="ignore"):  # cuDNN's, of weights that are not flat.
                return proceed(func, args, kwargs)
        return proceed(func, args, kwargs)


class Noise(Observer):
    """How large each parameter's gradient would be if no example's part cancelled another's.

    Near a minimum the parts do cancel, and an error far below this is lost in any batch's noise.
    """

    def on_start(self) -> None:
        self.norms: dict[int, list[Tensor]] = defaultdict(list)  # By id, one for each use.

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        result, name = proceed(func, args, kwargs), operator_name(func)
        is_layer = name in _LAYERS or name.endswith("_norm") or name.startswith("conv")
        if (
            is_layer
            and isinstance(result, Tensor)
            and floats_in(result)
            and not mode.in_backward()
            and _is_models()
        ):
            for each in floats_in((args[1:], kwargs)):
                if isinstance(each, nn.Parameter) and each.requires_grad and result.requires_grad:
                    gain: Any = 1.0
                    if func in emulation.MATMULS and each.ndim > 1:
                        terms = emulation.flops(func, args, kwargs, result) / result.numel()
                        gain = _norm(args[0]) * (terms / args[0].numel()) ** 0.5
                    result.register_hook(functools.partial(self._add, id(each), gain))
        return result

    def _add(self, key: int, gain: Any, gradient: Tensor | None) -> None:
        with modes.without_torch_function():
            self.norms[key] += [gain * _norm(each) for each in floats_in(gradient)]


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(widen(tensor.detach()))


class SameMasks(Observer):
    """Draws dropout masks that do not depend on the dtype, as CUDA's fused kernels' do."""

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        is_dropout = operators.classes().get(func) == "dropout" and mode.device != "cpu"
        if is_dropout and args and args[0].dtype is mode.dtype:
            in_place = kwargs.get("inplace")
            wide = proceed(func, (args[0].float(), *args[1:]), kwargs)
            return proceed(Tensor.copy_, (args[0], wide), {}) if in_place else wide.to(mode.dtype)
        if operator_name(func) in _RECURRENT and mode.device != "cpu":
            # cuDNN keeps a generator of its own. The probability is the only float.
            args = tuple(0.0 if type(value) is float else value for value in args)
        if func is F.scaled_dot_product_attention and len(args) >= 3:
            return _attention(mode, proceed, func, args, kwargs)
        return proceed(func, args, kwargs)


def _attention(
    mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
) -> Tensor:
    kwargs = dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False)) | kwargs
    if mode.device != "cpu":  # Each kernel draws its own mask, and the dtype decides the kernel.
        kwargs["dropout_p"] = 0.0
    mask = kwargs.get("attn_mask")
    if type(mask) is not Tensor or not mask.is_floating_point():
        return proceed(func, args[:3], kwargs)
    # A row that is all masked has no right result. fp32's -1e9 swallows its scores, fp16's lowest
    # number does not, and a fused kernel's gradient for it is wrong in both.
    hidden = is_mask(mask.detach().amax(-1, keepdim=True))
    result = proceed(func, (args[0].where(~hidden, 0), *args[1:3]), kwargs)
    return result.detach().where(hidden, result)


class Decisions(Observer):
    """Records what the fp32 pass's samples, selections and ReLUs were decided on."""

    def on_start(self) -> None:
        # A sample of each operand, and the whole of it. Of a kink's, only each element's side.
        self.operands: dict[Any, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self._room = _MOST_PINNED_BYTES

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if func is F.l1_loss:
            return _l1_loss(functools.partial(self.call, mode, proceed), proceed, args, kwargs)
        name = operator_name(func)
        if _decides(name, args) and not mode.in_backward():
            operand = args[0].detach()
            whole = (
                _sides(name, operand) if name in _KINKS else operand.to(torch.float32, copy=True)
            )
            if whole.nbytes <= self._room:
                self._room -= whole.nbytes
                self.operands[name, operand.shape, operand.device].append((sample(operand), whole))
        return proceed(func, args, kwargs)


class SameDecisions(Observer):
    """Breaks each near tie as the fp32 pass did, so that a flip by chance is not an error.

    That is only done while the operand as a whole is within ``tolerance`` of fp32's.
    """

    def __init__(self, decisions: Decisions, tolerance: float) -> None:
        self._tolerance, self._operands = tolerance, {}
        with modes.without_autocast():
            while decisions.operands:
                key, pairs = decisions.operands.popitem()
                self._operands[key] = [torch.stack(each) for each in zip(*pairs, strict=True)]

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        if func is F.l1_loss:
            return _l1_loss(functools.partial(self.call, mode, proceed), proceed, args, kwargs)
        name = operator_name(func)
        if not (_decides(name, args) and (name, args[0].shape, args[0].device) in self._operands):
            return proceed(func, args, kwargs)
        operand = args[0]
        expected, is_near = self._twin(name, operand.detach())
        if name in _KINKS:
            pinned, tiny = operand.clone(), torch.finfo(operand.dtype).tiny
            signs = expected if name == "abs" else _unpacked(expected, operand.shape)
            flipped = (pinned.data.sign() if name == "abs" else pinned.data > 0) != signs
            pinned.data.masked_fill_(flipped.logical_and_(is_near), 0)
            pinned.data.add_(signs * flipped, alpha=tiny)
            result = proceed(func, (pinned, *args[1:]), kwargs).clone()
            # Only the slope is pinned. Other values would be rounded otherwise from here on, and
            # an error that depends on luck might not be the one that the batch has had.
            result.data.copy_(proceed(func, (operand.detach().clone(), *args[1:]), kwargs).data)
            in_place = name.endswith("_") or kwargs.get("inplace")
            return proceed(Tensor.copy_, (operand, result), {}) if in_place else result
        pinned = widen(operand).clone()
        pinned.data.copy_(expected.where(is_near, pinned.data))
        result = proceed(func, (pinned, *args[1:]), kwargs)
        keeps_dtype = operators.classes().get(func) not in ("wide", "probabilities")
        narrow = keeps_dtype and not mode.fp32
        return map_tensors(
            lambda each: each.to(operand.dtype) if narrow and each.is_floating_point() else each,
            result,
        )

    def _twin(self, name: str, operand: Tensor) -> tuple[Tensor, Tensor]:
        """The record of this operand in fp32, and whether the two are near.

        It is found by its values, as a checkpoint repeats calls in an order of its own.
        """
        samples, wholes = self._operands[name, operand.shape, operand.device]
        found = sample(operand)
        distances = (samples.nan_to_num(0, 0, 0) - found.nan_to_num(0, 0, 0)).norm(dim=1)
        nearest = distances.argmin(0, keepdim=True)
        expected, whole = (each.index_select(0, nearest)[0] for each in (samples, wholes))
        expected, found = (expected, found) if name in _KINKS else (whole, operand)
        shown = expected.abs() < torch.finfo(torch.float16).max  # Not masked.
        spread, count = expected.where(shown, 0), shown.sum()
        if name not in _KINKS:
            spread = (spread - (spread.sum() / count).where(count > 1, 0)).where(shown, 0)
        return whole, (found - expected).where(shown, 0).norm() <= self._tolerance * spread.norm()


def _l1_loss(observe: Proceed, proceed: Proceed, args: Args, kwargs: Kwargs) -> Tensor:
    """With its kink where an observer sees it."""
    distance = observe(Tensor.abs, (widen(args[0]) - widen(args[1]),), {})
    return proceed(
        F.l1_loss, (distance, distance.new_zeros(()).expand_as(distance), *args[2:]), kwargs
    )


def _sides(name: str, operand: Tensor) -> Tensor:
    """On which side of a kink each element is. Only ``abs`` has a third slope, at exactly zero."""
    return operand.sign().to(torch.int8) if name == "abs" else _packed(operand > 0)


def _packed(flags: Tensor) -> Tensor:
    rows = F.pad(flags.flatten(), (0, -flags.numel() % 8)).view(torch.uint8).view(-1, 8)
    return (rows * _bits(flags)).sum(1, dtype=torch.uint8)


def _unpacked(packed: Tensor, shape: torch.Size) -> Tensor:
    return (packed[:, None] & _bits(packed)).bool().flatten()[: shape.numel()].view(shape)


def _bits(like: Tensor) -> Tensor:
    return 1 << torch.arange(8, dtype=torch.uint8, device=like.device)


def _decides(name: str, args: Args) -> bool:
    if not ((name in _DECISIONS or name in _KINKS) and args and floats_in(args[0])):
        return False
    fits = isinstance(args[0], Tensor) and (name in _KINKS or args[0].numel() <= _MOST_PINNED)
    return fits and args[0].dtype is not torch.float64 and _is_models()


def _is_models() -> bool:
    """Whether the intercepted call is the model's own, with values that can be read."""
    return not (modes.function_transforms_active() or called_by_fsdp())
