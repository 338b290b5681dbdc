"""The plumbing of scripts/gpu-check: its supervisor with toy jobs, and all of it when simulated."""

import collections
import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
TOY_JOBS = """
import os, pathlib, time

def hold(link): pass
def fail(link): raise ValueError("a | b")
def crash(link): os._exit(7)
def hang(link): time.sleep(60)

def crash_alone(link):
    with link.alone():
        os._exit(7)

def tick(link, file):
    while not os.path.exists(file + ".seen"):
        with open(file, "a") as ticks:
            ticks.write(".")
        time.sleep(0.005)

def watch(link, file):
    while not os.path.exists(file):
        time.sleep(0.01)
    with link.alone():
        time.sleep(0.1)
        before = os.path.getsize(file)
        time.sleep(0.2)
        after = os.path.getsize(file)
    pathlib.Path(file + ".seen").touch()
    assert before == after
"""
# Workers then start at once, with no need for the real one.
TOY_TORCH = "import types\nones = lambda *args, **kwargs: types.SimpleNamespace(item=lambda: 1)"


@pytest.fixture
def supervise(tmp_path, monkeypatch):
    """Runs lanes of toy jobs, each one job wide, and returns what results.json says of them."""
    (tmp_path / "toy.py").write_text(TOY_JOBS)
    (tmp_path / "torch.py").write_text(TOY_TORCH)
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (SCRIPTS, tmp_path))))
    module = importlib.import_module("gpu_check.supervisor")

    def run(*lanes, seconds=30, arguments=()):
        jobs = [[module.Job(f"toy/{n}/door", f"toy:{n}", arguments) for n in ns] for ns in lanes]
        results = module.Results(tmp_path, "", [job.name for lane in jobs for job in lane])
        queues = [module.Lane(collections.deque(lane), 1) for lane in jobs]
        with (tmp_path / "log.txt").open("wb") as log:
            module.Supervisor(queues, results, log).run(time.monotonic() + seconds)
        saved = json.loads((tmp_path / "results.json").read_text())["jobs"]
        return {name.split("/")[1]: job.get("error", job["outcome"]) for name, job in saved.items()}

    return run


def test_a_failure_or_a_crash_costs_only_its_job(supervise, tmp_path):
    assert supervise(["fail", "crash", "hold"], ["crash_alone"]) == {
        "fail": "ValueError: a | b",
        "crash": "its process ended with status 7",
        "hold": "held",
        "crash_alone": "its process ended with status 7",
    }
    assert "| toy | door | 1 of 4 | 3 | 0 |" in (tmp_path / "results.md").read_text()


def test_the_budget_is_kept(supervise):
    started = time.monotonic()
    assert supervise(["hang", "hold"], seconds=1) == {"hang": "cut short", "hold": "not run"}
    assert time.monotonic() - started < 20


def test_other_jobs_pause_while_one_is_alone(supervise, tmp_path):
    outcomes = supervise(["tick"], ["watch"], arguments=(str(tmp_path / "ticks"),))
    assert outcomes == {"tick": "held", "watch": "held"}


@pytest.mark.slow
def test_a_simulated_run_goes_on_after_a_device_assert_and_times_every_contender(tmp_path):
    cases = "(users_own_bad_label.*|tied_weights)/MixedPrecision"
    options = f"--simulated --size tiny --models small --workers 1 --cases {cases}".split()
    command = [SCRIPTS / "gpu-check", *options, "--out", tmp_path]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results["jobs"]) == 4 and len(results["timings"]) == 10
    for row in results["timings"]:
        assert row["ratio"] > 0 and row["peak_bytes"] > 0
        assert row.get("half_fraction") == (1 if "audited_ms" in row else None)
        assert ("audited_ms" in row) == (row["contender"] in ("MixedPrecision", "wrap"))
