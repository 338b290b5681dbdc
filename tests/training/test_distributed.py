"""Two real processes on loopback, against one process with twice the batch."""

import pytest
import torch

from tests.training import toy, two_ranks
from tests.training.toy import Toy, rows, torchrun
from tests.training.two_ranks import COMMON, SCENARIOS, STRATEGIES

# One worker takes the whole file, so that the two ranks are launched once.
pytestmark = [pytest.mark.xdist_group("two ranks"), pytest.mark.slow]

DOUBLED = "trainer.batch_size=8"


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    for name, (cls, *settings) in SCENARIOS.items():
        toy.fit(cls, folder / "one" / name, *COMMON, *settings, DOUBLED)
    for strategy in STRATEGIES:
        toy.killed_after(folder / "one/fp32", 3, folder / f"from-one-rank-{strategy}")
    result = torchrun("-m", two_ranks.__name__, folder)
    assert (folder / "dies/checkpoints").exists(), result.stderr  # Both ranks got to the last run.
    return folder, result


@pytest.fixture
def root(job):
    return job[0]


def is_loss(key):
    return key.rpartition("/")[2] == "loss"


def assert_close_runs(folder, reference):
    tolerance = 1e-6 if toy.summary(folder)["precision"]["dtype"] == "fp32" else 1e-3
    torch.testing.assert_close(toy.weights(folder), toy.weights(reference), rtol=0, atol=tolerance)
    for kind in ("train", "eval"):
        losses = [
            {(row["step"], key): row[key] for row in rows(f, kind) for key in row if is_loss(key)}
            for f in (folder, reference)
        ]
        assert losses[0] == pytest.approx(losses[1], abs=2 * tolerance)


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_ranks_match_one_with_the_doubled_batch(root, strategy, scenario):
    two, one = root / strategy / scenario, root / "one" / scenario
    assert_close_runs(two, one)
    precision, expected = (toy.summary(folder)["precision"] for folder in (two, one))
    assert precision["promoted"] == expected["promoted"]
    assert bool(precision["promoted"]) == scenario.startswith("overflow")
    assert precision["dropped_steps"] == expected["dropped_steps"]
    assert bool(precision["dropped_steps"]) == scenario.startswith("bad")
    assert bool(rows(two, "audited")) == (precision["dtype"] == "fp16")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_stop_early_together(root, strategy):
    stopped, patient = (toy.summary(root / strategy / n) for n in ("sets-and-stop", "patience"))
    assert (stopped["steps"], stopped["stopped_by"]) == (5, "stop()")
    assert (patient["steps"], patient["stopped_by"]) == (3, "trainer.patience")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_whose_data_ends_at_different_steps_end_together(root, job, strategy):
    run = root / strategy / "uneven"
    assert (toy.summary(run)["status"], toy.summary(run)["steps"]) == ("finished", 3)
    assert [row["lr"] for row in rows(run, "train")] == pytest.approx([0.01, 0.02 / 3, 0.01 / 3])
    toy.assert_same_run(root / strategy / "uneven-stopped", run)
    assert "rank 1's train_data() ended before the others'" in job[1].stderr


def test_a_bad_last_batch_does_not_cost_the_good_ones(root, tmp_path):
    toy.fit(two_ranks.CleanEnding, tmp_path, *COMMON, *two_ranks.ENDING, DOUBLED)
    for strategy in STRATEGIES:
        for scenario in ("bad-ending", "bad-ending-own-step"):
            assert_close_runs(root / strategy / scenario, tmp_path)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_signal_to_one_rank_stops_both_and_they_resume_to_the_same_bits(root, strategy):
    toy.assert_same_run(root / strategy / "stopped", root / strategy / "whole")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_of_two_ranks_resumes_on_one(root, tmp_path, strategy):
    copy = toy.killed_after(root / strategy / "fp32", 3, tmp_path / "copy")
    assert (toy.checkpoint(copy, 3) / "shards").exists() == (strategy == "fsdp")
    toy.resume(Toy, copy, DOUBLED)
    assert_close_runs(copy, root / "one/fp32")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_of_one_rank_resumes_on_two(root, strategy):
    assert_close_runs(root / f"from-one-rank-{strategy}", root / "one/fp32")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_ranks_bad_data_stops_both_with_a_summary(root, strategy):
    assert toy.summary(root / strategy / "diverged")["status"] == "diverged"


def test_when_a_rank_dies_the_job_fails_and_can_be_resumed(root, job):
    assert job[1].returncode != 0
    assert toy.saved_steps(root / "dies") == [3]
    toy.resume(Toy, root / "dies", DOUBLED)
    assert_close_runs(root / "dies", root / "one/fp32")
