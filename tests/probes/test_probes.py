"""As much of each probe as a CPU can show. scripts/gpu-check runs them whole on a GPU."""

import pytest

from tests import launching
from tests.probes import suite
from tests.probes.probe import Probe
from tests.probes.training import Setup, mlp

CHANGES_THE_PROCESS = "tf32_by_user"
LEFT_OUT = {CHANGES_THE_PROCESS, *suite.NEED_A_GPU}


@pytest.mark.parametrize("name", [name for name in suite.PROBES if name not in LEFT_OUT])
def test_a_probe_finds_no_fault(name):
    suite.run(name, "cpu")


@pytest.mark.slow
def test_no_spelling_of_tf32_reaches_an_fp32_place():
    launching.python("-m", "tests.probes.suite", CHANGES_THE_PROCESS)


def test_a_probe_notices_a_gradient_that_differs_from_fp32s():
    probe = Probe("cpu")
    setup = Setup(mlp, probe.regression(), steps=1)
    probe.compare("other data", setup, reference={"data": probe.regression(gains=(1, 2))})
    assert len(probe.faults) == 2 and all("wrong gradient" in each for each in probe.faults)
