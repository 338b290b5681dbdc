"""Probes of what safetrain assumes of a real GPU's kernels, streams and graphs.

``scripts/gpu-check --parts probes`` runs them on one, each in a process of its own. As much as a
CPU can show: ``python -m tests.probes.suite NAME``. It prints each run's worst relative error.
"""

import sys

from tests.probes import attention, extensions, kernels, memory, one_rank, recurrent, users_graphs
from tests.probes.probe import Probe

_TOPICS = (recurrent, attention, kernels, memory, one_rank, extensions, users_graphs)
PROBES = {probe.__name__: probe for topic in _TOPICS for probe in topic.PROBES}
NEED_A_GPU = {"side_streams", "oom_in_audit", "graphed_callables", "graph_capture"}


def run(name, device):
    probe = Probe(device)
    PROBES[name](probe)
    assert not probe.faults, " | ".join(probe.faults)


if __name__ == "__main__":
    on_a_cpu = [name for name in PROBES if name not in NEED_A_GPU]
    if len(sys.argv) != 2 or sys.argv[1] not in on_a_cpu:
        sys.exit(f"name one probe: {', '.join(on_a_cpu)}")
    run(sys.argv[1], "cpu")
