"""Modes for the passes that investigate a failed batch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safetrain.guard import locate
from safetrain.guard.batch import Batch, BatchMode
from safetrain.guard.locate import Site
from safetrain.precision import torch_private
from safetrain.precision.casting import Args, Function, Kwargs, tensors_in


class OverflowFinder(BatchMode):
    """Repairs each overflow as it happens, so that one pass finds them all."""

    inspects = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        # An fp32 result on one rank alone would not fit a collective in the user's loss.
        self._repairs = not batch.ranks.many
        self.sites: dict[str, Site] = {}

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        return locate.checked_call(self, func, args, kwargs or {}, self._record)

    def _record(self, operator: str, magnitude: float) -> bool:
        place = locate.current_place(self.tree)
        self.sites.setdefault(place, Site(place, operator, magnitude))
        return self._repairs


@dataclass(frozen=True)
class Origin:
    """Where a non-finite value came from."""

    site: Site
    description: str
    is_nan: bool


class Tracer(BatchMode):
    """Follows an fp32 pass: each place's largest value, and where non-finite values begin."""

    inspects = True

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch)
        self.peaks: dict[str, Site] = {}
        self.forward_origin: Origin | None = None  # Of the latest non-finite value, NaN first.
        self.backward_origin: Origin | None = None
        self._origins: dict[int, tuple[Tensor, Origin]] = {}

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        name = locate.operator_name(func)
        in_backward = self.earlier is not None
        unseen = in_backward or name == "get" or locate.called_by_fsdp()
        if unseen or torch_private.function_transforms_active():
            return super().__torch_function__(func, types, args, kwargs)
        site = Site(locate.current_place(self.tree), name)
        found = [self._origin_of(each, site) for each in _floats((args, kwargs))]
        inherited = _worst([origin for origin in found if origin is not None])
        try:
            result = super().__torch_function__(func, types, args, kwargs)
        except Exception:
            self._note(inherited)
            raise
        if next(tensors_in(result), None) is not None:  # Not a question such as dim().
            self._note(inherited)
        if "empty" not in name:
            for tensor in _floats(args[0] if name == "setitem" else result):
                self._follow(tensor, site, inherited)
        return result

    def _follow(self, tensor: Tensor, site: Site, inherited: Origin | None) -> None:
        self._peak(tensor, site, in_backward=False)
        if kind := _non_finite(tensor):
            made = Origin(site, f"{site.operator} produced {kind}", kind == "NaN")
            self._origins[id(tensor)] = tensor, inherited or made
            self._note(inherited or made, is_nan=kind == "NaN")
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_hook(lambda given, got: self._differentiated(site, given, got))

    def _differentiated(self, site: Site, given: Any, received: Any) -> None:
        for gradient in _floats((given, received)):
            self._peak(gradient, site, in_backward=True)
        kind = next(filter(None, map(_non_finite, _floats((given, received)))), None)
        if kind and self.backward_origin is None:
            description = f"the gradient of {site.operator} is {kind}"
            self.backward_origin = Origin(site, description, kind == "NaN")

    def _origin_of(self, tensor: Tensor, site: Site) -> Origin | None:
        if not (kind := _non_finite(tensor)):
            return None
        if id(tensor) in self._origins:
            return self._origins[id(tensor)][1]
        named = self.tree.named_parameters().items()
        name = next((f"parameter {key}" for key, each in named if each is tensor), None)
        source = name or f"an input of shape {tuple(tensor.shape)}"
        return Origin(site, f"{source} to {site.operator} contains {kind}", kind == "NaN")

    def _note(self, origin: Origin | None, *, is_nan: bool = False) -> None:
        if origin is not None:
            origin = Origin(origin.site, origin.description, origin.is_nan or is_nan)
            known = [self.forward_origin] if self.forward_origin else []
            self.forward_origin = _worst([*known, origin])

    def _peak(self, tensor: Tensor, site: Site, *, in_backward: bool) -> None:
        magnitude = locate.largest_finite(tensor)
        known = self.peaks.get(site.place)
        if known is None or magnitude > (known.magnitude or 0):
            self.peaks[site.place] = Site(site.place, site.operator, magnitude, in_backward)


def _worst(origins: list[Origin]) -> Origin | None:
    """The first NaN, else the last inf: an earlier inf may have been a mask."""
    return next((each for each in origins if each.is_nan), origins[-1] if origins else None)


def _floats(values: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(values) if locate.is_dense_float(tensor)]


def _non_finite(tensor: Tensor) -> str | None:
    with torch.no_grad():
        if tensor.isfinite().all():
            return None
        return "NaN" if tensor.isnan().any() else "inf"
