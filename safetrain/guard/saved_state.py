"""A guard's history as plain data. The keys are a stored format, so each is spelt out here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from safetrain.errors import ConfigError
from safetrain.guard.backoff import Backoff
from safetrain.guard.history import History, Loss, Probation
from safetrain.guard.passes import Tally
from safetrain.precision import plan
from safetrain.scaling.loss_scale import LossScale

FORMAT_VERSION = 2


def state_of(history: History) -> dict[str, Any]:
    counters, tally = history.counters, history.tally
    return {
        "format_version": FORMAT_VERSION,
        "first_scale": history.first_scale.state_dict(),
        "losses": [
            {
                "name": name,
                "scale": loss.scale.state_dict(),
                "batches": loss.batches,
                "faint_in_a_row": loss.faint_in_a_row,
                "incurable": loss.incurable,
                "overdue": loss.overdue,
                "error": loss.error,
                "needs_evidence": loss.needs_evidence,
            }
            for name, loss in history.losses.items()
        ],
        "evaluations": {place: each.batches for place, each in history.evaluations.items()},
        "promoted": list(history.engine.promoted),
        "probations": {
            name: {"since": each.since, "wait": each.wait}
            for name, each in history.probations.items()
        },
        "counters": {
            "replayed": counters.replayed,
            "dropped": counters.dropped,
            "dropped_in_a_row": counters.dropped_in_a_row,
        },
        "backoffs": {
            name: {"pause": each.pause, "period": each.period}
            for name, each in history.backoffs.items()
        },
        "tally": {"dtype": history.policy.dtype, "half": tally.half, "total": tally.total},
        "updates": list(history.updates),
        "events": dict(history.log.counts),
    }


def restore(history: History, state: Mapping[str, Any]) -> None:
    state, engine, counters = _upgraded(state), history.engine, history.counters
    plan.require_matches(engine.tree, state["promoted"], "the saved list of promotions")
    engine.promote(state["promoted"])
    history.first_scale.load_state_dict(state["first_scale"])
    history.losses, history.evaluations, history.tally = {}, {}, Tally()
    # In another dtype everything is counted and audited anew.
    same_dtype = state["tally"]["dtype"] == history.policy.dtype
    for saved in state["losses"]:
        loss = history.losses[saved["name"]] = Loss(LossScale(history.policy.loss_scale))
        loss.scale.load_state_dict(saved["scale"])
        if same_dtype:
            loss.batches, loss.faint_in_a_row = saved["batches"], saved["faint_in_a_row"]
            loss.incurable, loss.error = saved["incurable"], saved["error"]
            loss.overdue, loss.needs_evidence = saved["overdue"], saved.get("needs_evidence", False)
    history.batches = sum(loss.batches for loss in history.losses.values())
    if same_dtype:
        history.tally = Tally(state["tally"]["half"], state["tally"]["total"])
        for place, calls in state["evaluations"].items():
            history.evaluations[place] = Loss(history.first_scale, calls)
    history.probations = {
        name: Probation(each["since"], each["wait"]) for name, each in state["probations"].items()
    }
    for name, each in state["backoffs"].items():
        history.backoffs[name] = Backoff(each["pause"], each["period"])
    saved = state["counters"]
    counters.replayed, counters.dropped = saved["replayed"], saved["dropped"]
    counters.dropped_in_a_row = saved["dropped_in_a_row"]
    history.updates[:] = [*state["updates"], *history.updates][: len(history.updates)]
    history.log.counts = Counter(state["events"])


def _upgraded(state: Mapping[str, Any]) -> Mapping[str, Any]:
    version = state.get("format_version")
    if version not in (1, FORMAT_VERSION):
        raise ConfigError(
            f"this precision state has format version {version}, and this safetrain reads up to "
            f"version {FORMAT_VERSION}; pass what state_dict() gave, or upgrade safetrain"
        )
    if version == FORMAT_VERSION:
        return state
    # Version 1 began with one scale for all losses, and gained the other keys later.
    scale = state["loss_scale"]
    new = {"scale": scale, "faint_in_a_row": 0, "incurable": 0.0, "overdue": False, "error": 0.0}
    losses = [{**new, "name": f"{name}@", "batches": n} for name, n in state["batches"].items()]
    return {"first_scale": scale, "losses": losses, "evaluations": {}, "probations": {}, **state}
