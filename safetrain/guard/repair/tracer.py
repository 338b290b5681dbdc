"""Follows an fp32 pass: each place's largest value, and the first result that is not finite."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.compat import modes
from safetrain.guard.repair.locate import Site
from safetrain.guard.state.writes import called_by_fsdp
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.operators import operator_name
from safetrain.precision.scope import running_place
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    floats_in,
    largest_finite,
    map_call,
    tensors_in,
)

# These hand a tensor's values to Python, which may raise an error of its own about them.
_READS = {"bool", "item", "float", "int", "index", "tolist", "numpy", "array", "equal", "allclose"}
_DIFFERENTIATION = {"backward", "grad"}


class Tracer(Observer):
    """An origin is the site at which a NaN or an inf appears. Its ``error`` says how."""

    inspects = True

    def __init__(self, tree: ModelTree) -> None:
        self._tree = tree
        self.peaks: dict[str, Site] = {}
        # The latest up to the first NaN, as an earlier inf may have been a mask.
        self.forward_origin: Site | None = None
        self.backward_origin: Site | None = None
        # Whether a bad value explains an error: it made an operator fail, or was read last.
        self.explains_error = self._has_met_nan = False
        # Tensors that are not finite, and the indices and flags that are computed from those.
        self._bad = WeakIdKeyDictionary()

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        name = operator_name(func)
        unseen = name == "get" or name in _DIFFERENTIATION or mode.in_backward()
        if unseen or modes.function_transforms_active() or called_by_fsdp():
            return proceed(func, args, kwargs)
        site = Site(running_place(self._tree), name)
        operands = [(each, _non_finite(each)) for each in tensors_in((args, kwargs))]
        is_given_bad = any(kind if floats_in(x) else x in self._bad for x, kind in operands)
        inputs = [(each, kind) for each, kind in operands if kind and each not in self._bad]
        try:
            result = proceed(func, args, kwargs)
        except Exception:
            self._note_inputs(site, inputs)
            self.explains_error = is_given_bad and not _fails_by_shape(func, args, kwargs)
            raise
        results = [] if "empty" in name else [*tensors_in(args[0] if name == "setitem" else result)]
        if name in _READS and not results:
            self.explains_error = is_given_bad
        if results or name in _READS:  # Not a question such as dim().
            self._note_inputs(site, inputs)
        for tensor in results:
            if kind := _non_finite(tensor):
                self._note(tensor, kind, None if is_given_bad else site, f"{name} produced")
            if floats_in(tensor):
                self._peak(tensor, site, in_backward=False)
            elif is_given_bad:
                self._bad[tensor] = True
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_hook(functools.partial(self._differentiated, site))
        return result

    def _note_inputs(self, site: Site, inputs: list[tuple[Tensor, str]]) -> None:
        for tensor, kind in inputs:
            named = self._tree.named_parameters().items()
            name = next((f"parameter {key}" for key, each in named if each is tensor), None)
            source = name or f"an input of shape {tuple(tensor.shape)}"
            self._note(tensor, kind, site, f"{source} to {site.operator} contains")

    def _note(self, tensor: Tensor, kind: str, origin: Site | None, how: str) -> None:
        self._bad[tensor] = True
        if origin is not None and not self._has_met_nan:
            self.forward_origin = dataclasses.replace(origin, error=f"{how} {kind}")
        self._has_met_nan |= kind == "NaN"

    def _differentiated(self, site: Site, given: Any, received: Any) -> None:
        for gradient in floats_in((given, received)):
            self._peak(gradient, site, in_backward=True)
            if self.backward_origin is None and (kind := _non_finite(gradient)):
                how = f"the gradient of {site.operator} is {kind}"
                self.backward_origin = dataclasses.replace(site, error=how)

    def _peak(self, tensor: Tensor, site: Site, *, in_backward: bool) -> None:
        magnitude, known = largest_finite(tensor), self.peaks.get(site.place)
        if known is None or magnitude > (known.magnitude or 0):
            self.peaks[site.place] = Site(site.place, site.operator, magnitude, in_backward)


def _fails_by_shape(func: Function, args: Args, kwargs: Kwargs) -> bool:
    """Whether a call fails on tensors that have no values too, so that values are not to blame."""
    try:
        args, kwargs = map_call(lambda tensor: tensor.detach().to("meta"), args, kwargs)
        with modes.without_autocast():
            func(*args, **kwargs)
    except NotImplementedError:  # It needs values.
        return False
    except Exception:
        return True
    return False


def _non_finite(tensor: Tensor) -> str | None:
    with torch.no_grad():
        if not floats_in(tensor) or tensor.isfinite().all():
            return None
        return "NaN" if tensor.isnan().any() else "inf"
