"""Sets runs beside fp32: their figures, and whether a gap is noise or harm."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from safetrain.run.closing import percent
from safetrain.run.job import AMP, CONTROL, FP32, SAFETRAIN, SETTLED

Run = dict[str, Any]
Losses = Sequence[float | None]  # None stands for one that is not finite.
# The control is one draw, so a gap counts only at several times its size, as in the audit.
_MARGIN = 3
# Training forgets one nudge, but is rounded anew on each step. Seeds differ by more than this.
_LEAST_GAP = 0.01
_SAME = 1e-4  # What is left of two equal computations, if a GPU sums them in different orders.


def final_loss(losses: Losses) -> float | None:
    """The mean over the last quarter of the updates."""
    last = _last_quarter(losses)
    finite = [each for each in last if each is not None]
    return statistics.fmean(finite) if last and len(finite) == len(last) else None


def distance(run: Run, reference: Run) -> float | None:
    """The mean gap between their losses over the last quarter, as a part of the reference's."""
    gaps = _gaps(run, reference)
    return None if gaps is None else statistics.fmean(map(abs, gaps))


def _gaps(run: Run, reference: Run) -> list[float] | None:
    if run["updates"] != reference["updates"] or None in (run["loss"], reference["loss"]):
        return None
    own, other = _last_quarter(run["losses"]), _last_quarter(reference["losses"])
    size = statistics.fmean(map(abs, other)) or math.ulp(1.0)
    return [(x - y) / size for x, y in zip(own, other, strict=True)]


def _last_quarter(losses: Losses) -> list[Any]:
    return list(losses[-math.ceil(len(losses) / 4) :])


def verdict(runs: list[Run]) -> str:
    """One sentence."""
    by_name = {run["name"]: run for run in runs}
    reference = by_name[FP32]
    if reference["error"]:
        return "The script fails in fp32, so there is nothing to compare with."
    if not reference["updates"]:
        return "The script made no update, so there is nothing to compare."
    if reference["loss"] is None:
        return "In fp32 the script has no finite scalar loss, so there is nothing to compare with."
    control = by_name[CONTROL]
    if (noise := control["distance"]) is None:
        return "The control did not end as fp32 did, so noise cannot be told from harm."
    limit = _limit(noise)
    amp, own = (_judged(by_name[name], reference, limit) for name in (AMP, SAFETRAIN))
    if SETTLED in by_name and _is_no_worse(by_name[SETTLED], reference, limit):
        skips = by_name[AMP]["skipped_steps"]
        amp = f"lags only because it skips {skips:,} step{'s' * (skips > 1)} to find its loss scale"
    first = [run["losses"][0] or 0.0 for run in (reference, control)]
    cause = "after a rounding-sized nudge"
    if not math.isclose(*first, rel_tol=_SAME):
        cause = "since the script does not repeat from one seed"
    return f"fp32 ends {percent(noise)} from itself {cause}; {AMP} {amp}, and {SAFETRAIN} {own}."


def may_be_warm_up(reference: Run, control: Run, amp: Run) -> bool:
    """Whether a gap that looks like harm may be the steps that GradScaler skips at the start."""
    if None in (control["distance"], amp["distance"]) or not amp["skipped_steps"]:
        return False
    return not _is_no_worse(amp, reference, _limit(control["distance"]))


def _limit(noise: float) -> float:
    return max(_MARGIN * noise, _LEAST_GAP)


def _is_no_worse(run: Run, reference: Run, limit: float) -> bool:
    gaps = _gaps(run, reference)
    return gaps is not None and statistics.fmean(gaps) <= limit


def _judged(run: Run, reference: Run, limit: float) -> str:
    if run["error"]:
        return "crashes"
    if run["updates"] != reference["updates"]:
        return f"stops after {run['updates']:,} updates"
    if (gaps := _gaps(run, reference)) is None:
        return "has a loss that is not finite, which is harm"
    if run["half_fraction"] == 0 and run["distance"] <= limit:
        return "stays in fp32"
    if run["distance"] <= limit:
        return f"ends {percent(run['distance'])} from it, which is noise"
    if (excess := statistics.fmean(gaps)) <= limit:
        return f"ends {percent(run['distance'])} from it, which is beyond noise but no worse"
    skips = f" ({run['skipped_steps']:,} steps skipped)" if run["skipped_steps"] else ""
    return f"ends {percent(excess)} higher{skips}, which is harm"


_COLUMNS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("updates", "updates", "{:,}".format),
    ("loss", "loss", "{:.5g}".format),
    ("from fp32", "distance", percent),
    ("skipped", "skipped_steps", "{:,}".format),
    ("time a step", "seconds_per_step", lambda seconds: f"{1000 * seconds:,.1f} ms"),
    ("peak memory", "peak_memory_bytes", lambda size: f"{size / 2**20:,.0f} MiB"),
    ("in 16 bits", "half_fraction", "{:.1%}".format),
]


def cells(runs: list[Run]) -> list[list[str]]:
    """The heading, and a row for each run."""
    columns = [each for each in _COLUMNS if each[1] in runs[0]]
    rows = [["run", *(title for title, _, _ in columns)]]
    for run in runs:
        shown = ("-" if run.get(key) is None else show(run[key]) for _, key, show in columns)
        rows.append([run["name"], *shown])
        if run["updates"] and run["loss"] is None:
            rows[-1][2] = "not finite"
    return rows


def text(runs: list[Run]) -> str:
    rows = cells(runs)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join([name.ljust(first), *map(str.rjust, row, widths)]) for name, *row in rows]
    for index, run in enumerate(runs, 1):
        lines[index] += f"  crashed: {run['error']}" if run["error"] else ""
    return "\n".join(lines)
