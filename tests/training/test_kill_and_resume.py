"""The short version of the SIGKILL script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training import toy

ROOT = Path(__file__).parents[2]
SCRIPT = """
import runpy, pytest
from tests.training import toy
toy.leave_out_charts(pytest.MonkeyPatch())
runpy.run_path("scripts/benchmarks/kill_and_resume.py", run_name="__main__")
"""


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_bits():
    settings = [
        *toy.BASE,
        "trainer.max_steps=12",
        "trainer.checkpoint_every=2",
        "trainer.workers=1",
    ]
    script = [sys.executable, "-c", SCRIPT, "--kills", "4"]
    result = subprocess.run(
        [*script, "trainer_class=tests.training.toy.Toy", *settings],
        cwd=ROOT,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count(": same") == 4
