"""A seeded part of PyTorch's own operator and module databases, under the table and in fp32.

Importing them changes torch's global state, so they run in a process of their own.
"""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_nothing_raises_or_loses_a_write_where_fp32_does_not():
    command = [sys.executable, "-m", "tests.precision.torch_databases"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(run.stdout.split()[0]) > 500
