"""The jobs that run one of the tests' cases, probes or files."""

import collections
import gc
import unittest
from typing import Any

import torch

from gpu_check.worker import Link
from tests.cases import graphs
from tests.cases.device import is_simulated
from tests.cases.suites import ALL_CASES
from tests.probes import suite


def case(link: Link, name: str) -> None:
    torch.distributions.Distribution.set_default_validate_args(True)  # Compiling turns it off.
    try:
        ALL_CASES[name]("cuda")
    finally:
        if name.startswith("device/tight_memory"):  # The device is shared with large models.
            gc.collect()
            torch.cuda.empty_cache()


def graph_case(link: Link, name: str) -> None:
    graphs.CASES[name]()


def probe(link: Link, name: str) -> None:
    """The simulated device has none of what they probe, so there the CPU's part of each runs."""
    if is_simulated() and name in suite.NEED_A_GPU:
        raise unittest.SkipTest("it needs a real GPU")
    suite.run(name, "cpu" if is_simulated() else "cuda")


class Outcomes:
    """A pytest plugin that keeps the names of the tests by their outcome."""

    def __init__(self) -> None:
        self.names: dict[str, list[str]] = collections.defaultdict(list)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or report.failed:
            self.names[report.outcome].append(report.head_line)


def test_file(link: Link, path: str) -> None:
    import pytest

    outcomes, plugin = Outcomes(), ["-p", "tests.simulated_cuda"] * is_simulated()
    status = pytest.main([path, "-q", "-p", "no:cacheprovider", *plugin], [outcomes])
    failed = sorted(set(outcomes.names["failed"]))
    assert not failed, f"{len(failed)} failed: {', '.join(failed)}"
    assert status in (0, pytest.ExitCode.NO_TESTS_COLLECTED), "pytest failed; see log.txt"
    if not outcomes.names["passed"]:
        raise unittest.SkipTest("none of its tests runs on this device")
