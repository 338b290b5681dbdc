"""Finds the line at which a script takes the sine of angles that 16 bits have already spoilt.

A rotary table that the model's own code has built in 16 bits has no fp32 original to go back to,
and the audit's fp32 pass reads the same table, so only the script's author can mend it.
"""

from __future__ import annotations

import inspect
from functools import partial
from types import FrameType

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safetrain.compat import compiler, dispatch, modes
from safetrain.guard.events import logger
from safetrain.precision.mode import active_mode
from safetrain.precision.policy import dtype_name
from safetrain.runtime.tensors import HALF, Args

_ANGLE_POSITIONS = {"sin": 0, "cos": 0, "polar": 1}
# In radians. A sine is then wrong by half its range. bf16 gets there at 128, and fp16 at 1,024.
_SPOILT = 0.5


class RoundedAngles:
    """Watches until the first update, by which a table has been built and used."""

    def __init__(self) -> None:
        self.faults: dict[str, str] = {}  # By function, as a sine and a cosine go together.
        self._sizes: dict[str, int] = {}  # The most angles that have been read on each line.
        lookers = {name: partial(self._passed, at) for name, at in _ANGLE_POSITIONS.items()}
        self._kernels = [dispatch.preparing(lookers)]
        register_optimizer_step_pre_hook(lambda *call: self._kernels.clear())

    def _passed(self, position: int, args: Args) -> Args:
        self._look(args[position])
        return args

    @compiler.never_compile_alone
    def _look(self, angles: Tensor) -> None:
        is_plain = type(angles) is Tensor and angles.layout is torch.strided
        if not is_plain or angles.is_nested or angles.is_meta or angles.requires_grad:
            return
        if modes.function_transforms_active() or (frame := _scripts_frame()) is None:
            return
        if (source := _rounded_source(angles, frame)) is None:
            return
        code, (what, dtype) = frame.f_code, source
        line, function = f"{code.co_filename}:{frame.f_lineno}", code.co_qualname
        if function in self.faults or angles.numel() <= self._sizes.get(line, 0):
            return
        self._sizes[line], largest = angles.numel(), float(angles.abs().max())
        if (error := largest * torch.finfo(dtype).eps / 2) >= _SPOILT:
            self.faults[function] = (
                f"{line}, in {function}: angles of up to {largest:,.0f} are wrong by up to "
                f"{error:.2g} radians, since {what} in {dtype_name(dtype)}; build the table and "
                "its angles in fp32"
            )
            logger.warning(self.faults[function])


def _rounded_source(angles: Tensor, frame: FrameType) -> tuple[str, torch.dtype] | None:
    """A constant vector of the calling module, or else the angles themselves."""
    if isinstance(module := frame.f_locals.get("self"), nn.Module):
        held = *module.named_buffers(recurse=False), *module.named_parameters(recurse=False)
        for name, each in (*held, *vars(module).items()):
            is_constant = isinstance(each, Tensor) and not each.requires_grad
            if is_constant and each.dtype in HALF and _is_a_factor(each, angles):
                return f"{name} is kept", each.dtype
    # The audit finds what a guarded call rounds.
    is_rounded = angles.dtype in HALF and active_mode() is None
    return ("they are computed", angles.dtype) if is_rounded else None


def _is_a_factor(table: Tensor, angles: Tensor) -> bool:
    """Rotary code has one angle for each frequency, or two."""
    return table.dim() == 1 and not {len(table), 2 * len(table)}.isdisjoint(angles.shape[-1:])


def _scripts_frame() -> FrameType | None:
    frame = inspect.currentframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(("torch.", "safetrain.")):
        frame = frame.f_back
    return frame
