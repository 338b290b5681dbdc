"""One guarded call. Its 16-bit graph lies behind a gate: one node of the caller's graph."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from safetrain.compat import autograd, compiler, dispatch
from safetrain.guard import gradients
from safetrain.guard.backward_code import custom_nodes, has_untested
from safetrain.guard.gradients import Graph
from safetrain.precision.mode import active_mode, without
from safetrain.precision.recovery import Recovery
from safetrain.precision.scope import NOTHING
from safetrain.runtime.tensors import widen
from safetrain.wrapping import boundary, links, outside
from safetrain.wrapping.backward import Backward, Recorded, power_of_two
from safetrain.wrapping.boundary import Alias
from safetrain.wrapping.call import Call
from safetrain.wrapping.derivatives import Derivative, roots_of
from safetrain.wrapping.forward import ForwardPass, Overlap, settled_forward
from safetrain.wrapping.reducer import Reducer
from safetrain.wrapping.replay import Replay
from safetrain.wrapping.stages import StagedBackward
from safetrain.wrapping.steps import Steps

_FREED = (
    "Trying to backward through a wrapped model's call a second time; pass retain_graph=True to "
    "the first backward()"
)


def guarded_call(
    steps: Steps,
    call: Call,
    name: str,
    can_be_audited: Callable[[], bool],
    older: Mapping[int, Tensor] | None = None,
    overlap: Overlap | None = None,
) -> Any:
    """What the call returns, in fp32, with a gate between it and the parameters and inputs.

    If it builds on an earlier call's graph, ``older`` are that one's inputs, by its leaves' ids.
    """
    # A checkpoint expects each run to save the same tensors, so it is only given the gate's one.
    hooks = saved_tensors_hooks(Tensor.detach, _same) if autograd.is_checkpointing() else NOTHING
    with call:
        with hooks:
            batch, is_good = settled_forward(steps, call, name, can_be_audited, overlap)
        assert batch.latest is not None
        try:
            gate = Gate(steps, overlap and overlap.reducer, dropped=not is_good)
            value = gate.close(call, name, batch.latest, older)
        except Exception as error:
            if not dispatch.ends_a_recomputation(error):
                batch.undo()
            raise
        if not is_good:
            kept = batch.latest.outputs.with_graphs()
            batch.rewind()
            boundary.put_back(kept)
            call.snapshot.buffers.restore()
        return value


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Gate, values: list[Tensor], token: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gate, ctx.count = gate, len(inputs)
        if token is not None:
            ctx.save_for_backward(token)
            gate.checkpointed = weakref.ref(ctx)
        return tuple(widen(each.detach()) for each in values)

    @staticmethod
    @compiler.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *(ctx.gate.begin(cotangents) or [None] * ctx.count)


class _StageNode(torch.autograd.Function):
    """Under DDP, a chain of these stands behind the gate's node. Each has a stage's parameters."""

    @staticmethod
    def forward(ctx: Any, gate: Gate, later: Tensor | None, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.gate = gate
        return torch.empty(0, device=inputs[0].device)  # So that its thread is the device's.

    @staticmethod
    @compiler.never_compile_alone
    def backward(ctx: Any, link: None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gate.next_stage()


_GATES = {autograd.node_class_of(each) for each in (_Node, _StageNode)}


class Gate:
    """Gives the caller's graph the true gradients of a call, once the guard has settled them.

    Inside a checkpoint, the recorded graph hangs on a saved tensor, the token. The checkpoint
    discards that, and in backward hands over the token of the call that it has made again.
    """

    def __init__(self, steps: Steps, reducer: Reducer | None, *, dropped: bool) -> None:
        self._steps, self._dtype, self._dropped = steps, steps.guard.engine.dtype, dropped
        self._recorded: Recorded | None = None
        self.checkpointed: weakref.ref[Any] | None = None  # The node that has saved the token.
        self._inputs: list[Tensor] = []  # In the caller's graph: one for each recorded leaf.
        self._is_held = False  # By the model or an argument: a cycle that Python cannot see.
        self._unused: set[int] = set()  # The roots that no backward pass has freed.
        self._reducer = reducer
        self._groups: list[list[int]] = []  # For each stage, its indices in `_inputs`.
        self._stages: Iterator[list[Tensor | None]] = iter(())  # Of the running backward pass.

    def close(
        self,
        call: Call,
        name: str,
        latest: ForwardPass,
        older: Mapping[int, Tensor] | None,
    ) -> Any:
        """Put the gate's outputs in the places of the pass's. Returns the call's result."""
        outputs, originals = latest.outputs, call.inputs.originals
        outer = dict(zip(map(id, outputs.aliases), originals.values(), strict=True))
        if values := list(outputs.roots.values()):
            recorded = self._record(call, name, latest)
            if outputs.edited:  # They are about to get another history.
                originals = {key: Alias.apply(each) for key, each in originals.items()}
            originals, leaves = {**(older or {}), **originals}, recorded.leaves
            self._inputs = list(map(originals.get, map(id, leaves), leaves))
            self._unused, token = set(range(len(values))), None
            if autograd.is_checkpointing():
                token = torch.empty(1, device="cpu")
                vars(token.untyped_storage())["recorded"] = recorded
            else:
                self._recorded = recorded
            inputs = self._steps.sums.collecting(self._inputs)
            inputs = self._chained(recorded, inputs) if recorded.stages else inputs
            found = _Node.apply(self, values, token, *inputs)
            if len(values) > 1 and not self._dropped:
                found = links.linked(values, found, self._parts)
            gated = dict(zip(map(id, values), found, strict=True))
            for each in outputs.edited:
                is_input = id(each) in map(id, outputs.aliases)
                _adopt(outer.setdefault(id(each), each), gated[id(each)], is_input=is_input)
            outer = gated | outer
        call.inner.nodes.clear()
        return outputs.hand_over(outer, call.masks.value)

    def begin(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradients for the inputs of the gate's node."""
        given = {index: each for index, each in enumerate(cotangents) if each is not None}
        if not self._groups:
            return self._backward(given)
        self._stages = stages = self._in_stages(given)
        dispatch.after_backward(stages.close)  # It may not need them all.
        return []

    def next_stage(self) -> list[Tensor | None]:
        return next(self._stages)

    def _chained(self, recorded: Recorded, inputs: list[Tensor]) -> list[Tensor]:
        """Make the stages' nodes. Returns the one input that is left for the gate's."""
        indices = {id(leaf): index for index, leaf in enumerate(recorded.leaves)}
        self._groups = [[indices.pop(id(x)) for x in stage.leaves] for stage in recorded.stages]
        self._groups.append(list(indices.values()))
        link: Any = None
        for group in reversed(self._groups):
            link = _StageNode.apply(self, link, *map(inputs.__getitem__, group))
        return [link]

    def _in_stages(self, given: dict[int, Tensor]) -> Generator[list[Tensor | None]]:
        """Each group's gradients. It keeps none, or autograd would copy them into ``.grad``."""
        batch, groups = self._staged(given), list(self._groups)
        for stage in self._graph().stages if batch else ():
            assert batch is not None
            self._steps.guard.engine.use(self._dtype)
            with Recovery(self._steps.guard.engine):
                found = [batch.advance(stage)]
            if found[0] is None:
                break
            del groups[0]
            yield found.pop() or []
        indices = {id(each): index for index, each in enumerate(self._inputs)}
        rest = dict(enumerate(self._backward(given, batch)))
        for leaf in batch.zeroed() if batch else ():
            if self._reducer and rest.get(indices[id(leaf)]) is not None:
                self._reducer.owe(leaf, cast(Tensor, rest.pop(indices[id(leaf)])))
        left = [[rest.get(index) for index in group] for group in reversed(groups)]
        del rest, batch
        while left:
            yield left.pop()

    def _staged(self, given: dict[int, Tensor]) -> StagedBackward | None:
        """None if this backward pass is an unusual one, or may well have to be repeated."""
        steps, engine = self._steps, self._steps.guard.engine
        is_usual = autograd.is_for_all_leaves() and not (torch.is_grad_enabled() or active_mode())
        if self._dropped or not (is_usual and given and given.keys() <= self._unused):
            return None
        engine.use(self._dtype)
        recorded, history = self._graph(), steps.guard.history
        is_new = steps.records[recorded.name].proven_scale != history.scale_of(f"@{recorded.name}")
        if (history.scales and is_new) or has_untested(engine, recorded.custom.nodes):
            return None
        if recorded.is_shared or any(map(autograd.is_batched, given.values())):
            return None
        early = [leaf for stage in recorded.stages for leaf in stage.leaves]
        late = self._reducer is not None and self._reducer.accepts_late(early, _GATES)
        return StagedBackward(
            steps, recorded, given, is_scaled=outside.is_scaling(), may_be_late=late
        )

    def _backward(
        self, given: dict[int, Tensor], batch: Backward | None = None
    ) -> list[Tensor | None]:
        """A gradient for each input. ``batch`` may have run some of its stages."""
        steps = self._steps
        if not (reached := set(given)):
            return self._nothing(poison=False) if outside.has_ranks() else self._without_hooks([])
        if not reached <= self._unused:
            raise RuntimeError(_FREED)
        recorded = self._graph()
        steps.note_backward(recorded.name)
        steps.guard.engine.use(self._dtype)
        mode = active_mode()
        # Inside another pass's backward, as inside a GradScaler's, the cotangents are scaled.
        is_scaled = outside.is_scaling() or (mode is not None and mode.module_handler is None)
        with Recovery(steps.guard.engine), NOTHING if mode is None else without(mode):
            found: list[Tensor | None] | None = None
            if self._dropped:
                is_scaled |= steps.records[recorded.name].has_scaled_gradients()
            elif torch.is_grad_enabled() or any(map(autograd.is_batched, given.values())):
                pairs = zip(recorded.leaves, self._inputs, strict=True)
                wanted = [leaf for leaf, each in pairs if dispatch.needs_gradient(each)]
                true = dict(zip(map(id, wanted), self._derivative(given, wanted), strict=True))
                found = [true.get(id(each)) for each in recorded.leaves]
            else:
                batch = batch or Backward(steps, recorded, given, is_scaled=is_scaled)
                if (settled := batch.settle()) is not None:
                    found = [settled.pop(id(each), (each, None))[1] for each in recorded.leaves]
                    gradients.commit(settled, 1.0, include_earlier=False)
                is_scaled = batch.is_scaled
            found = self._nothing(poison=is_scaled) if found is None else found
        found = self._without_hooks(found)
        if not autograd.retains_graph():
            self._release(reached)
        return found

    def _without_hooks(self, found: list[Tensor | None]) -> list[Tensor | None]:
        """As in plain PyTorch, a weight that gets no gradient does not have its hooks called."""
        pairs = itertools.zip_longest(self._inputs, found)
        if unused := [leaf for leaf, each in pairs if each is None and leaf.is_leaf]:
            gradients.spare_hooks(unused)
        return found

    def free(self) -> None:
        self._recorded, self._inputs, self._unused = None, [], set()

    def _record(self, call: Call, name: str, latest: ForwardPass) -> Recorded:
        outputs, graph, leaves = latest.outputs, latest.graph, latest.graph.leaves
        if call.inputs.leaves:  # They come first.
            order = {id(leaf): index for index, leaf in enumerate(call.inputs.leaves.values())}
            leaves = sorted(leaves, key=lambda each: order.get(id(each), len(order)))
        self._is_held = bool(outputs.edited or (outputs.changed and outputs.with_graphs()))
        replays = self._steps.records[name].replays and not outputs.edited
        if self._is_held:  # A replay must not keep alive what holds it: an argument, or the module.
            replays = replays and outputs.sets_only_attributes and inspect.ismethod(call.forward)
        if not (latest.is_shared or compiler.is_compiled_node(graph.nodes[-1])):
            # The deepest node lies behind nearly anything that could slip out.
            graph.nodes[-1].register_prehook(boundary.refuse_if_unguarded)
        return Recorded(
            name,
            roots_of(outputs.roots),
            leaves,
            Graph([], custom_nodes(graph), graph.kinds),
            Replay(call, latest.plan, latest.repeat, leaves, weakly=self._is_held)
            if replays
            else None,
            is_shared=latest.is_shared,
            is_reusable=not any(map(dispatch.is_foreign_function, graph.kinds)),
            changes_state=bool(outputs.changed),
            derivative=call.derivative,
            stages=() if autograd.is_checkpointing() else latest.stages,
        )

    def _graph(self) -> Recorded:
        if self._recorded is None and self._unused and self.checkpointed is not None:
            (token,) = self.checkpointed().saved_tensors  # type: ignore[union-attr]
            again: Recorded = token.untyped_storage().recorded
            # The inputs that have a graph come first, and are other tensors now.
            leaves = [x if x.is_leaf else again.leaves[i] for i, x in enumerate(self._inputs)]
            self._recorded = again._replace(leaves=leaves)
        if self._recorded is None:
            raise RuntimeError(_FREED)
        return self._recorded

    def _parts(self, index: int, cotangent: Tensor, earlier: list[int]) -> list[Tensor | None]:
        """What a gradient at one output gives to others."""
        edges = [root.edge for root in self._graph().roots]
        behind = set(gradients.survey([edges[index]]).nodes) - {edges[index].node}
        if behind.isdisjoint(edges[each].node for each in earlier):
            return [None] * len(earlier)
        if not (autograd.is_batched(cotangent) or 0 < cotangent.detach().abs().sum() < math.inf):
            return [None] * len(earlier)
        engine, mode = self._steps.guard.engine, active_mode()
        engine.use(self._dtype)
        with Recovery(engine), NOTHING if mode is None else without(mode):
            # The gate's own backward pass, if it follows, calls the hooks inside the model.
            runs_hooks = not autograd.is_for_all_leaves()
            return self._derivative({index: cotangent}, earlier, runs_hooks=runs_hooks)

    def _derivative(
        self, given: dict[int, Tensor], wanted: Sequence[Tensor | int], *, runs_hooks: bool = True
    ) -> list[Tensor | None]:
        """Gradients, of leaves or of roots by index, from a guarded call of their own."""
        recorded, engine = self._graph(), self._steps.guard.engine
        originals = dict(zip(map(id, recorded.leaves), self._inputs, strict=True))
        derivative = Derivative(
            engine, recorded, list(given), wanted, originals, runs_hooks=runs_hooks
        )
        if creates_graph := torch.is_grad_enabled():
            self._recorded = recorded._replace(is_shared=True)
        if any(map(autograd.is_batched, given.values())):
            found = derivative.in_fp32(list(given.values()), creates_graph=creates_graph)
            unit = torch.ones(())
        else:  # The largest becomes about 1, whatever the size of the caller's loss.
            sizes = [each.detach().abs().amax() for each in given.values() if each.numel()]
            unit = power_of_two(torch.stack(sizes).amax()) if sizes else torch.ones(())
            with torch.enable_grad():
                call = Call(engine, None, derivative, tuple(x / unit for x in given.values()), {})
                replays = functools.partial(_replays, derivative, creates_graph)
                found = guarded_call(self._steps, call, f"{recorded.name}'", replays, originals)
        return [None if each is None else each * unit for each in found]

    def _nothing(self, *, poison: bool) -> list[Tensor | None]:
        """No gradient for parameters, so that an optimizer passes them over.

        But a scaler has to see a NaN to skip its step, ranks reduce zeros, and whoever asks for a
        gradient needs a tensor.
        """
        for_all = poison or outside.has_ranks() or not autograd.is_for_all_leaves()
        value, linked = math.nan if poison else 0, torch.is_grad_enabled()
        return [
            torch.full_like(each, value, requires_grad=linked)
            if for_all or (each.is_leaf and not isinstance(each, nn.Parameter))
            else None
            for each in self._inputs
        ]

    def _release(self, reached: set[int]) -> None:
        self._unused -= reached
        if self._is_held:  # There may be no next call, and the model could never be collected.
            self._steps, self._is_held = weakref.proxy(self._steps), False
        if self._unused and self._recorded is not None:  # They may have a graph of their own.
            self._steps.before_next_call(self._recorded.name, self.free)
        else:
            self.free()


def _replays(derivative: Derivative, is_trained: bool) -> bool:
    return is_trained and derivative.replays


def _adopt(tensor: Tensor, gated: Tensor, *, is_input: bool) -> None:
    """Give a tensor that the call has edited in place the history of its new values."""
    if not is_input and autograd.base(tensor) is tensor:
        tensor.detach_()
    with autograd.without_new_version(tensor):
        tensor.copy_(gated)


def _same(tensor: Tensor) -> Tensor:
    return tensor
