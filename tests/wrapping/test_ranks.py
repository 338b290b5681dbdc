from pathlib import Path

import pytest

from tests.launching import TORCHRUN, python


@pytest.mark.slow
def test_a_fault_on_one_rank_leaves_the_ranks_identical_and_like_fp32():
    assert python(*TORCHRUN, Path(__file__).with_name("two_ranks.py")).stdout.count("holds") == 18


@pytest.mark.slow
def test_late_faults_on_one_rank_leave_every_gradient_like_fp32s():
    assert python(*TORCHRUN, Path(__file__).with_name("late_faults.py")).stdout.count("holds") == 30
