import pytest

from tests.capture.twins import on_cuda
from tests.cases.device import is_simulated
from tests.training.toy import torchrun


@on_cuda
@pytest.mark.slow
def test_two_ranks_capture_their_own_passes_and_average_after_them(tmp_path):
    if not is_simulated():
        pytest.skip("it runs on the simulated device")
    finished = torchrun("-m", "tests.capture.two_ranks", tmp_path)
    assert finished.returncode == 0, finished.stderr[-6000:]
