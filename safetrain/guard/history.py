"""What the guard remembers from batch to batch, and how that is saved."""

from __future__ import annotations

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from safetrain.errors import ConfigError
from safetrain.guard.backoff import Backoff
from safetrain.guard.events import Event, EventLog
from safetrain.guard.passes import Batch, Tally
from safetrain.guard.repair.locate import Site
from safetrain.precision import plan
from safetrain.precision.engine import Engine
from safetrain.scaling.loss_scale import LossScale

# Keys are only ever added, each with a default, so every release reads every other's state.
FORMAT_VERSION = 1
# In steps. A relapse costs about 5 passes, so even the first adds under 2%. Each doubles the wait.
PROBATION = 256


@dataclasses.dataclass
class Counters:
    replayed: int = 0
    dropped: int = 0
    dropped_in_a_row: int = 0


@dataclasses.dataclass
class Loss:
    """One of the losses that a run computes, or a module that it calls without gradients."""

    scale: LossScale
    batches: int = 0
    faint_in_a_row: int = 0  # Batches whose gradient needed a higher scale.
    incurable: float = 0.0  # The excess error that its latest search has left as it is.
    overdue: bool = False  # Whether its latest audit fell on a batch that could not be replayed.
    error: float = 0.0  # The relative error that its latest audit had to leave.


@dataclasses.dataclass
class Probation:
    """A promoted place may return to 16 bits ``wait`` steps after it last needed fp32."""

    since: int
    wait: int = PROBATION


class Audit(NamedTuple):
    """A comparison with fp32, and the relative error that it found, before any cure."""

    step: int
    subject: str  # "gradient" or "output".
    error: float


