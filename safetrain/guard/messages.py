"""The words in which the guard reports."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

import torch

from safetrain.guard.locate import Site, quoted
from safetrain.precision import plan
from safetrain.precision.engine import Engine

# Hydra reads an entry that is not of this form as a number, or refuses it, unless it is quoted.
_PLAIN_ENTRY = re.compile(r"(?=.*[A-Za-z])[\w.:*?-]+")


def name(site: Site) -> str:
    words = {plan.LOSS: "the loss code", plan.ROOT: "the root module"}.get(site.place, site.place)
    return f"{words} ({site.operator})" if site.operator else words


def fault(engine: Engine, site: Site) -> str:
    """What a place does in 16 bits."""
    limit = torch.finfo(engine.setup.dtype).max
    if site.error is not None:
        return f"raises in {engine.dtype} ({site.error})"
    if site.magnitude is None or site.magnitude <= limit:
        return f"is not finite in {engine.dtype}, but is in fp32"
    subject = "has a gradient of" if site.in_backward else "reached"
    return f"{subject} {_number(site.magnitude)}, above {engine.dtype}'s {_number(limit)}"


def override(engine: Engine, more: Sequence[str]) -> str:
    """The command-line override that starts a run with today's fp32 places and ``more``."""
    entries = dict.fromkeys([*engine.policy.fp32_modules, *engine.promoted, *more])
    quoted = (each if _PLAIN_ENTRY.fullmatch(each) else json.dumps(each) for each in entries)
    return f"'precision.fp32_modules=[{','.join(quoted)}]'"


def own_error(error: Exception) -> str:
    return f"safetrain could not guard this model ({quoted(error)})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"
