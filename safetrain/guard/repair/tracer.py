"""Follows an fp32 pass: each place's largest value, and where non-finite values begin and lead."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.compat import modes
from safetrain.guard.repair.locate import Site, operator_name
from safetrain.guard.state.writes import called_by_fsdp
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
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


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value came from."""

    site: Site
    description: str
    is_nan: bool


class Tracer(Observer):
    """An index or a flag that is computed from a non-finite value inherits that value's origin."""

    inspects = True

    def __init__(self, tree: ModelTree) -> None:
        self._tree = tree
        self.peaks: dict[str, Site] = {}
        self.forward_origin: Origin | None = None  # Of the latest non-finite value, NaN first.
        self.backward_origin: Origin | None = None
        # Whether such a value explains an error: it made an operator fail, or was read last.
        self.explains_error = False
        self._origins = WeakIdKeyDictionary()

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        name = operator_name(func)
        unseen = name == "get" or name in _DIFFERENTIATION or mode.in_backward()
        if unseen or modes.function_transforms_active() or called_by_fsdp():
            return proceed(func, args, kwargs)
        site = Site(running_place(self._tree), name)
        found = [self._origin_of(each, site) for each in tensors_in((args, kwargs))]
        inherited = _worst([origin for origin in found if origin is not None])
        try:
            result = proceed(func, args, kwargs)
        except Exception:
            self._note(inherited)
            self.explains_error = inherited is not None and not _fails_by_shape(func, args, kwargs)
            raise
        results = list(tensors_in(args[0] if name == "setitem" else result))
        if name in _READS and not results:
            self.explains_error = inherited is not None
        if results or name in _READS:  # Not a question such as dim().
            self._note(inherited)
        if "empty" not in name:
            for tensor in results:
                self._follow(tensor, site, inherited)
        return result

    def _follow(self, tensor: Tensor, site: Site, inherited: Origin | None) -> None:
        if not floats_in(tensor):
            if inherited is not None:
                self._origins[tensor] = inherited
            return
        self._peak(tensor, site, in_backward=False)
        if kind := _non_finite(tensor):
            made = Origin(site, f"{site.operator} produced {kind}", kind == "NaN")
            self._origins[tensor] = inherited or made
            self._note(inherited or made, is_nan=kind == "NaN")
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_hook(lambda given, got: self._differentiated(site, given, got))

    def _differentiated(self, site: Site, given: Any, received: Any) -> None:
        gradients = floats_in((given, received))
        for gradient in gradients:
            self._peak(gradient, site, in_backward=True)
        kind = next(filter(None, map(_non_finite, gradients)), None)
        if kind and self.backward_origin is None:
            description = f"the gradient of {site.operator} is {kind}"
            self.backward_origin = Origin(site, description, kind == "NaN")

    def _origin_of(self, tensor: Tensor, site: Site) -> Origin | None:
        if not floats_in(tensor):
            return self._origins.get(tensor)
        if not (kind := _non_finite(tensor)):
            return None
        if tensor in self._origins:
            return self._origins[tensor]
        named = self._tree.named_parameters().items()
        name = next((f"parameter {key}" for key, each in named if each is tensor), None)
        source = name or f"an input of shape {tuple(tensor.shape)}"
        return Origin(site, f"{source} to {site.operator} contains {kind}", kind == "NaN")

    def _note(self, origin: Origin | None, *, is_nan: bool = False) -> None:
        if origin is not None:
            origin = Origin(origin.site, origin.description, origin.is_nan or is_nan)
            known = [self.forward_origin] if self.forward_origin else []
            self.forward_origin = _worst([*known, origin])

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


def _worst(origins: list[Origin]) -> Origin | None:
    """The first NaN, else the last inf: an earlier inf may have been a mask."""
    return next((each for each in origins if each.is_nan), origins[-1] if origins else None)


def _non_finite(tensor: Tensor) -> str | None:
    with torch.no_grad():
        if tensor.isfinite().all():
            return None
        return "NaN" if tensor.isnan().any() else "inf"
