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
def lack_a_library(link): import absent_library
def lack_our_own(link): import gpu_check.absent
def note_process(link, file): print(os.getpid(), file=open(file, "a"))
def note_it_again(link, file): note_process(link, file)
def write_late(link, file): time.sleep(0.5); open(file, "w")
def read(link, file): open(file)

def stay_alone(link, file):
    with link.alone():
        time.sleep(3.5)
        open(file, "w")

def outlast(link, file):
    while not os.path.exists(file):
        time.sleep(0.01)
    time.sleep(0.1)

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
    """Runs lanes of toy jobs, each one job wide, and returns what results.json says of them.

    The lanes run together, unless they are ``staged``.
    """
    (tmp_path / "toy.py").write_text(TOY_JOBS)
    (tmp_path / "torch.py").write_text(TOY_TORCH)
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (SCRIPTS, tmp_path))))
    module = importlib.import_module("gpu_check.supervisor")

    def run(*lanes, seconds=30, arguments=(), limits=(30, 30), staged=False, fresh=False):
        jobs = [[module.Job(f"toy/{n}", f"toy:{n}", arguments, fresh) for n in ns] for ns in lanes]
        results = module.Results(tmp_path, "", [job.name for lane in jobs for job in lane])
        queues = [module.Lane(collections.deque(each), 1, limits[n]) for n, each in enumerate(jobs)]
        stages = [[each] for each in queues] if staged else [queues]
        with (tmp_path / "log.txt").open("wb") as log:
            module.Supervisor(stages, results, log).run(time.monotonic() + seconds)
        run.status = results.exit_status()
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
    assert "| toy | 1 of 4 | 3 | 0 | 0 |" in (tmp_path / "results.md").read_text()
    assert supervise.status == 1


def test_a_missing_library_is_skipped_unless_it_is_ours(supervise):
    assert supervise(["lack_a_library"]) == {"lack_a_library": "absent_library is not installed"}
    assert supervise.status == 0
    supervise(["lack_our_own"])
    assert supervise.status == 1


def test_a_stuck_job_is_ended_and_a_paused_one_is_not(supervise, tmp_path):
    assert supervise(["hang", "hold"], limits=[2]) == {"hang": "it took over 2 s", "hold": "held"}
    file = str(tmp_path / "file")
    outcomes = supervise(["stay_alone"], ["outlast"], limits=(30, 3), arguments=(file,))
    assert outcomes["outlast"] == "held"


def test_a_stage_waits_for_the_one_before(supervise, tmp_path):
    file = str(tmp_path / "file")
    assert supervise(["write_late"], ["read"], arguments=(file,), staged=True)["read"] == "held"


@pytest.mark.parametrize("fresh", [False, True])
def test_a_fresh_job_has_its_own_process(supervise, tmp_path, fresh):
    supervise(["note_process", "note_it_again"], arguments=(str(tmp_path / "ids"),), fresh=fresh)
    assert len(set((tmp_path / "ids").read_text().split())) == 1 + fresh


def test_the_budget_is_kept(supervise):
    started = time.monotonic()
    assert supervise(["hang", "hold"], seconds=1) == {"hang": "cut short", "hold": "not run"}
    assert time.monotonic() - started < 20 and supervise.status == 3


def test_other_jobs_pause_while_one_is_alone(supervise, tmp_path):
    outcomes = supervise(["tick"], ["watch"], arguments=(str(tmp_path / "ticks"),))
    assert outcomes == {"tick": "held", "watch": "held"}


def simulated(folder, options):
    command = [SCRIPTS / "gpu-check", "--simulated", "--size=tiny", "--workers=1", *options.split()]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        [*command, "--out", folder], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "results.json").read_text())


@pytest.mark.slow
def test_a_simulated_run_goes_on_after_a_device_assert_and_times_every_contender(tmp_path):
    cases = "(users_own_bad_label.*|tied_weights)/MixedPrecision|failed_capture|/policy"
    results = simulated(tmp_path, f"--models policy --cases {cases}")
    assert len(results["jobs"]) == 5 and len(results["timings"]) == 14
    for row in results["timings"]:
        assert row["ratio"] > 0 and row["peak_bytes"] > 0
        graphs = row["graphs"] - (row["contender"] == "compact")  # One is Adam's update.
        if row["contender"] != "MixedPrecision":  # It finds its code compiled, for "capture".
            assert bool(graphs) == (row["mode"] == "compiled")
        assert bool(row.get("graph_steps")) == (row["contender"] == "capture")
        assert row.get("half_fraction") == (1 if "audited_ms" in row else None)
        assert ("audited_ms" in row) == (
            row["contender"] in ("capture", "MixedPrecision", "wrap", "compact")
        )


@pytest.mark.slow
def test_a_simulated_recipe_runs_under_every_contender(tmp_path):
    amp, captured, eager, fp32 = simulated(tmp_path, "--cases recipes/edsr$")["recipes"]
    assert captured["graph_steps"] > 0 == amp["graph_steps"] == eager["graph_steps"]
    assert eager["ends_like_captured"] and captured["score"] == eager["score"]
    assert amp["score"] != fp32["score"] != eager["score"]
