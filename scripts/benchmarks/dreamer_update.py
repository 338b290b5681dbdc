"""Time per Dreamer update in safetrain's fp16 and in plain fp32, without the play between updates.

The two take turns, so that a change in the machine's load falls on both.

    python scripts/benchmarks/dreamer_update.py [--updates 50] [model=size1m ...]
"""

import argparse
import statistics
import time

import torch
from dreamer_loops import Guarded, Plain

# The first updates hold the audit and the search for a loss scale.
WARM_UP = 5


def timed_update(loop: Plain) -> tuple[float, float]:
    """Wall-clock and CPU seconds."""
    batch = loop.next_batch()
    wall, cpu = time.perf_counter(), time.process_time()
    loop.update(batch)
    if loop.device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - wall, time.process_time() - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=50)
    parser.add_argument("overrides", nargs="*", help="config overrides for recipe=dreamer")
    arguments = parser.parse_args()
    loops = Plain(arguments.overrides), Guarded(arguments.overrides)
    turns = [[timed_update(loop) for loop in loops] for _ in range(WARM_UP + arguments.updates)]

    print(f"median of {arguments.updates} on {loops[0].device}, {torch.get_num_threads()} threads")
    for clock, name in enumerate(("wall clock", "CPU time")):
        fp32, fp16 = (
            1000 * statistics.median(times[clock] for times in side)
            for side in zip(*turns[WARM_UP:], strict=True)
        )
        print(f"{name}: fp32 {fp32:.0f} ms, fp16 {fp16:.0f} ms, ratio {fp16 / fp32:.2f}")


if __name__ == "__main__":
    main()
