"""What the Dreamer recipe's agent does under plain torch.amp fp16, with no help from safetrain.

It runs twice: with its latents also given to torch's own categorical, which validates them as in
the PyTorch ports of Dreamer, and as written, with no validation.

    python scripts/benchmarks/dreamer_amp.py [--updates 100] [seed=1 ...]
"""

import argparse
import statistics
import time
import traceback
from pathlib import Path

from dreamer_loops import TorchAmp
from torch import Tensor
from torch.distributions import OneHotCategoricalStraightThrough

from safetrain.recipes.world_model.distributions import one_hot


def validating(loop: TorchAmp) -> TorchAmp:
    def check(_module: object, _inputs: object, logits: Tensor) -> None:
        latents = one_hot(logits.unflatten(-1, (-1, loop.config.model.classes)))
        OneHotCategoricalStraightThrough(latents.probs)

    loop.agent.world_model.rssm.posterior.register_forward_hook(check)
    return loop


def outcome(loop: TorchAmp, updates: int) -> str:
    start = time.process_time()
    for update in range(1, updates + 1):
        try:
            loop.update(loop.next_batch())
        except (ValueError, RuntimeError, AssertionError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            place = [frame for frame in frames if "world_model" in frame.filename][-1:] or frames
            where = f"{Path(place[-1].filename).name} ({place[-1].name})"
            return f"update {update} fails in {where}: {str(error).splitlines()[0]}"
    return (
        f"{updates} updates, {loop.skipped} with a skipped step; "
        f"loss scale {loop.scaler.get_scale():g}; "
        f"mean return of the last 16 episodes {statistics.fmean(loop.returns[-16:] or [0]):.0f}; "
        f"{1000 * (time.process_time() - start) / updates:.0f} ms of CPU time an update"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--updates", type=int, default=100)
    parser.add_argument("overrides", nargs="*", help="config overrides for recipe=dreamer")
    arguments = parser.parse_args()
    for validate in (True, False):
        loop = TorchAmp(arguments.overrides)
        result = outcome(validating(loop) if validate else loop, arguments.updates)
        print(f"validation {'on' if validate else 'off'}: {result}", flush=True)


if __name__ == "__main__":
    main()
