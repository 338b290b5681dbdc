"""``diagnose``: one pass in fp32 for the ranges, and one as ``model.half()`` for what breaks."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.compat import modes
from safetrain.inference import magnitudes
from safetrain.inference.checked import CheckedRun
from safetrain.inference.copies import frozen_copy, tree_of
from safetrain.inference.diagnosis import Diagnosis, ModuleRange, Overflow
from safetrain.inference.examples import Examples, Outputs
from safetrain.inference.magnitudes import FP16_MAX
from safetrain.precision import plan
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, Rule
from safetrain.precision.policy import Policy
from safetrain.precision.scope import table
from safetrain.precision.tree import ROOT, ModelTree
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    floats_in,
    is_dense_float,
    map_tensors,
    tensors_in,
)

_ROUNDS_TO_ZERO = 2.0**-25  # Half of fp16's smallest number.


@torch.inference_mode(False)
def diagnose(model: nn.Module, examples: Iterable[Any]) -> Diagnosis:
    """Each module's ranges against fp16's, and the first overflow that ``model.half()`` meets.

    Each example is a tensor, a tuple of arguments or a dict of keyword arguments. The model may be
    in fp32 or in 16 bits. Copies of it run in eval mode, and it is left as it is.
    """
    tree = tree_of(model)
    calls = Examples(examples, tree.device())
    activations, reference = _fp32_pass(tree, calls)
    halved = _HalvedRun(tree)
    error = calls.error(halved.call_model, reference)
    if any(tensor.isnan().any() for tensor in tensors_in(reference)):
        error = math.inf
    weights = {name: _weights(module) for name, module in tree.modules.items()}
    modules = [
        _range_of(name, activations.get(name), weights[name])
        for name in dict.fromkeys([*activations, *filter(weights.get, weights)])
    ]
    overflow = _stored_overflow(weights) or halved.first_overflow()
    return Diagnosis(type(tree.modules[ROOT]).__name__, len(calls), modules, overflow, error)


@dataclass
class _Activations:
    peak: float = 0.0
    non_zero: int = 0
    lost: int = 0

    def add(self, tensor: Tensor) -> None:
        self.peak = max(self.peak, magnitudes.peak(tensor))
        non_zero = tensor != 0
        self.non_zero += int(non_zero.sum())
        self.lost += int((non_zero & (tensor.abs() <= _ROUNDS_TO_ZERO)).sum())


def _fp32_pass(tree: ModelTree, examples: Examples) -> tuple[dict[str, _Activations], Outputs]:
    engine = Engine(frozen_copy(tree, tree.modules), Policy(fp32_modules=["*"]))
    activations: dict[str, _Activations] = defaultdict(_Activations)

    def observe(name: str, module: nn.Module, args: Any, output: Any) -> None:
        with modes.without_torch_function():
            for tensor in floats_in(output):
                activations[name].add(tensor)

    for name, module in engine.tree.modules.items():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_hook(functools.partial(observe, name))
    return activations, examples.reference(CheckedRun(engine).call_model)


class _HalvedRun(CheckedRun):
    """Runs a copy as ``model.half()`` would: nothing is widened, and nothing is repaired."""

    def __init__(self, tree: ModelTree) -> None:
        model = frozen_copy(tree, ())
        super().__init__(Engine(model, Policy(fp32_distributions=False)), repairs=False)
        model.half()  # The buffers too, which a copy keeps in fp32.
        setup = self.engine.setup
        setup.rules = {func: _as_written(rule) for func, rule in setup.rules.items()}

    def call_model(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.run(lambda: map_tensors(_halved, (args, kwargs)))
        return super().call_model(*args, **kwargs)

    def first_overflow(self) -> Overflow | None:
        site = next(iter(self.sites.values()), None)
        if site is None or site.operator is None or site.magnitude is None:
            return None
        if site.place == plan.LOSS:  # Only the cast of the inputs runs outside the model.
            return Overflow(ROOT, "input", site.magnitude)
        return Overflow(site.place, site.operator, site.magnitude)


@functools.cache
def _as_written(rule: Rule) -> Rule:
    """With the flag off, a rule keeps its operands' dtype and only picks a fast kernel."""

    def unswitched(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
        with table(mode, on=False):
            return rule(mode, func, args, kwargs)

    return unswitched


def _halved(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float16) if tensor.is_floating_point() else tensor


def _weights(module: nn.Module) -> dict[str, float]:
    """The largest magnitude in each parameter and buffer. A ``.half()`` may have left an inf."""
    named = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {
        name: math.inf if _has_overflowed(tensor) else magnitudes.peak(tensor)
        for name, tensor in named
        if is_dense_float(tensor)
    }


def _has_overflowed(tensor: Tensor) -> bool:
    may_be_mask = not isinstance(tensor, nn.Parameter)
    return bool((tensor.isposinf() if may_be_mask else tensor.isinf()).any())


def _stored_overflow(weights: dict[str, dict[str, float]]) -> Overflow | None:
    """These overflow in ``.half()`` itself, before any operator runs."""
    for place, sizes in weights.items():
        for name, size in sizes.items():
            if size > FP16_MAX:
                return Overflow(place, name, size)
    return None


def _range_of(name: str, seen: _Activations | None, weights: dict[str, float]) -> ModuleRange:
    activation, weight = seen.peak if seen else None, max(weights.values(), default=None)
    largest = max(activation or 0.0, weight or 0.0)
    underflow = seen.lost / seen.non_zero if seen and seen.non_zero else 0.0
    headroom = FP16_MAX / largest if largest else math.inf
    return ModuleRange(name, activation, weight, headroom, underflow)
