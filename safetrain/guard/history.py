"""What the guard remembers from batch to batch."""

from __future__ import annotations

import copy
import dataclasses
from typing import NamedTuple

from safetrain.guard.backoff import Backoff
from safetrain.guard.events import Event, EventLog
from safetrain.guard.passes import Batch
from safetrain.guard.repair.locate import Site
from safetrain.guard.tally import Tally
from safetrain.precision import plan
from safetrain.precision.engine import Engine
from safetrain.precision.trust import PERIOD
from safetrain.scaling.loss_scale import LossScale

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
    needs_evidence: bool = False  # Whether that audit's first comparison failed.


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
        self.first_scale = LossScale(self.policy.loss_scale)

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
        return next(reversed(self.losses.values())).scale if self.losses else self.first_scale

    @property
    def tallies(self) -> bool:
        """Whether to count this batch's arithmetic. A prime period meets each of the losses."""
        batches = self.batches
        return batches < 4 or batches % PERIOD == 0 or not self.tally.total

    def loss(self, name: str) -> Loss:
        """A name is ``what it feeds@its code``. New code starts from the scale of its kin."""
        if (loss := self.losses.pop(name, None)) is None:
            feeds = name.rpartition("@")[0]
            kin = [each for key, each in self.losses.items() if key.rpartition("@")[0] == feeds]
            loss = Loss(copy.copy(kin[-1].scale if kin else self.first_scale))
        self.losses[name] = loss
        return loss

    def scale_of(self, name: str) -> float:
        value = self.loss(name).scale.value
        return value if self.scales else 1.0

    def record_of(self, batch: Batch) -> Loss:
        if batch.differentiates:
            return self.loss(batch.loss or "")
        if (place := batch.loss or "") not in self.evaluations:
            self.evaluations[place] = Loss(self.first_scale)
        return self.evaluations[place]

    def audit_is_due(self, loss: Loss, *, repaired: bool = False, ahead: int = 0) -> bool:
        """On a loss's batches 1, 2, 4, ... up to ``audit_every``, and on each multiple of that."""
        number, every = loss.batches + ahead + 1, self.policy.audit_every
        early = number <= every and number.bit_count() == 1
        due = early or repaired or loss.overdue
        return self.engine.mixed and bool(every) and (due or number % every == 0)

    def measured_places(self) -> frozenset[str]:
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
