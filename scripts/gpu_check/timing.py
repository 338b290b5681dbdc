"""The job that times one model's step: each contender in turn, against torch.amp."""

import contextlib
import statistics
import time
import traceback
from collections.abc import Sequence
from typing import Any
from unittest import mock

import contenders
import torch
from contenders import Plain
from torch import Tensor

import safetrain
from gpu_check.models import MODELS
from gpu_check.worker import Link, described, device_works
from tests.cases.device import reset_peak

GUARDED = {
    "capture": contenders.Captured,
    "MixedPrecision": contenders.Safetrain,
    "wrap": contenders.Wrapped,
    "compact": contenders.Compact,
}
TARGETS = {("llama", "eager", "compact"): 0.87}  # As a share of torch.amp's step.
WARM_UP = 31  # Steps. The next is audited, and then none until the 64th.
BURST = 5  # Steps with no wait added between them, so that the host may run ahead as in training.
FEWEST, MOST, SECONDS = 4, 24, 2.5  # Bursts. Those beyond the fewest must start within the time.
_lerp = torch.lerp


def run(link: Link, model: str, mode: str, size: str, names: Sequence[str]) -> None:
    """A contender that fails costs only its own row, and then fails the job."""
    torch._dynamo.config.recompile_limit = 64  # The contenders share their code.
    Plain.whole_graph = False  # A library's model may break its graph, as by logging.
    failures = []
    with mock.patch("torch.lerp", _mixed_lerp) if model == "dreamer" else contextlib.nullcontext():
        race = Race(link, model, mode, size)
        for name in (name for name in names if name != race.baseline_name):
            try:
                race.measure(name)
            except Exception as error:
                traceback.print_exc()
                failures.append(f"{name}: {described(error)['error']}")
                if not device_works():
                    break
    assert not failures, "; ".join(failures)


class Race:
    """One model under torch.amp, which stays in memory while the others are compared with it."""

    def __init__(self, link: Link, model: str, mode: str, size: str) -> None:
        self.link, self.model, self.mode, self.size = link, MODELS[model], mode, size
        self.baseline_name = f"amp-{self.model.dtype}"
        self._build(self.baseline_name, compiled=False).step()  # cuBLAS makes its workspaces.
        self.baseline, row = self._warmed_up(self.baseline_name)
        self.common = {"model": model, "mode": mode, "baseline_peak_bytes": row["peak_bytes"]}
        with link.alone():
            _settle(self.baseline)
            milliseconds = statistics.median(_timed(self.baseline, BURST) for _ in range(FEWEST))
        link.report("timings", self.common | row | {"ms": milliseconds, "ratio": 1.0})

    def measure(self, name: str) -> None:
        contender, row = self._warmed_up(name)
        with self.link.alone():
            _settle(self.baseline)
            if name in GUARDED:
                row["audited_ms"] = _timed(contender, 1)
            _reset_peak()  # An audit's memory would crowd the baseline out.
            row |= _compared(contender, self.baseline, SECONDS * (self.size == "full"))
        if target := TARGETS.get((self.common["model"], self.mode, name)):
            row["target"] = target
        summary = contender.summary()
        if summary.get("dropped_steps"):
            raise RuntimeError("a batch was dropped, so its steps' cost is not a usual one")
        self.link.report("timings", self.common | row | summary | {"steps": contender.steps})

    def _build(self, name: str, *, compiled: bool) -> Plain:
        workload = self.model.build(self.size)
        if name in GUARDED:
            return GUARDED[name](
                workload, compiled, safetrain.Policy().audit_every, self.model.dtype
            )
        return contenders.CONTENDERS[name](workload, compiled)

    def _warmed_up(self, name: str) -> tuple[Plain, dict[str, Any]]:
        """Peaks are of reserved memory, since a graph's is not counted as allocated."""
        idle, started, graphs = _reset_peak(), time.monotonic(), _graphs()
        contender = self._build(name, compiled=self.mode == "compiled")
        contender.step()  # This one compiles.
        # A capture times its own steps, to see whether a graph would gain anything.
        with self.link.alone() if name == "capture" else contextlib.nullcontext():
            while contender.steps < (3 if name == "fp32" else WARM_UP - 1):
                contender.step()
        row = {"contender": name, "warm_up_peak_bytes": torch.cuda.max_memory_reserved() - idle}
        _reset_peak()
        contender.step()
        row |= {"peak_bytes": torch.cuda.max_memory_reserved() - idle, "graphs": _graphs() - graphs}
        return contender, row | {"warm_up_seconds": round(time.monotonic() - started, 1)}


def _mixed_lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """torch.autocast cannot run the block GRU's, whose state is fp32 and whose gates are not."""
    if start.dtype == end.dtype == weight.dtype:
        return _lerp(start, end, weight)
    return _lerp(start.float(), end.float(), weight.float())


def _compared(contender: Plain, baseline: Plain, seconds: float) -> dict[str, Any]:
    """Bursts alternate, so that both meet the same clock speed. One with an audit is left out."""
    _settle(baseline)
    contender.step()  # Its memory has been released.
    pairs: list[tuple[float, float]] = []
    until = time.monotonic() + seconds
    while len(pairs) < FEWEST or (len(pairs) < MOST and time.monotonic() < until):
        audited = any((contender.steps + n).bit_count() == 1 for n in range(1, BURST + 1))
        pair = _timed(contender, BURST), _timed(baseline, BURST)
        if not (audited and contender.summary()):
            pairs.append(pair)
    ratios = [ours / theirs for ours, theirs in pairs]
    return {
        "ms": statistics.median(ours for ours, _ in pairs),
        "baseline_ms": statistics.median(theirs for _, theirs in pairs),
        "ratio": statistics.median(ratios),
        "ratio_quartiles": statistics.quantiles(ratios)[::2],
        "steps_timed": BURST * len(pairs),
    }


def _settle(baseline: Plain) -> None:
    """Lets the paused jobs' kernels end, and the device's clock rise."""
    time.sleep(0.2)
    _timed(baseline, BURST)


def _timed(contender: Plain, steps: int) -> float:
    """Milliseconds a step."""
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        contender.step()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - started) / steps


def _graphs() -> int:
    """How many have been compiled. A model that falls into pieces, or runs eagerly, shows here."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def _reset_peak() -> int:
    """Gives unused memory back for the other jobs, and returns the bytes that remain."""
    reset_peak()
    return torch.cuda.max_memory_reserved()
