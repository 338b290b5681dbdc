import os
import subprocess
import sys
from pathlib import Path

ENGINES = "ddp", "ddp with views", "fsdp"


def test_a_fault_on_one_rank_gives_both_the_result_of_one_rank_with_the_doubled_batch():
    launch = (
        "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --local-addr 127.0.0.1"
    )
    script = Path(__file__).with_name("two_ranks.py")
    finished = subprocess.run(
        [sys.executable, *launch.split(), "--rdzv-endpoint", "127.0.0.1:0", script, *ENGINES],
        capture_output=True,
        text=True,
        timeout=300,
        env={
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "GLOO_SOCKET_IFNAME": "lo",
        },
    )
    assert finished.returncode == 0, finished.stderr[-6000:]
    assert finished.stdout.count("holds") == 2 * len(ENGINES)
