"""One pass over a batch: from a ``PassSpec`` to a ``PassResult``, starting from a snapshot."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from safetrain.compat import compiler
from safetrain.errors import SafetrainError
from safetrain.guard import gradients
from safetrain.guard.backward_code import BackwardCode
from safetrain.guard.flags import OverflowFlags
from safetrain.guard.gradients import Gradients, Graph
from safetrain.guard.parallel import Parallel
from safetrain.guard.results import FP16_MAX, Checks, Failure, Objective, PassResult, PassSpec
from safetrain.guard.state.buffers import Buffers
from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.symptoms import is_alive, may_be_a_symptom
from safetrain.guard.tally import Tally
from safetrain.precision.engine import Engine
from safetrain.precision.mode import Observer, PrecisionMode, Signals
from safetrain.precision.plan import Plan
from safetrain.precision.scope import NOTHING
from safetrain.precision.trust import Router
from safetrain.runtime import frames, spare_memory
from safetrain.runtime.tensors import to_host

_FROM_A_REPLAY = (
    "Only safetrain's replay of this batch raised this; its first run did not. A function that "
    "may be replayed must not use up iterators, files or other state that cannot be put back: "
    "do that before the call."
)
_UNSAVED = (
    "It cannot be replayed, as a module has edited a tensor or an array in place for the first "
    "time; that module is watched from now on"
)


class Batch:
    """Something that can be run again, and the state before it. Each entry point has a subclass."""

    differentiates = True
    replays = True  # Whether its forward pass can be repeated.
    retries = True  # Whether its backward pass can.
    audits = True  # Whether it is ever compared with fp32.
    runs_hooks = True  # If not, it only stands in for a batch, and each of its passes is a trial.
    is_evaluation = False  # No backward follows, so its caller gets even what is not finite.
    learns = False  # Whether its passes call modules that may come to be trusted.
    why_no_replay = ""
    is_whole = True  # Whether it stands for all of a step's arithmetic.
    loss: str | None = None  # The name of the loss that it computes, once that is known.

    def __init__(self, engine: Engine, parallel: Parallel, snapshot: Snapshot) -> None:
        self.engine, self.parallel, self.snapshot = engine, parallel, snapshot
        self.ranks, self._broadcasts = parallel.ranks, parallel.buffer_broadcasts()
        self.observers: list[Observer] = [snapshot]
        self.passes, self.tally, self.backward_code = 0, Tally(), BackwardCode(engine)
        self._dirty = self._has_returned = False
        self._trusts = True  # Only its first pass may.
        self.router: Router | None = None  # The latest pass's.
        self._errors: list[Exception] = []  # Its passes'.
        # A rank that ran out of memory could not tell the others, so they take no chance.
        self._offloads = parallel.many and engine.device.type != "cpu"

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        """Undo what has not been kept. An error's frames lead back to the results that hold it."""
        shown = [each for each in (raised, raised and raised.__cause__) if each is not None]
        errors, self._errors = [*shown, *self._errors], []
        for error in errors:
            frames.clear_own_frames(error)
            if error not in shown:
                error.__traceback__ = None
        self.rewind()

    def compute(self, mode: PrecisionMode) -> Any:
        """The user's code, which runs under ``mode``."""
        raise NotImplementedError

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        raise NotImplementedError

    def scale_for(self, graph: Graph) -> float:
        """Find out which loss this is, and return its scale."""
        raise NotImplementedError

    def gradients(
        self, mode: PrecisionMode, objective: Objective, graph: Graph, spec: PassSpec
    ) -> Gradients:
        """The gradients at ``spec.scale``, with every ``.grad`` left as it was."""
        raise NotImplementedError

    def factor(self, spec: PassSpec) -> Any:
        """What a pass multiplies the true gradients by. It may be a tensor on the device."""
        return spec.scale or 1.0

    def can_test_functions(self) -> bool:
        return self.retries

    def can_widen(self) -> bool:
        """Whether a replay in another plan really computes in other dtypes."""
        return self.replays

    def counts(self, history: Any) -> bool:
        """Whether to count the next pass's arithmetic. A replay may be in another plan."""
        return history.tallies or self.passes > 0

    def buffers(self) -> Buffers:
        """Those that the latest pass may have changed."""
        return self.snapshot.buffers

    def unit(self) -> float:
        """The true gradient for which a pass at scale 1 gives 1."""
        return 1.0

    def state(self) -> Hashable:
        """What its calls depend on, besides their arguments."""
        return self.snapshot.version

    def run(self, spec: PassSpec) -> PassResult:
        """One pass. If it has trusted some modules and met a surprise, a watched one follows."""
        result = self._fitting_pass(spec)
        if result.failure in (None, Failure.BACKWARD) and not result.may_hide_overflow:
            return result
        self.before_replay()
        router = self.router
        if not (self.ranks.any(bool(router and router.trusted)) and self.replays):
            return result
        if router is not None:
            router.distrust()
        if result.error is not None:
            spare_memory.free_failed_pass(result.error, self.engine.device)
        del result
        self.passes -= 1
        return self._fitting_pass(spec)

    def before_replay(self) -> None:
        """Find out whether the latest pass can be undone. Several ranks have agreed on that."""
        has_data_set = self.snapshot.contents.copy_data_set()
        if not has_data_set or (not self.parallel.many and self._has_unsaved_writes()):
            self._forbid_replays()

    def _has_unsaved_writes(self) -> bool:
        return bool(self.router and self.router.trusted) and self.snapshot.has_unsaved_writes()

    def _forbid_replays(self) -> None:
        """The latest pass has to serve, as one of torch.amp's would."""
        if self.router is not None and self.replays:
            self.router.distrust()
        self.replays, self.retries, self.why_no_replay = False, False, _UNSAVED

    def _fitting_pass(self, spec: PassSpec) -> PassResult:
        try:
            return self._attempt(spec)
        except torch.OutOfMemoryError as error:
            if self.parallel.many or not spare_memory.release():
                raise
            spare_memory.free_failed_pass(error, self.engine.device)
        self.tally.half = self.tally.total = 0
        return self._attempt(spec)

    def _attempt(self, spec: PassSpec) -> PassResult:
        """A pass from top to bottom: forward, backward, and one read."""
        engine, code = self.engine, self.backward_code
        if self._dirty:
            self.rewind()
        code.begin()
        self.passes, self._dirty = self.passes + 1, True
        signals = Signals(awaited=functools.partial(bool, spec.shielded), measured=spec.measured)
        observers = [*self.observers, *spec.observers]
        mode = PrecisionMode(engine.setup, spec.plan, observers, signals=signals)
        self.router, trusts, self._trusts = None, self._trusts and not spec.observers, False
        if self.learns and not spec.trial and engine.can_trust():
            checks_outputs = OverflowFlags in map(type, observers)
            options = {"trusts": trusts, "checks_outputs": checks_outputs}
            self.router = Router(engine.trust, self.state(), self.snapshot.holds, **options)
            mode.route = self.router.route
        eagerly = compiler.eagerly() if spec.trial else NOTHING
        with eagerly, engine.passing(mode), self.parallel.in_lockstep():
            error = None
            try:
                with engine.forward(mode):
                    computed = self.compute(mode)
                objective = self.objective(computed, spec)
                del computed
            except Exception as raised:
                error = self._symptom(raised)
            if self._must_stop(mode, spec, error):
                return PassResult(Failure.ERROR, spec.scale or 1.0, error=error)
            found: Gradients = {}
            if spec.backward:
                graph = objective.graph or gradients.survey(objective.roots)
                if spec.scale is None:
                    spec = spec._replace(scale=self.scale_for(graph))
                counts = self.runs_hooks and not spec.trial
                try:
                    with code.running(mode, graph, self.factor(spec), spec, counts=counts):
                        found = self.gradients(mode, objective, graph, spec)
                except Exception as raised:
                    if self.parallel.many:
                        raise
                    return PassResult(Failure.ERROR, spec.scale or 1.0, error=self._symptom(raised))
            self._has_returned |= self.passes == 1
            unchecked = PassResult(
                None, spec.scale or 1.0, objective.output, None, found, untested=bool(code.untested)
            )
            checks = Checks(unchecked, objective, signals, self.buffers(), code.peaks)
        return self.conclude(checks)

    def _must_stop(self, mode: PrecisionMode, spec: PassSpec, error: Exception | None) -> bool:
        """After forward. The ranks agree, as one that left now would miss the others' reduction."""
        setup, router, mode.route = mode.setup, self.router, None
        setup.weights.invalidate()  # Backward frees each copy as it passes.
        if setup.is_compiled is None and not spec.trial:
            setup.is_compiled = False
        is_known = router is None or not router.is_surprised
        has_raised, is_surprised, is_unsaved = self.ranks.largest(
            error is not None,
            not is_known,
            (self.parallel.many or not is_known) and self._has_unsaved_writes(),
        )
        if is_unsaved:
            self._forbid_replays()
        return bool(has_raised or (is_surprised and not is_unsaved))

    def trial(self, plan: Plan, *observers: Observer, **options: Any) -> PassResult:
        """A pass to learn from."""
        spec, code = PassSpec(plan, trial=True, observers=observers, **options), self.backward_code
        result = self.run_or_offload(spec)
        if result.error is not None and code.has_skipped:  # Other code may depend on such a hook.
            code.skips_none = True
            return self.run_or_offload(spec)
        return result

    def run_or_offload(self, spec: PassSpec) -> PassResult:
        """If the pass does not fit, the host keeps what it saves for backward."""
        if not self._offloads:
            try:
                return self.run(spec)
            except torch.OutOfMemoryError as error:
                if self.parallel.many:
                    raise
                spare_memory.free_failed_pass(error, self.engine.device)
                self._offloads = True
        with torch.autograd.graph.save_on_cpu():
            return self.run(spec)

    def settled_scale(self, plan: Plan, failing: float, floor: float) -> float | None:
        """The highest scale below ``failing`` at which no gradient overflows, if there is one."""
        scale = failing
        while scale > floor:
            # What overflowed is then 1 or more, so its size can still be read.
            scale = max(floor, scale / 2**16)
            if (probe := self.trial(plan, scale=scale, probe=True)).ok:
                return max(scale, min(self.highest_scale(probe), failing / 2))
        return None

    def highest_scale(self, probe: PassResult) -> float:
        """By a probe's peak, and by its norm, whose square has to fit in fp32."""
        peak = max(self.ranks.all_gather(probe.peak))
        room = min(FP16_MAX / max(peak, 2**-24), 2**63 / max(probe.norm, 1))
        return probe.scale * 2.0 ** math.floor(math.log2(room))

    def all_fp32(self) -> Plan:
        return self.engine.plan_with(self.engine.half_places())

    def rewind(self) -> None:
        """Undo the latest pass, unless it was kept."""
        if self._dirty:
            self._dirty = False
            self.parallel.reset()
            self.parallel.set_buffer_broadcasts(self._broadcasts)
            self.backward_code.undo()
            self.snapshot.restore()

    def discard(self) -> bool:
        """Give the batch up. False if that has been counted already."""
        self.rewind()
        return True

    def accept(self, result: PassResult) -> None:
        """Keep what the latest pass did."""
        self._dirty = False
        self.snapshot.keep(is_trusted=bool(self.router and self.router.trusted))
        if self.engine.mixed and (self.differentiates or not self.engine.storage.has_half):
            self.snapshot.widen(self.engine.tree.quantised)

    @contextlib.contextmanager
    def keeping(self, latest: PassResult) -> Iterator[None]:
        """Run trials in a block, and then return to the state that the latest pass left."""
        if self.parallel.reuses_gradients:
            latest.gradients.update({k: (p, g.clone()) for k, (p, g) in latest.gradients.items()})
        self.parallel.reset()
        present, code = self.snapshot.present(), self.backward_code
        effects, code.effects = code.effects, None
        broadcasts = self.parallel.buffer_broadcasts()
        yield
        self.rewind()
        present.restore()
        self.parallel.set_buffer_broadcasts(broadcasts)
        self._dirty, code.effects = True, effects

    def explained(self, error: Exception) -> Exception:
        """An error for the user, with a note if it is one that only a replay has met."""
        if self._has_returned and not self.is_from_a_replay(error):
            error.add_note(_FROM_A_REPLAY)
        return error

    @staticmethod
    def is_from_a_replay(error: Exception) -> bool:
        return _FROM_A_REPLAY in getattr(error, "__notes__", ())

    def _symptom(self, error: Exception) -> Exception:
        """The error, if a replay may explain it. Any other is raised."""
        if not is_alive(self.engine.device):  # A kernel has asserted: nothing can be put back.
            self._dirty = False
            raise error
        if isinstance(error, SafetrainError | torch.OutOfMemoryError):
            raise error
        if not may_be_a_symptom(error):
            raise self.explained(error)
        self._errors.append(error)
        return error

    def conclude(self, checks: Checks) -> PassResult:
        """Decide with one host read."""
        return checks.result(to_host(checks.scalars), self.ranks)
