"""The words in which the guard reports."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from safetrain.guard.repair.locate import Site, quoted
from safetrain.precision import plan
from safetrain.precision.engine import Engine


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


def fp32_entries(engine: Engine, more: Sequence[str]) -> list[str]:
    """The ``fp32_modules`` that start a run with today's fp32 places and ``more``."""
    return list(dict.fromkeys([*engine.policy.fp32_modules, *engine.promoted, *more]))


def own_error(error: Exception) -> str:
    return f"safetrain could not guard this model ({quoted(error)})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"
