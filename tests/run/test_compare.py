"""``--compare`` and ``--report``."""

import json
import math
from pathlib import Path

import pytest

from safetrain.run import results, table
from safetrain.run.job import AMP, CONTROL, FP32, SAFETRAIN, SETTLED, Job
from tests.launching import python

RUN, TRAIN = ("-m", "safetrain.run"), Path(__file__).parent / "scripts" / "train.py"


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))


def compare(folder, *arguments, status=0):
    options = "--compare", "12", "--dtype", "fp16", "--report", "found.json"
    run = python(*RUN, *options, *arguments, cwd=folder, status=status)
    report = json.loads((folder / "found.json").read_text())
    return run, report["verdict"], {each["name"]: each for each in report["runs"]}


def test_an_endless_script_is_compared_and_its_checkpoints_stay(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    run, verdict, runs = compare(tmp_path, TRAIN, "--overflow")
    assert "will run 4 or 5 times" in run.stderr.splitlines()[0] and verdict in run.stdout
    assert (tmp_path / "best.pt").read_text() == "mine"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["best.pt", "found.json"]
    assert [each["updates"] for each in runs.values()] == [12] * 4
    assert runs[CONTROL]["losses"][0] == runs[FP32]["losses"][0]  # It has not resumed.
    assert 0 < runs[CONTROL]["distance"] < 0.01 and 0 < runs[SAFETRAIN]["distance"] < 0.01
    assert [each["skipped_steps"] for each in runs.values()] == [0, 0, 12, 0]
    assert [round(each["half_fraction"], 1) for each in runs.values()] == [0, 0, 1, 0.9]
    assert "torch.amp has a loss that is not finite" in verdict and verdict.endswith("is noise.")


@pytest.mark.slow
def test_torch_amp_is_a_fair_contender_in_workers_too(tmp_path):
    _, verdict, runs = compare(tmp_path, TRAIN, "--spawn")
    amp = runs[AMP]
    assert amp["losses"][0] == pytest.approx(runs[FP32]["losses"][0], rel=0.01)
    assert amp["loss"] < amp["losses"][0] / 2 and amp["half_fraction"] == 1
    assert verdict.endswith("is noise.")


@pytest.mark.slow
def test_a_contender_that_crashes_is_a_row(tmp_path):
    run, verdict, _ = compare(tmp_path, TRAIN, "--overflow", "--crash")
    (row,) = (line for line in run.stdout.splitlines() if line.startswith(AMP))
    assert row.endswith("crashed: ValueError: <b>NaN</b>") and "torch.amp crashes" in verdict


@pytest.mark.slow
def test_compact_weights_are_compared_with_torch_amp_in_bf16(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import torch\n"
        "model = torch.nn.Linear(2, 2)\n"
        "while True:\n"
        "    model(torch.full((1, 2), 1e6)).sum().backward()\n"
    )
    options = "--compare", "4", "--weights", "compact", "--report", "found.json"
    python(*RUN, *options, "loud.py", cwd=tmp_path)
    runs = json.loads((tmp_path / "found.json").read_text())["runs"]
    assert [each["skipped_steps"] for each in runs] == [0] * 4  # fp16 would skip them all.


def test_a_script_that_fails_in_fp32_runs_once(tmp_path):
    (tmp_path / "bug.py").write_text("1 / 0")
    run, verdict, runs = compare(tmp_path, "bug.py", status=1)
    assert list(runs) == [FP32] and "fails in fp32" in verdict and "ZeroDivisionError" in run.stderr


def runs_of(control, amp, own):
    """Each is the factor by which a run's losses are above fp32's."""
    found = []
    for name, factor in {FP32: 1, CONTROL: control, AMP: amp, SAFETRAIN: own}.items():
        losses = [1.0, *(factor * math.exp(-step / 9) for step in range(1, 20))]
        run = {"name": name, "updates": 20, "losses": losses, "loss": table.final_loss(losses)}
        found.append({**run, "error": None, "skipped_steps": 0, "half_fraction": 1, "models": []})
        found[-1]["distance"] = table.distance(found[-1], found[0])
    return found


@pytest.mark.parametrize(
    ("control", "gap", "words"),
    [
        (1.001, 1.2, "20% higher, which is harm"),
        (1.1, 1.2, "20% from it, which is noise"),
        (1.0, 1.005, "0.5% from it, which is noise"),
        (1.001, 0.8, "beyond noise but no worse"),
    ],
)
def test_a_gap_is_judged_by_the_control(control, gap, words):
    assert f"{words}, and safetrain" in table.verdict(runs_of(control, gap, 1))


def test_the_page_has_the_curves_and_keeps_text_as_text(tmp_path):
    runs = runs_of(1.001, 1.2, 1.002)
    runs[2]["error"] = "ValueError: <b>NaN</b>"
    job = Job(["train.py", "<script>"], False, {})
    results.write(tmp_path / "page.html", job, runs, table.verdict(runs))
    page = (tmp_path / "page.html").read_text()
    assert page.count('class="curve"') == 5 and "torch.amp crashes" in page
    assert "<script>" not in page and "<b>NaN" not in page


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp32", "amp"])
def test_the_steps_that_gradscaler_skips_at_first_are_not_harm(tmp_path, kind):
    _, verdict, runs = compare(tmp_path, TRAIN.with_name("steep.py"), kind)
    assert runs[AMP]["distance"] > 0.5 and runs[SETTLED]["distance"] < 0.01
    assert f"only because it skips {runs[AMP]['skipped_steps']} steps" in verdict
    assert "harm" not in verdict


@pytest.mark.slow
def test_ctrl_c_twice_still_puts_the_files_back(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    (tmp_path / "stop.py").write_text(
        "import os, signal, time\n"
        "open('best.pt', 'w').close()\n"
        "comparison = os.getppid()\n"
        "for _ in range(200):\n"
        "    os.kill(comparison, signal.SIGINT), time.sleep(0.01)\n"
    )
    run = python(*RUN, "--compare", "5", "stop.py", cwd=tmp_path, status=130)
    assert (tmp_path / "best.pt").read_text() == "mine" and "Traceback" not in run.stderr


@pytest.mark.slow
def test_without_seccomp_it_says_what_it_covers_and_puts_that_back(tmp_path):
    (tmp_path / "best.pt").write_text("mine")
    (tmp_path / "save.py").write_text("import torch; torch.save(1, 'best.pt')")
    code = (
        "from safetrain.run import __main__, system_calls\n"
        "system_calls.is_available = lambda: False\n"
        "__main__.main()"
    )
    run = python("-c", code, "--compare", "5", "save.py", cwd=tmp_path, status=1)
    assert "that covers only" in run.stderr and "made no update" in run.stdout
    assert (tmp_path / "best.pt").read_text() == "mine"
