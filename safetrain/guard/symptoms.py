"""Which errors an overflow or a 16-bit tensor may have caused, so that a replay is worth trying."""

from __future__ import annotations

import re

import torch

from safetrain.runtime import frames

# What a NaN or a 16-bit tensor can make code raise. Anything else goes straight to the user.
_SYMPTOMS = (RuntimeError, ValueError, ArithmeticError, AssertionError, IndexError, TypeError)
_DTYPE = re.compile(r"\b(dtype|b?float16|fp16|bf16)\b", re.IGNORECASE)


def may_be_a_symptom(error: Exception) -> bool:
    """Kernel compilers have errors of their own. Any other, such as a timeout, is not repeated."""
    if isinstance(error, _SYMPTOMS) or type(error) is Exception:
        return True
    is_tritons = any(kind.__module__.startswith("triton") for kind in type(error).__mro__)
    return is_tritons or bool(_DTYPE.search(str(error))) or frames.arose_in_safetrain(error)


def is_alive(device: torch.device) -> bool:
    try:
        return device.type in ("cpu", "meta") or bool(torch.ones((), device=device))
    except torch.OutOfMemoryError:
        return True
    except RuntimeError:
        return False
