"""The job that times one model: each contender in turn, against torch.amp in fp16."""

import functools
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import contenders
import torch
from contenders import Plain

import safetrain
from gpu_check import models
from gpu_check.worker import Link, described, device_works

BASELINE = "amp-fp16"
AUDIT_EVERY = safetrain.Policy().audit_every
CONTENDERS: dict[str, Callable[..., Plain]] = {
    **contenders.CONTENDERS,
    "MixedPrecision": functools.partial(contenders.Safetrain, audit_every=AUDIT_EVERY),
    "wrap": functools.partial(contenders.Wrapped, audit_every=AUDIT_EVERY),
}
WARM_UP = 31  # Steps. The next is audited, and then none until the 64th.
BURST = 5  # Steps with no wait added between them, so that the host may run ahead as in training.
FEWEST, MOST, SECONDS = 4, 24, 2.5  # Bursts. Those beyond the fewest must start within the time.


def run(link: Link, model: str, mode: str, size: str, names: Sequence[str]) -> None:
    torch._dynamo.config.recompile_limit = 64  # The contenders share their code.
    CONTENDERS[BASELINE](models.build(model, size), False).step()  # cuBLAS makes its workspaces.

    def prepare(name: str) -> tuple[Plain, dict[str, Any]]:
        idle, started = _released(), time.monotonic()
        contender = CONTENDERS[name](models.build(model, size), mode == "compiled")
        for _ in range(3 if name == "fp32" else WARM_UP - 1):
            contender.step()
        row = {"model": model, "mode": mode, "contender": name}
        row |= {"peak_bytes": _peak(contender)[0] - idle}
        row |= {"warm_up_seconds": round(time.monotonic() - started, 1)}
        if contender.summary():
            with link.alone():
                _settle(baseline)
                peak, milliseconds = _peak(contender)
            row |= {"audited_ms": milliseconds, "audited_peak_bytes": peak - idle}
        _released()
        return contender, row

    baseline, baseline_row = prepare(BASELINE)
    with link.alone():
        _settle(baseline)
        milliseconds = statistics.median(_timed(baseline, BURST) for _ in range(FEWEST))
    link.report(baseline_row | {"ms": milliseconds, "ratio": 1.0})

    def measure(name: str) -> dict[str, Any]:
        contender, row = prepare(name)
        with link.alone():
            row |= _compared(contender, baseline)
        summary = contender.summary()
        if summary.get("dropped_steps"):
            raise RuntimeError("a batch was dropped, so its steps' cost is not a usual one")
        return row | {"peak_ratio": row["peak_bytes"] / baseline_row["peak_bytes"], **summary}

    for name in names:
        try:
            link.report(measure(name))
        except Exception as error:
            link.report({"model": model, "mode": mode, "contender": name, **described(error)})
            if not device_works():
                raise


def _compared(contender: Plain, baseline: Plain) -> dict[str, Any]:
    """Bursts alternate, so that both meet the same clock speed. One with an audit is left out."""
    _settle(baseline)
    contender.step()  # Its memory has been released.
    pairs: list[tuple[float, float]] = []
    until = time.monotonic() + SECONDS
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


def _peak(contender: Plain) -> tuple[int, float]:
    """The most bytes in this process's tensors during one step, and its milliseconds."""
    torch.cuda.reset_peak_memory_stats()
    milliseconds = _timed(contender, 1)
    return torch.cuda.max_memory_allocated(), milliseconds


def _released() -> int:
    """Gives unused memory back for the other jobs, and returns the bytes still in use."""
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()
