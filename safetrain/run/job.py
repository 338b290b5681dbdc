"""What a process is to do with a script. It is plain data, since other processes are sent it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

FP32, CONTROL, AMP, SAFETRAIN = "fp32", "fp32, nudged", "torch.amp", "safetrain"


@dataclass(frozen=True)
class Job:
    command: list[str]
    is_module: bool
    fields: dict[str, Any]  # Of the policy.
    contender: str = SAFETRAIN
    updates: int | None = None  # In a comparison, the script is stopped after this many.
    folder: str | None = None  # Where each process leaves its results, if they are wanted.
    amp_dtype: str = "fp16"  # That of torch.amp, whose rounding is also the size of the nudge.
    has_blocks: bool = False  # Whether the script is known to use torch.amp by itself.
