"""Prints the table of failure cases: safetrain against model.half() and torch.amp, on the CPU.

The cases are the test suite's, so this runs from a checkout.
"""

import logging
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.cases import judge
from tests.cases.controls import CONTROLS
from tests.cases.doors import DOORS
from tests.cases.models import CASES

ENGINES = (*judge.PEERS, *(f"{door} {dtype}" for dtype in ("fp16", "bf16") for door in DOORS))


def outcome(build: Callable[[], Any], engine: str) -> str:
    try:
        run = judge.follows_fp32(build, engine)
    except AssertionError as error:
        return "NaN" if "finite" in str(error) else "wrong"
    except (RuntimeError, ValueError):
        return "error"
    return f"ok, {len(run.promoted)} promoted" if run.promoted else "ok"


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    cases = CASES | CONTROLS
    held = dict.fromkeys(ENGINES, 0)
    print("| case | " + " | ".join(ENGINES) + " |\n" + "|---" * (1 + len(ENGINES)) + "|")
    for name, build in cases.items():
        outcomes = {engine: outcome(build, engine) for engine in ENGINES}
        for engine, text in outcomes.items():
            held[engine] += text.startswith("ok")
        label = name + " (control)" * (name in CONTROLS)
        print(f"| {label} | " + " | ".join(outcomes.values()) + " |", flush=True)
    print(f"| **hold, of {len(cases)}** | " + " | ".join(f"**{n}**" for n in held.values()) + " |")


if __name__ == "__main__":
    main()
