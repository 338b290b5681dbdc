"""Peak memory after each tenth of a run that is ten times a recipe's default length.

    python scripts/benchmarks/long_run_memory.py [KEY=VALUE ...]      (default: recipe=edsr)

Exits with an error if the peak grows by more than 5% after the default length.
"""

import resource
import sys
import tempfile
from collections.abc import Mapping
from typing import Any, ClassVar

import safetrain
from safetrain.__main__ import main as safetrain_main

LENGTHS, ALLOWED_GROWTH = 10, 0.05


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


class PeakMemory(safetrain.Logger):
    every: ClassVar[int]
    peaks: ClassVar[list[float]] = []

    def log(self, row: Mapping[str, Any]) -> None:
        if row["kind"] == "train" and row["step"] % self.every == 0:
            self.peaks.append(peak_megabytes())
            print(f"step {row['step']}: peak {self.peaks[-1]:.0f} MB", flush=True)


def main() -> None:
    settings = sys.argv[1:] or ["recipe=edsr"]
    PeakMemory.every = safetrain.load_config(*settings).trainer.max_steps
    longer = [f"trainer.max_steps={LENGTHS * PeakMemory.every}", "trainer.progress=false"]
    with tempfile.TemporaryDirectory() as folder:
        watched = [f"output_dir={folder}", f"trainer.loggers=[{__name__}.PeakMemory]"]
        if status := safetrain_main([*settings, *longer, *watched]):
            sys.exit(status)
    growth = peak_megabytes() / PeakMemory.peaks[0] - 1
    print(f"with the report written: peak {peak_megabytes():.0f} MB, {growth:+.1%}")
    sys.exit(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    main()
