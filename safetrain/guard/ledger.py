"""The guard's memory: the loss scale, the counters, and the words in which it reports."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from safetrain.errors import ConfigError, DivergenceError, PrecisionError
from safetrain.guard.backoff import Backoff
from safetrain.guard.events import Event, EventLog
from safetrain.guard.locate import Site
from safetrain.precision import places
from safetrain.precision.engine import Engine
from safetrain.precision.loss_scale import LossScale
from safetrain.precision.mode import Tally

FORMAT_VERSION = 1
# Hydra reads an entry that is not of this form as a number, or refuses it, unless it is quoted.
_PLAIN_ENTRY = re.compile(r"(?=.*[A-Za-z])[\w.:*?-]+")


@dataclasses.dataclass
class Counters:
    replayed: int = 0
    dropped: int = 0
    dropped_in_a_row: int = 0
    faint_in_a_row: int = 0  # Batches whose gradient needed a higher scale.


class Ledger:
    """Records decisions, and carries out those that outlast a batch."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.policy = engine, engine.policy
        self.scales = self.policy.dtype == "fp16"  # bf16 has fp32's range.
        self.loss_scale = LossScale(self.policy.loss_scale)
        self.log = EventLog()
        self.counters = Counters()
        # Of the searches for a higher scale, and for a hidden overflow.
        self.backoffs = {"faint": Backoff(), "hidden": Backoff()}
        self.tally = Tally()  # Since the latest promotion.
        self.updates = [0] * len(engine.optimizers)
        self.batches: Counter[str] = Counter()  # By the optimizers that a loss reaches.

    @property
    def scale(self) -> float:
        return self.loss_scale.value if self.scales else 1.0

    @property
    def step(self) -> int:
        """The number of the update that is being computed, from 1."""
        return 1 + (max(self.updates) if self.updates else self.batches.total())

    @property
    def tallies(self) -> bool:
        """Whether to count this batch's arithmetic. A prime period meets each of the losses."""
        batches = self.batches.total()
        return batches < 17 or batches % 17 == 0 or not self.tally.total

    def record(self, kind: str, text: str, site: Site | None = None) -> Event:
        site = site or Site("")
        module = places.pattern_for(self.engine.tree, site.place) if site.place else None
        message = f"step {self.step}: {text}"
        event = Event(self.step, kind, module, site.operator, site.magnitude, message)
        self.log.add(event)
        return event

    def count(self, tally: Tally) -> None:
        self.tally.half += tally.half
        self.tally.total += tally.total
        share = 1 - self.tally.half_fraction
        if not (self.scales and tally.total and share > 0.5) or self.log.counts["mostly_fp32"]:
            return
        text = f"{share:.0%} of the matmul arithmetic runs in fp32"
        if self.engine.promoted:
            self.record(
                "mostly_fp32", f"{text}; precision=bf16 has fp32's range and may suit better"
            )
        elif not self.policy.fp32_modules and not tally.half:
            advice = "if the code enters a torch.autocast of its own, remove it"
            self.record("mostly_fp32", f"{text}; {advice}")

    # ---- Decisions

    def rescale(self, scale: float, reason: str) -> None:
        """Record that this batch needs ``scale``, and follow it as far as the policy allows."""
        before = self.scale
        if scale < before:
            self.loss_scale.overflowed(lower_to=scale)
        elif self.policy.loss_scale.dynamic:
            self.loss_scale.value = scale
        outcome = "the scale is now" if self.scale == scale else "this batch was replayed at"
        text = f"{reason} at loss scale {before:g}; {outcome} {scale:g}"
        self.record("rescaled", text, Site("", magnitude=scale))

    def overflowed(self, sites: Sequence[Site], what: str | None = None) -> bool:
        """Respond as ``on_overflow`` says to places that fail. True if they are promoted."""
        findings = [f"{self.describe(site)} {what or self._reached(site)}" for site in sites]
        override = self.override([site.place for site in sites])
        if self.policy.on_overflow == "raise":
            self.record("overflow", findings[0], sites[0])
            raise PrecisionError(
                f"step {self.step}: {findings[0]}. Set precision.on_overflow=repair or {override}"
            )
        if self.policy.on_overflow == "skip":
            self.record("overflow", f"{findings[0]}. To run it in fp32: {override}", sites[0])
            return False
        self.engine.promote(site.place for site in sites)
        self.tally = Tally()
        for site, finding in zip(sites, findings, strict=True):
            remedy = f". To start that way: {override}" if site is sites[-1] else ""
            self.record("promoted", f"{finding}; it now runs in fp32{remedy}", site)
        return True

    def drop(self, cause: str, site: Site | None = None, error: Exception | None = None) -> None:
        self.counters.dropped += 1
        self.counters.dropped_in_a_row += 1
        self.record("dropped", f"dropped the batch: {cause}", site)
        if self.counters.dropped_in_a_row >= self.policy.max_bad_steps:
            raise DivergenceError(
                f"step {self.step}: {self.counters.dropped_in_a_row} batches in a row were "
                f"dropped (precision.max_bad_steps), the last because {cause}. "
                "The weights are those of the last good step"
            ) from error

    # ---- Words

    def describe(self, site: Site) -> str:
        names = {places.LOSS: "the loss code", places.ROOT: "the root module"}
        name = names.get(site.place, site.place)
        return f"{name} ({site.operator})" if site.operator else name

    def override(self, more: Sequence[str] = ()) -> str:
        """The command-line override that starts a run with today's fp32 places and ``more``."""
        patterns = [places.pattern_for(self.engine.tree, place) for place in more]
        entries = dict.fromkeys([*self.engine.fp32_patterns(), *patterns])
        quoted = (each if _PLAIN_ENTRY.fullmatch(each) else json.dumps(each) for each in entries)
        return f"'precision.fp32_modules=[{','.join(quoted)}]'"

    def _reached(self, site: Site) -> str:
        limit = torch.finfo(self.engine.setup.dtype).max
        if site.magnitude is None or site.magnitude <= limit:
            return f"is not finite in {self.policy.dtype}, but is in fp32"
        subject = "has a gradient of" if site.in_backward else "reached"
        return f"{subject} {_number(site.magnitude)}, above {self.policy.dtype}'s {_number(limit)}"

    # ---- Checkpoints

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "loss_scale": self.loss_scale.state_dict(),
            "promoted": list(self.engine.promoted),
            "counters": dataclasses.asdict(self.counters),
            "backoffs": {name: dataclasses.asdict(each) for name, each in self.backoffs.items()},
            "tally": {"dtype": self.policy.dtype, **dataclasses.asdict(self.tally)},
            "updates": list(self.updates),
            "batches": dict(self.batches),
            "events": dict(self.log.counts),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        version = state.get("format_version")
        if version != FORMAT_VERSION:
            raise ConfigError(
                f"this precision state has format version {version}, and this safetrain reads "
                f"version {FORMAT_VERSION}; pass MixedPrecision.state_dict(), or upgrade safetrain"
            )
        places.require_matches(self.engine.tree, state["promoted"], "the saved list of promotions")
        self.loss_scale.load_state_dict(state["loss_scale"])
        self.engine.promoted = list(state["promoted"])
        self.engine.place()
        self.counters = Counters(**state["counters"])
        self.backoffs = {name: Backoff(**state["backoffs"][name]) for name in self.backoffs}
        tally = state["tally"]
        same_dtype = tally["dtype"] == self.policy.dtype
        self.tally = Tally(tally["half"], tally["total"]) if same_dtype else Tally()
        self.batches = Counter(state["batches"] if same_dtype else {})  # A new dtype is audited.
        self.updates[:] = [*state["updates"], *self.updates][: len(self.updates)]
        self.log.counts = Counter(state["events"])


def _number(value: float) -> str:
    return f"{value:,.0f}" if value < 1e9 else f"{value:.3g}"