class History:
    def __init__(self, engine: Engine, optimizers: int) -> None:
        self.engine, self.policy, self.wording = engine, engine.policy, engine.wording
        self.latest_audit: Audit | None = None
        self.log, self.counters = EventLog(), Counters()
        self.losses: dict[str, Loss] = {}  # The latest last.
        self.evaluations: dict[str, Loss] = {}  # By place.
        self.probations: dict[str, Probation] = {}
        # Of the searches for a higher scale, and for a hidden overflow.
        self.backoffs = {"faint": Backoff(), "hidden": Backoff()}
        self.tally = Tally()  # Since the plan last changed.
        self.batches = 0  # Accepted ones, of all the losses.
        self.updates = [0] * optimizers
        self._first_scale = LossScale(self.policy.loss_scale)

    @property
    def scales(self) -> bool:
        """Whether the loss is scaled. bf16 has fp32's range."""
        return self.engine.dtype == "fp16"

    @property
    def step(self) -> int:
        """The number of the update that is being computed, from 1."""
        return 1 + (max(self.updates) if self.updates else self.batches)

    @property
    def latest_scale(self) -> LossScale:
        return next(reversed(self.losses.values())).scale if self.losses else self._first_scale

    @property
    def tallies(self) -> bool:
        """Whether to count this batch's arithmetic. A prime period meets each of the losses."""
        batches = self.batches
        return batches < 17 or batches % 17 == 0 or not self.tally.total

    def loss(self, name: str) -> Loss:
        """A name is ``what it feeds@its code``. New code starts from the scale of its kin."""
        if (loss := self.losses.pop(name, None)) is None:
            feeds = name.rpartition("@")[0]
            kin = [each for key, each in self.losses.items() if key.rpartition("@")[0] == feeds]
            loss = Loss(copy.copy(kin[-1].scale if kin else self._first_scale))
        self.losses[name] = loss
        return loss

    def scale_of(self, name: str) -> float:
        value = self.loss(name).scale.value
        return value if self.scales else 1.0

    def record_of(self, batch: Batch) -> Loss:
        if batch.differentiates:
            return self.loss(batch.loss or "")
        if (place := batch.loss or "") not in self.evaluations:
            self.evaluations[place] = Loss(self._first_scale)
        return self.evaluations[place]

    def audit_is_due(self, loss: Loss, *, repaired: bool = False, ahead: int = 0) -> bool:
        """On a loss's batches 1, 2, 4, ... up to ``audit_every``, and on each multiple of that."""
        number, every = loss.batches + ahead + 1, self.policy.audit_every
        early = number <= every and number.bit_count() == 1
        due = early or repaired or loss.overdue
        return self.engine.mixed and bool(every) and (due or number % every == 0)

    def watched_places(self) -> frozenset[str]:
        """The fp32 places whose headroom each pass measures, for an audit that may demote some."""
        watches = self.engine.promoted and self.scales and self.policy.audit_every
        return self.engine.plan.places if watches else frozenset()

    def probation(self, pattern: str) -> Probation:
        return self.probations.setdefault(pattern, Probation(self.step))

    def record(self, kind: str, text: str, site: Site | None = None) -> None:
        site = site or Site("")
        module = plan.pattern_for(self.engine.tree, site.place) if site.place else None
        message = f"step {self.step}: {text}"
        event = Event(self.step, kind, module, site.operator, site.magnitude, message)
        self.log.add(event, self.wording.about(message))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "loss_scale": self.latest_scale.state_dict(),
            "first_scale": self._first_scale.state_dict(),
            "losses": [
                {**vars(loss), "name": name, "scale": loss.scale.state_dict()}
                for name, loss in self.losses.items()
            ],
            "evaluations": {name: each.batches for name, each in self.evaluations.items()},
            "promoted": list(self.engine.promoted),
            "probations": {name: dict(vars(each)) for name, each in self.probations.items()},
            "counters": dict(vars(self.counters)),
            "backoffs": {name: dict(vars(each)) for name, each in self.backoffs.items()},
            "tally": {"dtype": self.policy.dtype, **vars(self.tally)},
            "updates": list(self.updates),
            "batches": {name: loss.batches for name, loss in self.losses.items()},
            "events": dict(self.log.counts),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("format_version")
        if version != FORMAT_VERSION:
            raise ConfigError(
                f"this precision state has format version {version}, and this safetrain reads "
                f"version {FORMAT_VERSION}; pass what state_dict() gave, or upgrade safetrain"
            )
        plan.require_matches(self.engine.tree, state["promoted"], "the saved list of promotions")
        self.engine.promote(state["promoted"])
        self._first_scale = self._scale(state.get("first_scale", state["loss_scale"]))
        saved = state.get("losses")
        if saved is None:  # All losses had one scale.
            counts = state["batches"].items()
            saved = [
                {"name": f"{k}@", "scale": state["loss_scale"], "batches": n} for k, n in counts
            ]
        tally = state["tally"]
        same_dtype = tally["dtype"] == self.policy.dtype
        self.tally = Tally(tally["half"], tally["total"]) if same_dtype else Tally()
        self.losses = {}
        for fields in map(dict, saved):
            name, scale = fields.pop("name"), self._scale(fields.pop("scale"))
            self.losses[name] = Loss(scale, **fields if same_dtype else {})  # A new one is audited.
        self.batches = sum(loss.batches for loss in self.losses.values())
        calls = state.get("evaluations", {}) if same_dtype else {}
        self.evaluations = {name: Loss(self._first_scale, n) for name, n in calls.items()}
        probations = state.get("probations", {}).items()
        self.probations = {name: Probation(**each) for name, each in probations}
        self.counters = Counters(**{name: state["counters"][name] for name in vars(self.counters)})
        self.backoffs = {name: Backoff(**state["backoffs"][name]) for name in self.backoffs}
        self.updates[:] = [*state["updates"], *self.updates][: len(self.updates)]
        self.log.counts = Counter(state["events"])

    def _scale(self, state: Mapping[str, Any]) -> LossScale:
        scale = LossScale(self.policy.loss_scale)
        scale.load_state_dict(state)
        return scale
