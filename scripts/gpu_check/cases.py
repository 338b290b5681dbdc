"""The job that runs one of the tests' cases."""

import gc

import torch

from gpu_check.worker import Link
from tests.cases.suites import ALL_CASES


def run(link: Link, name: str) -> None:
    torch.distributions.Distribution.set_default_validate_args(True)  # Compiling turns it off.
    try:
        ALL_CASES[name]("cuda")
    finally:
        if name.startswith("device/tight_memory"):  # The device is shared with large models.
            gc.collect()
            torch.cuda.empty_cache()
