"""A guard's history as plain data. The keys are a stored format, so each is spelt out here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from safetrain.errors import ConfigError
from safetrain.guard.backoff import Backoff
from safetrain.guard.history import Counters, History, Loss, Probation
from safetrain.guard.tally import Tally
from safetrain.precision import plan
from safetrain.scaling.loss_scale import LossScale

FORMAT_VERSION = 2
# The fields that are stored under their own names. To rename one takes a new version.
_FIELDS: dict[type, tuple[str, ...]] = {
    Loss: ("batches", "faint_in_a_row", "incurable", "overdue", "error", "needs_evidence"),
    Probation: ("since", "wait"),
    Counters: ("replayed", "dropped", "dropped_in_a_row"),
    Backoff: ("pause", "period"),
    Tally: ("half", "total"),
}
Record = TypeVar("Record")


def state_of(history: History) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "first_scale": history.first_scale.state_dict(),
        "losses": [
            {"name": name, "scale": loss.scale.state_dict(), **_fields(loss)}
            for name, loss in history.losses.items()
        ],
        "evaluations": {place: each.batches for place, each in history.evaluations.items()},
        "promoted": list(history.engine.promoted),
        "probations": {name: _fields(each) for name, each in history.probations.items()},
        "counters": _fields(history.counters),
        "backoffs": {name: _fields(each) for name, each in history.backoffs.items()},
        "tally": {"dtype": history.policy.dtype, **_fields(history.tally)},
        "updates": list(history.updates),
        "events": dict(history.log.counts),
    }


def restore(history: History, state: Mapping[str, Any]) -> None:
    state = _upgraded(state)
    plan.require_matches(history.engine.tree, state["promoted"], "the saved list of promotions")
    history.engine.promote(state["promoted"])
    history.first_scale.load_state_dict(state["first_scale"])
    # In another dtype everything is counted and audited anew.
    same_dtype, history.losses = state["tally"]["dtype"] == history.policy.dtype, {}
    for saved in state["losses"]:
        (scale := LossScale(history.policy.loss_scale)).load_state_dict(saved["scale"])
        history.losses[saved["name"]] = _filled(Loss(scale), saved if same_dtype else {})
    history.batches = sum(loss.batches for loss in history.losses.values())
    history.tally = _filled(Tally(), state["tally"] if same_dtype else {})
    calls = state["evaluations"] if same_dtype else {}
    history.evaluations = {place: Loss(history.first_scale, n) for place, n in calls.items()}
    history.probations = {k: _filled(Probation(0), v) for k, v in state["probations"].items()}
    history.backoffs = {k: _filled(Backoff(), state["backoffs"][k]) for k in history.backoffs}
    _filled(history.counters, state["counters"])
    history.updates[:] = [*state["updates"], *history.updates][: len(history.updates)]
    history.log.counts = Counter(state["events"])


def _fields(record: object) -> dict[str, Any]:
    return {key: getattr(record, key) for key in _FIELDS[type(record)]}


def _filled(record: Record, saved: Mapping[str, Any]) -> Record:
    """A field that an earlier release did not store keeps its default."""
    for key, default in _fields(record).items():
        setattr(record, key, saved.get(key, default))
    return record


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
    losses = [{"name": f"{k}@", "scale": scale, "batches": n} for k, n in state["batches"].items()]
    return {"first_scale": scale, "losses": losses, "evaluations": {}, "probations": {}, **state}
