"""Starts Python as a user would, on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

TORCHRUN = (
    *("-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"),
    *("--local-addr", "127.0.0.1", "--rdzv-endpoint", "127.0.0.1:0"),
)


def python(*arguments, cwd=None, status=0):
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    finished = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        timeout=300,
        cwd=cwd,
        env={**os.environ, **settings, "GLOO_SOCKET_IFNAME": "lo"},
    )
    assert finished.returncode == status, finished.stderr[-6000:]
    return finished
