"""Guards a call that has no backward pass, with one host read unless something has overflowed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from torch import nn

from safetrain.guard.guard import Dropped, Guard
from safetrain.guard.parallel import ALONE
from safetrain.guard.passes import Batch, Objective, PassResult, PassSpec
from safetrain.guard.repair.locate import Finder, Site, Watch
from safetrain.guard.state.snapshot import Snapshot
from safetrain.guard.state.walks import reach_of
from safetrain.precision.engine import Engine
from safetrain.precision.mode import Observer, PrecisionMode
from safetrain.precision.plan import Plan
from safetrain.precision.scope import call_place
from safetrain.runtime.tensors import Args, Function, Kwargs, reals_in


class Owner(Protocol):
    """What a door does about an evaluation's faults."""

    engine: Engine

    def plan_after(self, sites: Sequence[Site]) -> Plan | None:
        """The plan in which to replay a call whose ``sites`` have failed, if it is to be."""

    def redone_in_fp32(self, *, cured: bool) -> None:
        """No operator has overflowed, and yet an output was not finite."""


class ModuleCall(Batch):
    """One call of a module's ``forward``, on this rank alone."""

    differentiates = False

    def __init__(
        self, engine: Engine, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
    ) -> None:
        reach = reach_of(engine.tree, [module], [args, kwargs])
        super().__init__(engine, ALONE, Snapshot(reach, engine.device))
        self.place, self.call = engine.tree.names.get(id(module), ""), (forward, args, kwargs)
        self.loss = self.place

    def compute(self, mode: PrecisionMode) -> Any:
        return call_place(mode, self.place, *self.call)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        # -inf is how logits are masked.
        return Objective(computed, [each.amax() for each in reals_in(computed)])

    def accept(self, result: PassResult) -> None:
        super().accept(result)
        if not result.ok:
            self.snapshot.buffers.restore()


def evaluate(
    owner: Owner,
    module: nn.Module,
    forward: Function,
    args: Args,
    kwargs: Kwargs,
    observers: Sequence[Observer] = (),
) -> Any:
    """What ``forward`` returns. If that is not finite in fp32 either, the caller gets it so."""
    return settle(owner, ModuleCall(owner.engine, module, forward, args, kwargs), observers)


def settle(owner: Owner, batch: ModuleCall, observers: Sequence[Observer]) -> Any:
    engine, plan_before = owner.engine, owner.engine.plan

    def run(plan: Plan, *watching: Observer, shielded: bool = True) -> PassResult:
        # Only a first pass may be compiled. There, an overflow has to show in an output.
        options: dict[str, Any] = {"trial": batch.passes > 0, "shielded": shielded}
        return batch.run(
            PassSpec(plan, backward=False, observers=[*observers, *watching], **options)
        )

    with batch:
        result = run(engine.plan, Watch())
        if result.doubtful or not result.ok:
            finder = Finder(engine.tree)
            result = run(engine.plan, finder)
            if sites := [s for s in finder.sites.values() if s.place not in engine.plan.places]:
                plan = owner.plan_after(sites)
                repairs = [Finder(engine.tree)] if plan else []
                result = run(plan or engine.plan, *repairs, shielded=plan is not None)
                if plan is None and result.error is None:
                    batch.accept(result)
                    return result.output
        if not result.ok:  # As from an underflow that ends in 0/0, or from bad data.
            result = run(batch.all_fp32(), shielded=False)
            if (error := result.error) is None:
                owner.redone_in_fp32(cured=result.ok)
            elif isinstance(owner, Guard) and (plain := owner.without_the_table(batch, error)):
                result = plain
            else:
                raise batch.explained(error)
        elif isinstance(owner, Guard):  # A converted model has no fp32 weights to compare with.
            try:
                result = owner.audit_if_due(batch, result, repaired=engine.plan is not plan_before)
            except Dropped:
                result = run(batch.all_fp32(), shielded=False)
        batch.accept(result)
        return result.output
