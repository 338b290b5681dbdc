"""The simulated device's graphs behave as a GPU's do. scripts/gpu-check runs these on one."""

import pytest
import torch

from tests.cases.device import is_simulated
from tests.cases.graphs import CASES


@pytest.mark.skipif(
    not (torch.cuda.is_available() and is_simulated()), reason="a failed capture spoils a real GPU"
)
@pytest.mark.parametrize("name", CASES)
def test_a_cuda_graph_case_holds(name):
    CASES[name]()
