"""The jobs that the options ask for, and their order: the most important come first."""

import argparse
import collections
import math
import re
from collections.abc import Iterable
from pathlib import Path

from gpu_check.supervisor import Job, Lane

SUITES = ("device", "models", "wrap", "replay", "accuracy")
PARTS = ("recipes", "graphs", "capture", "probes", *SUITES, "eager", "compiled")
RECIPES = ("edsr_paper", "edsr", "dreamer")
MODELS = ("edsr", "dreamer", "policy", "gpt2", "resnet50", "bert", "vit", "llama", "wide")
COMPILED = ("edsr", "gpt2", "bert")  # Unless --models names others.
CONTENDERS = ("capture", "MixedPrecision", "wrap", "compact", "amp-bf16", "fp32")
TESTS = Path(__file__).parents[2] / "tests"
TEST_FILES = (
    "capture/test_*.py",
    "compact/test_*_on_cuda.py",
    "training/test_on_cuda.py",
    "recipes/world_model/test_waits.py",
)


def stages(options: argparse.Namespace) -> list[list[Lane]]:
    """The lanes of a stage share the machine. The recipes have it to themselves."""
    from tests.cases import graphs, suites
    from tests.probes.suite import PROBES

    def lane(jobs: Iterable[Job], width: int, limit: float = 120) -> Lane:
        chosen = (job for job in jobs if job.name.split("/")[0] in options.parts)
        matching = (job for job in chosen if re.search(options.cases, job.name))
        return Lane(collections.deque(matching), width, limit)

    def timings(mode: str, models: Iterable[str]) -> list[Job]:
        settings = mode, options.size, options.contenders
        return [_job(f"{mode}/{each}", "timing:run", each, *settings) for each in models]

    sizes, files = (options.size, options.steps), (sorted(TESTS.glob(each)) for each in TEST_FILES)
    recipes = [_job(f"recipes/{name}", "recipes:run", name, *sizes) for name in RECIPES]
    capture = [_job(f"capture/{f.stem}", "cases:test_file", str(f)) for fs in files for f in fs]
    graph_cases = [_job(f"graphs/{name}", "cases:graph_case", name) for name in graphs.CASES]
    probes = [_job(f"probes/{name}", "cases:probe", name) for name in PROBES]
    cases = [Job(name, "gpu_check.cases:case", (name,), fresh=False) for name in suites.ALL_CASES]
    half = max(1, options.workers // 2)
    return [
        [lane(recipes, 1, limit=math.inf)],
        [lane(capture, 1, limit=300), lane(graph_cases, options.workers)],
        [
            lane(cases, half),
            lane(probes, half),
            lane(timings("eager", options.models or MODELS), 1, limit=600),  # One at a time fits.
        ],
        [lane(timings("compiled", options.models or COMPILED), len(COMPILED), limit=900)],
    ]


def _job(name: str, function: str, *arguments: object) -> Job:
    return Job(name, f"gpu_check.{function}", arguments)
