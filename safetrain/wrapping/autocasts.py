"""What the caller's ``torch.autocast`` blocks say of a call."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch

from safetrain.compat import autograd, compiler, modes
from safetrain.precision import compiled
from safetrain.precision.mode import active_mode
from safetrain.runtime.tensors import HALF, Function

# For each open block since `take_over`, the dtype that the script has asked for there, if any.
_asked: ContextVar[tuple[torch.dtype | None, ...]] = ContextVar("asked", default=(None,))


def chosen_dtype(device: str, forwards: list[Function]) -> torch.dtype | None:
    """That of the 16-bit block around the caller, or else around a forward, as accelerate's."""
    own = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    found = own, _asked.get()[-1], *map(modes.decorating_autocast, forwards)
    return next((each for each in found if each in HALF), None)


def is_kept_in_fp32() -> bool:
    """Whether a script has switched autocast off here, inside a block that it had switched on."""
    return _asked.get()[-1] is torch.float32


def take_over() -> None:
    """From now on, a 16-bit block chooses the models' dtype, and runs the code between in fp32."""
    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

    def entered(block: torch.autocast) -> Any:
        result, device, asked = enter(block), block.device, _asked.get()[-1]
        if active_mode() is None and compiled.running.get() is None:
            if not torch.is_autocast_enabled(device):
                is_recomputing = autograd.running_backward() is not None
                asked = asked if is_recomputing else asked and torch.float32
            elif (dtype := torch.get_autocast_dtype(device)) in HALF:
                asked = dtype
                torch.set_autocast_dtype(device, torch.float32)  # It still reconciles operands.
        _asked.set((*_asked.get(), asked))
        return result

    def left(block: torch.autocast, *exception: Any) -> Any:
        _asked.set(_asked.get()[:-1] or (None,))
        return leave(block, *exception)

    for name, method in {"__enter__": entered, "__exit__": left}.items():
        setattr(torch.autocast, name, compiler.never_compile_alone(method))
