from pathlib import Path

import pytest

from tests.launching import TORCHRUN, python

ENGINES = "ddp", "ddp with views", "fsdp"


@pytest.mark.slow
def test_a_fault_on_one_rank_gives_both_the_result_of_one_rank_with_the_doubled_batch():
    finished = python(*TORCHRUN, Path(__file__).with_name("two_ranks.py"), *ENGINES)
    assert finished.stdout.count("holds") == 2 * (len(ENGINES) + 2)
