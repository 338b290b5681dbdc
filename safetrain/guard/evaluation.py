"""A call that has no backward pass, as a batch for the guard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from safetrain.guard.flags import OverflowFlags
from safetrain.guard.parallel import ALONE
from safetrain.guard.passes import Batch
from safetrain.guard.repair.locate import Finder
from safetrain.guard.results import Objective, PassResult, PassSpec
from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.state.walks import ModelState, reach_of
from safetrain.precision.engine import Engine
from safetrain.precision.mode import Observer, PrecisionMode
from safetrain.precision.scope import call_place
from safetrain.precision.trust import PERIOD
from safetrain.runtime.tensors import Args, Function, Kwargs, reals_in


class Evaluation(Batch):
    """One call of a module's ``forward``, on this rank alone.

    The ``output`` of its result is what the caller gets, also if that is not finite in fp32 either.
    """

    differentiates = is_whole = False
    is_evaluation = learns = True

    def __init__(
        self,
        engine: Engine,
        module: nn.Module,
        call: tuple[Function, Args, Kwargs],
        observers: Sequence[Observer] = (),
        state: ModelState | None = None,
    ) -> None:
        reach = reach_of(engine.tree, [module], [*call[1], *call[2].values()], state)
        super().__init__(engine, ALONE, Snapshot(reach, engine.device))
        self.place = self.loss = engine.tree.names.get(id(module), "")
        self._call = call
        self._replay_observers = [*self.observers, *observers]
        self.observers = [*self._replay_observers, OverflowFlags()]

    def run(self, spec: PassSpec) -> PassResult:
        """A replay is eager, and redoes in fp32 whatever operator still overflows."""
        if self.passes:
            self.observers = self._replay_observers
            redoing = [Finder(self.engine.tree)] if spec.shielded and not spec.trial else []
            spec = spec._replace(trial=True, observers=[*spec.observers, *redoing])
        return super().run(spec)

    def compute(self, mode: PrecisionMode) -> Any:
        return call_place(mode, self.place, *self._call)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        # -inf is how logits are masked. It may be an overflow where no operator was watched.
        ranges = [each.aminmax() for each in reals_in(computed)]
        flags = [-lowest for lowest, _ in ranges] if self.router and self.router.trusted else []
        return Objective(computed, [highest for _, highest in ranges], flags)

    def counts(self, history: Any) -> bool:
        """Once a model trains, that is what counts."""
        if history.batches:
            return False
        return not history.tally.total or history.record_of(self).batches % PERIOD == 0

    def discard(self) -> bool:
        """The call has taken place, but its NaN must not stay in a buffer."""
        self.accept(PassResult(None))
        self.snapshot.buffers.restore()
        return not self.replays  # Else the caller gets what fp32, or on_overflow=skip, gives.
