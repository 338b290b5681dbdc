"""Gives torch two simulated CUDA devices, in place of any real ones. Import it before torch.

As a pytest plugin: ``pytest -p tests.simulated_cuda``. It needs g++, once for each build of torch.
The devices count launches, waits and bytes, run out of memory, assert, and replay graphs.
Their kernels are the CPU's: there is no cuDNN, fused attention, Triton, NCCL or sparse tensor, and
they say nothing about time. Launches are modelled, so compare counts and do not quote totals.
"""

import pytest

from tests.simulated_cuda import library

# isort: split
from tests.simulated_cuda import cells, collectives, graphs, runtime

counting = library.counting
runtime.install()
cells.install()
collectives.install()
graphs.install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except NotImplementedError as error:
        if "'SparseCUDA' backend" not in str(error):
            raise
        pytest.skip("the simulated device has no sparse tensors")
    finally:
        library.reset()
        graphs.reset()
