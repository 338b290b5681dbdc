"""Fixes a frozen copy's dtypes with nothing else around it, so that a tracer can follow it.

The operator table casts as it does under the guard. No result is read, and no call is replayed.
"""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Collection
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from safetrain.inference.stand_ins import StandIn
from safetrain.precision import compiled
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, Rule, Setup, active_mode
from safetrain.precision.plan import Plan
from safetrain.precision.policy import Policy
from safetrain.precision.scope import call_in_scope, call_place, table
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    map_tensors,
    map_tuples,
    tensors_in,
    widen,
)

_DEVICES = ("cpu", "cuda", "mps", "xpu")
_READING_WEIGHTS = ("matmul", "layer", "recurrent", "grouped", "attention_layer")
# The exporter takes fused attention apart, so that its scores would have to fit in fp16. And it
# folds a batch norm's fp32 statistics into an fp16 convolution, which makes an invalid file.
_WIDE_IN_ONNX = ("attention", "batch_norm")


def fix_dtypes(model: nn.Module, fp32_places: Collection[str]) -> nn.Module:
    """Make each of ``model``'s modules cast for itself, whoever calls it."""
    caster = _Caster(frozenset(fp32_places))
    for place, module in ModelTree(model).modules.items():
        if not isinstance(module, torch.jit.ScriptModule):
            _CastingForward(caster, place, module)
        _leave_fast_path(module)
    return model


def _leave_fast_path(module: nn.Module) -> None:
    """Compiled, torch's transformer layers miss the mode, and would run as one fused operator."""
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False
    elif isinstance(module, nn.MultiheadAttention):  # A hook here also stops the layer around it.
        module.register_forward_pre_hook(_query_apart, with_kwargs=True)


def _query_apart(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The fast path is only for a query that is the key."""
    if not is_dynamo_compiling():
        return args, kwargs
    if args:
        return (args[0][...], *args[1:]), kwargs
    return args, {**kwargs, "query": kwargs["query"][...]}


class _Caster:
    """What one model's modules share. It knows no tensor by its id, as tracers swap them."""

    def __init__(self, fp32_places: frozenset[str]) -> None:
        self.plan, self.setup = Plan(fp32_places, frozenset(), frozenset()), _setup()
        # The compiler cannot follow the making of a mode, and leaves no state in one.
        self.compiled_modes = {device: self.mode_on(device) for device in _DEVICES}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Caster, (self.plan.places,)

    def mode_on(self, device: str) -> PrecisionMode:
        return PrecisionMode(Setup(**{**vars(self.setup), "device": device}), self.plan)


class _CastingForward(StandIn):
    def __init__(self, caster: _Caster, place: str, module: nn.Module) -> None:
        super().__init__(module)
        self.caster, self.place = caster, place

    @property
    def __code__(self) -> CodeType:
        """``torch.export`` reads it."""
        return inspect.unwrap(self.__wrapped__).__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = active_mode()
        if mode is not None and mode.plan is self.caster.plan:
            return call_place(mode, self.place, self._original(), args, kwargs)
        device = _device_of(self.module, args, kwargs)
        args = map_tuples(widen, args)
        kwargs = {name: map_tuples(widen, value) for name, value in kwargs.items()}
        if is_dynamo_compiling() and device in _DEVICES:
            return self._outermost(self.caster.compiled_modes[device], args, kwargs)
        mode = self.caster.mode_on(device)
        outer = compiled.running.set(mode)  # For the graphs after a graph break.
        try:
            return self._outermost(mode, args, kwargs)
        finally:
            compiled.running.reset(outer)

    def _outermost(self, mode: PrecisionMode, args: Args, kwargs: Kwargs) -> Any:
        with table(mode, on=True), mode:
            result = call_place(mode, self.place, self._original(), args, kwargs)
        return map_tensors(widen, result)

    def _original(self) -> Function:
        """Not a bound method, which the compiler would look up again by name, and find this."""
        if self.replaced is not None:
            return self.replaced
        return functools.partial(type(self.module).forward, self.module)


def _device_of(module: nn.Module, args: Args, kwargs: Kwargs) -> str:
    """The type of device whose autocast flag switches the table."""
    for tensor in itertools.chain(module.parameters(), tensors_in((args, kwargs))):
        if not tensor.is_meta:
            return tensor.device.type
    return "cpu"


@functools.cache
def _setup() -> Setup:
    setup = Engine(nn.Module(), Policy()).setup
    named = setup.rules_by_name
    changed = {named[name]: _widened_if(_has_fp32_weight, named[name]) for name in _READING_WEIGHTS}
    changed |= {named[name]: _widened_if(_is_for_onnx, named[name]) for name in _WIDE_IN_ONNX}
    setup.rules = {func: changed.get(rule, rule) for func, rule in setup.rules.items()}
    setup.rules_by_name = {name: changed.get(rule, rule) for name, rule in named.items()}
    setup.half_parameters = True
    return setup


def _widened_if(condition: Function, rule: Rule) -> Rule:
    def chosen(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if mode.fp32 or not condition(args, kwargs):
            return rule(mode, func, args, kwargs)
        return call_in_scope(mode, True, rule, (mode, func, args, kwargs), {})

    return chosen


def _has_fp32_weight(args: Args, kwargs: Kwargs) -> bool:
    """A layer may be kept in fp32 whose parent calls ``F.linear`` for it."""
    operands: list[Tensor] = list(tensors_in((args, kwargs)))
    return any(isinstance(each, nn.Parameter) and each.dtype is torch.float32 for each in operands)


def _is_for_onnx(args: Args, kwargs: Kwargs) -> bool:
    return not is_dynamo_compiling() and torch.onnx.is_in_onnx_export()
