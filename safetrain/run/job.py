"""What a process is to do with a script. It is plain data, since other processes are sent it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

FP32, CONTROL, AMP, SAFETRAIN = "fp32", "fp32, nudged", "torch.amp", "safetrain"
SETTLED = "torch.amp, settled"  # From the loss scale to which its first run has fallen.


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
    amp_backoffs: int = 0  # How often torch.amp's loss scale is halved before the first step.
    notes_own_writes: bool = False  # In a comparison that cannot watch system calls.
    seed: int = 0

    def arguments(self) -> list[str]:
        """With these, Python does this job."""
        return ["-m", "safetrain.run.worker", json.dumps(asdict(self))]
