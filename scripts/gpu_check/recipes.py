"""The job that times one recipe in the Trainer, from start to end, under each contender."""

import contextlib
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file
from torch.optim import Optimizer

import safetrain
from gpu_check.worker import Link
from safetrain.runtime.tensors import map_tensors
from safetrain.training import strategies
from safetrain.training.config.classes import import_class


class Recipe(NamedTuple):
    keys: str
    steps: int  # Its four runs then take about a minute on a GPU.
    score: str
    target: float  # For a captured step, as a share of torch.amp's.
    tiny: str


TINY_EDSR = "model.width=4 model.blocks=1 data.patch=8 trainer.batch_size=2"
TINY_DREAMER = "replay.length=3 agent.horizon=2 env.prefill=64 env.eval_episodes=2"
TINY_STEPS = 12
RECIPES = {
    "edsr_paper": Recipe("recipe=edsr preset=edsr_paper", 600, "psnr", 0.28, TINY_EDSR),
    "edsr": Recipe("recipe=edsr", 1200, "psnr", 0.33, TINY_EDSR),
    "dreamer": Recipe("recipe=dreamer", 200, "eval_return", 0.17, TINY_DREAMER),
}
CONTENDERS = {
    "torch.amp": "precision=fp32 trainer.cuda_graph=false",  # With TorchAmp in the guard's place.
    "captured": "",
    "eager": "trainer.cuda_graph=false",
    "fp32": "precision=fp32 trainer.cuda_graph=false",
}


class TorchAmp(strategies.SharedPrecision):
    """torch.autocast in fp16 and one GradScaler, and no guard. It never waits for the device."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.scaler = torch.amp.GradScaler("cuda")

    def autocast(self) -> Any:
        return torch.autocast("cuda", torch.float16)

    def accumulate(self, fn_or_loss: Any, **_: Any) -> Any:
        with self.autocast():
            result = fn_or_loss()
        self.scaler.scale(result[0] if isinstance(result, tuple) else result).backward()
        for optimizer in self._optimizers:  # The loop may clip next.
            self.scaler.unscale_(optimizer)
        return map_tensors(torch.Tensor.detach, result)

    def step(self, *optimizers: Optimizer, closure: Callable[[], Any] | None = None) -> bool:
        for optimizer in optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        return True


class Run(NamedTuple):
    figures: dict[str, Any]
    weights: dict[str, torch.Tensor]

    def ends_like(self, other: "Run") -> bool:
        return all(map(torch.equal, self.weights.values(), other.weights.values()))


def run(link: Link, name: str, size: str, steps: int | None) -> None:
    recipe, tiny = RECIPES[name], size == "tiny"
    keys = f"{recipe.keys} {recipe.tiny * tiny} trainer.progress=false trainer.device=cuda"
    steps = steps or (TINY_STEPS if tiny else recipe.steps)

    def fit(contender: str, steps: int = steps) -> Run:
        return _fit(contender, f"{keys} trainer.max_steps={steps}", recipe.score)

    fit("torch.amp", 3)  # The first run of a process loads the libraries and their kernels.
    runs: dict[str, Run] = {}
    for contender in CONTENDERS:
        runs[contender] = fit(contender)
        row = {"recipe": name, "contender": contender, **runs[contender].figures}
        row["ratio"] = row["ms"] / runs["torch.amp"].figures["ms"]
        if contender == "captured":
            row["target"] = recipe.target
        if contender == "eager":
            row["ends_like_captured"] = runs["eager"].ends_like(runs["captured"])
        link.report("recipes", row)
    assert runs["captured"].figures["graph_steps"], "no step came from a graph"
    # Kernels that add in any order make even two eager runs differ.
    if not runs["eager"].ends_like(runs["captured"]):
        repeats = fit("eager").ends_like(runs["eager"])
        assert not repeats, "two eager runs end with the same weights, and the captured one differs"


def _fit(contender: str, keys: str, score: str) -> Run:
    """A step lasts from one update to the next, so it includes the making of its batch."""
    updates: dict[int, float] = {}
    with contextlib.ExitStack() as exits:
        folder = exits.enter_context(tempfile.TemporaryDirectory())
        if contender == "torch.amp":
            exits.enter_context(mock.patch.object(strategies, "SharedPrecision", TorchAmp))
        arguments = *keys.split(), *CONTENDERS[contender].split(), f"output_dir={folder}"
        config: Any = safetrain.load_config(*arguments)
        trainer: Any = import_class("trainer_class", config.trainer_class, safetrain.Trainer)(
            config
        )
        trainer.after_update = lambda _: updates.setdefault(trainer.step, time.perf_counter())
        started = time.perf_counter()
        summary = trainer.fit()
        seconds = time.perf_counter() - started
        weights = load_file(trainer.output_dir / "model.safetensors")
    step = statistics.median(b - a for a, b in itertools.pairwise(updates.values()))
    figures = {"ms": 1e3 * step, "seconds": seconds, "steps": summary["steps"]}
    figures |= {"score": summary["metrics"][score], **summary["precision"]}
    figures["graph_steps"] = trainer.precision.captured_batches
    return Run(figures, weights)
