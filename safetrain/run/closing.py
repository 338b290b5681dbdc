"""The closing lines: for each model, what it computed in and what speaks for that."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections import defaultdict
from typing import Any

from safetrain.run import script_model
from safetrain.run.script_model import ScriptModel
from safetrain.runtime.wording import Wording

_OPTIONS = Wording(style="option")
_MOST_NAMES = 3
_MINOR = "never trained, and small or called only once"


def describe(model: ScriptModel) -> dict[str, Any]:
    """As plain data, which is also what a report holds."""
    model.follow_guard()
    found = model.findings
    events = found.log.recent if found else ()
    return {
        "name": model.name,
        "dtype": found.dtype if found else "fp32",
        "multiply_adds": model.training_size or None,
        "guarded_calls": model.guarded_calls if found else 0,
        "trained": model.has_trained,
        "trained_in_fp32": model.has_trained_in_fp32_alone,
        "fp32_calls": dict(model.plain_calls.most_common()),
        "half_fraction": found.share if found and found.dtype != "fp32" else 0.0,
        "promoted": list(found.promoted) if found else [],
        "replayed": found.counters.replayed if found else 0,
        "dropped": found.counters.dropped if found else 0,
        "audit": found.audit._asdict() if found and found.audit else None,
        "events": [{"step": x.step, "kind": x.kind, "message": x.message} for x in events],
    }


def lines(models: list[dict[str, Any]]) -> list[str]:
    """Models of which the same is to be said share a line."""
    names, folds = defaultdict(list), sum(map(_is_minor, models)) > _MOST_NAMES
    for model in models:
        names[_MINOR if folds and _is_minor(model) else account(model)].append(model["name"])
    found = [f"{_listed(each)}: {text}" for text, each in names.items()]
    major = [each for each in models if not _is_minor(each)] or models  # A probe gives no advice.
    if promoted := list(dict.fromkeys(name for each in major for name in each["promoted"])):
        found.append(f"to start with those in fp32, add {_OPTIONS.fp32_modules(promoted)}")
    return found


def account(model: dict[str, Any]) -> str:
    if not model["guarded_calls"]:
        return f"stayed in fp32: {_why_plain(model)}"
    if model["trained_in_fp32"]:
        others = f"{_calls(model['guarded_calls'])} without gradients in {model['dtype']}"
        return f"trained in fp32: {_why_plain(model)}; {others}"
    share, audit = model["half_fraction"], model["audit"]
    if model["dtype"] == "fp32":
        causes = [each["message"] for each in model["events"] if each["kind"] == "fp32_model"]
        return f"fp32 since {causes[-1]}" if causes else "fp32, as --dtype asks"
    counted = "arithmetic not counted" if share is None else f"{share:.1%} of its arithmetic"
    parts = [
        f"{model['dtype']}, {counted}{'' if share is None else ' in 16 bits'}",
        f"promoted to fp32: {_listed(model['promoted']) or 'nothing'}",
        f"replayed {model['replayed']}, dropped {model['dropped']}",
        "not audited",
    ]
    if audit is not None:
        kinds = {each["kind"] for each in model["events"] if each["step"] == audit["step"]}
        cure = " before its promotion" * ({"audit", "promoted"} <= kinds)
        error = f"{audit['subject']} {percent(audit['error'])} from fp32's{cure}"
        parts[-1] = f"audit at step {audit['step']:,}: {error}"
    parts += [f"{_calls(count)} in fp32 {why}" for why, count in model["fp32_calls"].items()]
    return "; ".join(parts)


def no_model(has_workers: bool) -> str:
    if has_workers:
        return "this process called no model; each worker that has called one has its own line"
    return "this process called no model that could be guarded, so nothing was wrapped"


def say(texts: list[str]) -> None:
    speaker = "safetrain"
    if rank := os.environ.get("RANK") or os.environ.get("LOCAL_RANK"):
        speaker += f" (rank {rank})"
    elif multiprocessing.parent_process() is not None:
        speaker += f" ({multiprocessing.current_process().name})"
    sys.stdout.flush()
    sys.stderr.write("".join(f"{speaker}: {text}\n" for text in texts))
    sys.stderr.flush()


def percent(fraction: float) -> str:
    """To two digits."""
    if 0 < fraction < 1e-5:
        return "under 0.001%"
    return f"{fraction:,.0%}" if fraction >= 0.1 else f"{100 * fraction:.2g}%"


def _is_minor(model: dict[str, Any]) -> bool:
    """As the layers are that a library has probed one by one."""
    is_idle = model["guarded_calls"] <= 1 and not model["trained"]
    reasons = {script_model.SMALL, script_model.MEASURED, script_model.PROBED}
    return is_idle and model["fp32_calls"].keys() <= reasons


def _why_plain(model: dict[str, Any]) -> str:
    reasons = dict(model["fp32_calls"])
    size, line = model["multiply_adds"] or 0, script_model.WORTH_16_BITS
    usual = next((each for each in reasons if each != script_model.MEASURED), None)
    if usual == script_model.SMALL and size < line:
        figures = f"{size:.2g} multiply-adds in a call, under {line:.0e}".replace("e+0", "e")
        return f"too small to gain from 16 bits ({figures}); --dtype fp16 overrides that"
    if reasons.get(script_model.MEASURED, 0) > 1 and not model["trained_in_fp32"]:
        return "no backward pass came through its matmuls; --dtype fp16 overrides that"
    text = ", ".join(f"{_calls(count)} {why}" for why, count in reasons.items())
    return text + "; with --dtype fp16 nothing is measured" * (script_model.MEASURED in reasons)


def _calls(count: int) -> str:
    return f"{count:,} call{'s' * (count != 1)}"


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more:,} more" * (more > 0)
