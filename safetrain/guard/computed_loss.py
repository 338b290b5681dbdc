"""``backward(loss)``, for a loss that is computed already. Only its backward can be repeated."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from safetrain.guard import gradients
from safetrain.guard.backward_code import custom_nodes, has_untested
from safetrain.guard.history import History
from safetrain.guard.losses import LossBatch
from safetrain.guard.parallel import Parallel
from safetrain.guard.results import Objective, PassResult, PassSpec
from safetrain.guard.state.buffers import Buffers
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.snapshot import Snapshot
from safetrain.runtime.tensors import tensors_in


class ComputedLoss(LossBatch):
    """``block`` has the buffers from before the forward pass, and the alarms that it has left."""

    replays = learns = False
    why_no_replay = (
        "backward(loss) cannot replay it, so the next batches are checked for an overflow; "
        "backward(lambda: ...) finds the cause and loses no batch"
    )

    def __init__(
        self,
        history: History,
        parallel: Parallel,
        loss: Any,
        block: tuple[Buffers, list[Tensor]],
        *,
        retries: bool,
        retain_graph: bool,
        inputs: Any,
    ) -> None:
        snapshot = Snapshot(Reach(()), history.engine.device)
        snapshot.buffers, self._alarms = block
        custom = custom_nodes(gradients.survey(tensors_in(loss)))
        is_alone = not (parallel.replicated or parallel.sharded)
        # A custom function may use up what it has saved, so it is run again only to be tested.
        self.retries = retries and is_alone and not custom
        self._tests = is_alone and has_untested(history.engine, custom)
        self._frees = (self.retries or self._tests) and not retain_graph
        options = {"retain_graph": retain_graph or self._frees, "inputs": inputs}
        super().__init__(history, parallel, snapshot, lambda: loss, **options)

    def objective(self, computed: Any, spec: PassSpec) -> Objective:
        objective = super().objective(computed, spec)
        return objective._replace(checks=[*objective.checks, *self._alarms])

    def rewind(self) -> None:
        """What the block did must stay."""
        if self._dirty:
            self.backward_code.undo()

    def can_test_functions(self) -> bool:
        return self._tests

    def discard(self) -> bool:
        self.parallel.reset()
        self.snapshot.buffers.restore()
        return True

    def accept(self, result: PassResult) -> None:
        super().accept(result)
        if self._frees:  # Only a backward pass frees what the graph has saved.
            self.retain_graph = False
            self.trial(self.engine.plan, scale=result.scale)
