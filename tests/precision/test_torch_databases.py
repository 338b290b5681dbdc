"""A seeded part of PyTorch's own operator and module databases, under the table and in fp32.

Importing them changes torch's global state, so they run in a process of their own.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cases.device import is_simulated


def calls_checked(module, *arguments):
    command = [sys.executable, "-m", f"tests.precision.{module}", *arguments]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return int(run.stdout.split()[0])


@pytest.mark.slow
def test_nothing_raises_or_loses_a_write_where_fp32_does_not():
    assert calls_checked("torch_databases") > 500


@pytest.mark.slow
def test_what_is_trusted_on_a_cpu_has_the_tables_bits():
    assert calls_checked("trusted_operators", "cpu") > 3000


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_what_is_trusted_on_cuda_has_the_tables_bits():
    assert calls_checked("trusted_operators", "cuda", *["simulated"] * is_simulated()) > 3000
