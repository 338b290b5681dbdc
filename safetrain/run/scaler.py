"""The GradScaler that a script gets under ``safetrain.run``."""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from safetrain.compat import autograd, compiler
from safetrain.guard import gradients
from safetrain.runtime.tensors import HALF, Function, tensors_in
from safetrain.scaling.scaler import GradScaler

# Those that have scaled a loss, and that the script has not since asked to unscale, or by how much.
_scaling: weakref.WeakSet[GradScaler] = weakref.WeakSet()


class ScriptScaler(GradScaler):
    """Scales by 1 unless the script's own code has 16-bit gradients: wrapped models need no scale.

    So a script that clips or logs gradients before ``unscale_`` meets the true ones. Steps that
    are not finite are still skipped, and the state dict keeps a scale that suits torch.amp.
    """

    _is_needed: bool | None = None  # As the first loss has shown.

    def scale(self, outputs: Any) -> Any:
        if self._is_needed is None and self.is_enabled():
            roots = [each for each in tensors_in(outputs) if each.requires_grad]
            self._is_needed = not roots or any(map(_may_be_16_bit, gradients.survey(roots).nodes))
            self._publish()
        result = super().scale(outputs)
        if self._is_needed:
            _scaling.add(self)
        return result

    def unscale_(self, optimizer: Optimizer) -> None:
        _scaling.discard(self)
        super().unscale_(optimizer)

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        _scaling.discard(self)
        return super().step(optimizer, *args, **kwargs)

    def get_scale(self) -> float:
        _scaling.discard(self)
        return 1.0 if self._is_needed is False else super().get_scale()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state and {**state, "scale": self._loss_scale.value}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_is_needed": None}

    def _back_off(self) -> None:
        if self._is_needed:
            super()._back_off()

    def _succeed(self) -> None:
        if self._is_needed:
            super()._succeed()


class CudaGradScaler(ScriptScaler):
    """``torch.cuda.amp``'s spelling, which takes no device."""

    __init__ = functools.partialmethod(ScriptScaler.__init__, "cuda")


class CpuGradScaler(ScriptScaler):
    __init__ = functools.partialmethod(ScriptScaler.__init__, "cpu")


def replace_scalers() -> None:
    for owner, kind in {
        torch: ScriptScaler,
        torch.amp: ScriptScaler,
        torch.cuda.amp: CudaGradScaler,
        torch.cpu.amp: CpuGradScaler,
    }.items():
        vars(owner)["GradScaler"] = kind
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        clip = _warning_if_scaled(getattr(nn.utils, name))
        vars(nn.utils)[name] = vars(nn.utils.clip_grad)[name] = clip


def _warning_if_scaled(clip: Function) -> Function:
    @functools.wraps(clip)
    def clipping(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _scaling:
            text = "this clips scaled gradients; call scaler.unscale_(optimizer) before it"
            warnings.warn(f"safetrain: {text}", stacklevel=2)
        return clip(*args, **kwargs)

    return clipping


def _may_be_16_bit(node: Any) -> bool:
    dtypes = autograd.gradient_dtypes(node)
    return compiler.is_compiled_node(node) or any(each in HALF for each in dtypes)
