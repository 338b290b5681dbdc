import pytest

from tests.training.toy import torchrun


@pytest.mark.slow
def test_two_ranks_capture_their_own_passes_and_average_after_them(tmp_path):
    finished = torchrun("-m", "tests.capture.two_ranks", tmp_path)
    assert finished.returncode == 0, finished.stderr[-6000:]
