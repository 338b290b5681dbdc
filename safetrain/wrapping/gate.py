"""One guarded call. Its 16-bit graph lies behind a gate: one node of the caller's graph."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from safetrain.compat import autograd, compiler, distributions, modes
from safetrain.errors import PrecisionError
from safetrain.guard import gradients
from safetrain.guard.passes import PassSpec
from safetrain.guard.snapshot import Snapshot
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode, active_mode
from safetrain.precision.scope import NOTHING
from safetrain.runtime.tensors import Args, Function, Kwargs, tensors_in, widen
from safetrain.wrapping import boundary, links, outside
from safetrain.wrapping.backward import Backward, Recorded, Root, power_of_two
from safetrain.wrapping.boundary import Alias, Outputs
from safetrain.wrapping.forward import Call, Forward, Latest
from safetrain.wrapping.steps import Steps

_FREED = (
    "Trying to backward through a wrapped model's call a second time; pass retain_graph=True to "
    "the first backward()"
)
_NO_REPLAY = (
    "this backward pass has to replay a wrapped model's call, but since then an input has been "
    "edited in place, or another call has replaced the model's state; differentiate before that"
)

_ANOTHER_RESULT = (
    "its backward pass needed a replay, which gave other outputs than the call had. Something that "
    "the model reads has changed since; differentiate before that"
)


def guarded_call(
    steps: Steps, module: nn.Module, forward: Function, args: Args, kwargs: Kwargs
) -> Any:
    """What ``forward`` returns, in fp32, with a gate between it and the parameters and inputs."""
    engine = steps.guard.engine
    call, plan = Call(engine, module, forward, args, kwargs), engine.plan
    # A checkpoint expects each run to save the same tensors. It gets none, and we replay instead.
    checkpointed = autograd.is_checkpointing()
    try:
        with saved_tensors_hooks(Tensor.detach, _same) if checkpointed else NOTHING:
            batch = Forward(steps, call)
            dropped = not steps.guard.settle(batch).ok
            if dropped:
                _run_as_it_is(batch)
        assert batch.latest is not None
        gate = Gate(steps, call, repaired=engine.plan is not plan, dropped=dropped)
        value = gate.close(batch.latest, keeps_graph=not checkpointed)
        if dropped:
            kept = batch.latest.outputs.with_graphs()
            batch.rewind()
            boundary.put_back(kept)
            call.snapshot.buffers.restore()
        return value
    finally:
        call.inputs.substitute(call.inputs.originals)
        call.inputs.originals = {}


def _run_as_it_is(batch: Forward) -> None:
    """The caller of a dropped call still needs its outputs, and a graph to differentiate."""
    with distributions.unvalidated():
        error = batch.run(PassSpec(batch.engine.plan, backward=False)).error
    if error is not None:
        batch.rewind()
        raise error


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, values: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.gate, ctx.count = gate, len(inputs)
        return tuple(widen(each.detach()) for each in values)

    @staticmethod
    @compiler.never_compile_alone
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *(ctx.gate.backward(cotangents) or [None] * ctx.count)


class Gate:
    """Gives the caller's graph the true gradients of a call, once the guard has settled them."""

    def __init__(self, steps: Steps, call: Call, *, repaired: bool, dropped: bool) -> None:
        self._steps, self._dtype = steps, steps.guard.engine.dtype
        self._repaired, self._dropped = repaired, dropped
        self._call: Call | None = call
        self._recorded: Recorded | None = None
        self._inputs: list[Tensor] = []  # In the caller's graph: one for each recorded leaf.
        self._versions: list[tuple[Tensor, int]] = []
        self._is_held = False  # By the state that a replay would restore.
        self._unused: set[int] = set()  # The roots that no backward pass has freed.

    def close(self, latest: Latest, *, keeps_graph: bool) -> Any:
        """Put the gate's outputs in the places of the pass's. Returns the call's result."""
        call, (outputs, aliases, plan, ranges) = self._call, latest
        assert call is not None
        outer = dict(zip(map(id, aliases), call.inputs.originals.values(), strict=True))
        positions = [index for index in outputs.own if not outputs.tensors[index].is_leaf]
        values = [outputs.tensors[position] for position in positions]
        if values:
            graph = gradients.survey(values)
            roots = [
                Root(position, each.dtype, get_gradient_edge(each))
                for position, each in zip(positions, values, strict=True)
            ]
            shares = call.inner.has_older(graph.nodes, call.first_node)
            # A tensor that is only edited may hold what other calls write.
            ranges = {
                k: v for k, v in ranges.items() if k < len(outputs.tensors) - len(outputs.edited)
            }
            self._recorded = Recorded(call.place, plan, roots, graph.leaves, shares, ranges)
            self._unused = set(range(len(roots)))
            originals = call.inputs.originals
            if outputs.edited:  # They are about to get another history.
                originals = {key: Alias.apply(each) for key, each in originals.items()}
            self._inputs = [originals.get(id(leaf), leaf) for leaf in graph.leaves]
            found = _Node.apply(self, values, *self._inputs)
            if len(values) > 1 and not self._dropped:
                found = links.linked(values, found, self._parts)
            gated = dict(zip(map(id, values), found, strict=True))
            for each in outputs.edited:
                _adopt(
                    outer.setdefault(id(each), each),
                    gated[id(each)],
                    is_input=id(each) in map(id, aliases),
                )
            outer = gated | outer
        call.inner.nodes.clear()
        value = outputs.hand_over(outer)
        self._versions = [(t, autograd.version(t)) for t in tensors_in(call.inputs.arguments)]
        self._is_held = bool(values and outputs.with_graphs())
        if self._is_held and outputs.holds_graphs_elsewhere(call.snapshot.reach.modules):
            # What a replay would restore now holds the gate: a cycle that Python cannot collect.
            self._steps.before_next_call(call.module, self._forget_replay)
        elif values and not keeps_graph:
            self._forget_graph()
        return value

    def backward(self, cotangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        steps, recorded = self._steps, self._recorded
        given = {index: each for index, each in enumerate(cotangents) if each is not None}
        if not (reached := set(given)):
            return self._nothing(poison=False) if outside.has_ranks() else []
        if recorded is None or not reached <= self._unused:
            raise RuntimeError(_FREED)
        is_special = torch.is_grad_enabled() or any(map(autograd.is_batched, given.values()))
        if not self._can_replay() and (recorded.roots[0].edge is None or is_special):
            raise PrecisionError(_NO_REPLAY)
        steps.note_backward()
        steps.guard.engine.use(self._dtype)
        mode = active_mode()
        # Inside another pass's backward, as inside a GradScaler's, the cotangents are scaled.
        is_scaled = outside.is_scaling() or (mode is not None and mode.door is None)
        with NOTHING if mode is None else modes.without(mode):
            if self._dropped:
                found = None
            elif is_special:
                wanted = [each for each in self._inputs if each.requires_grad]
                true = dict(zip(map(id, wanted), self._again(given, wanted), strict=True))
                found = [true.get(id(each)) for each in self._inputs]
            else:
                batch = Backward(steps, recorded, self._call, cotangents, is_scaled=is_scaled)
                found = self._settle(batch, recorded.leaves)
            found = self._nothing(poison=is_scaled) if found is None else found
        if not autograd.retains_graph():
            self._release(reached)
        return found

    def _settle(self, batch: Backward, leaves: list[Tensor]) -> list[Tensor | None] | None:
        plan = batch.engine.plan
        try:
            result = self._steps.guard.settle(batch, repaired=self._repaired)
        finally:
            batch.close()
        self._repaired = False
        if batch.engine.plan is not plan and self._call is not None:
            self._forget_graph()
        if not result.ok:
            return None
        if not batch.is_faithful(result):
            self._steps.drop()
            self._steps.guard.count_drop(_ANOTHER_RESULT)
            return None
        found = {id(leaf): (leaf, each) for leaf, each in batch.unscaled(result)}
        given = [found.pop(id(leaf), (leaf, None))[1] for leaf in leaves]
        gradients.commit(found, 1.0, include_earlier=False)
        return given

    def _parts(self, index: int, cotangent: Tensor, earlier: list[int]) -> list[Tensor | None]:
        """What a gradient at one output gives to others."""
        if self._recorded is None:
            raise RuntimeError(_FREED)
        roots = self._recorded.roots
        edges = [root.edge for root in roots if root.edge is not None]
        if edges and {edges[i].node for i in earlier}.isdisjoint(
            gradients.survey([edges[index]])[1]
        ):
            return [None] * len(earlier)
        if not (autograd.is_batched(cotangent) or 0 < cotangent.detach().abs().sum() < math.inf):
            return [None] * len(earlier)
        if not self._can_replay():
            raise PrecisionError(_NO_REPLAY)
        self._steps.guard.engine.use(self._dtype)
        with NOTHING if (mode := active_mode()) is None else modes.without(mode):
            return self._again({index: cotangent}, [roots[each].position for each in earlier])

    def _again(self, given: dict[int, Any], wanted: Sequence[Tensor | int]) -> list[Tensor | None]:
        """Gradients, of inputs or of outputs by position, from one more call that ends in them.

        It is guarded, and can be differentiated again. A batch of gradients needs fp32.
        """
        call, recorded, engine = self._call, self._recorded, self._steps.guard.engine
        assert call is not None and recorded is not None
        is_batched, creates_graph = (
            any(map(autograd.is_batched, given.values())),
            torch.is_grad_enabled(),
        )
        unit: Any = 1.0
        if not is_batched:  # The largest becomes about 1, whatever the size of the caller's loss.
            sizes = [each.detach().abs().amax() for each in given.values() if each.numel()]
            unit = power_of_two(torch.stack(sizes).amax()) if sizes else unit
        reached = tuple((recorded.roots[i].position, each / unit) for i, each in given.items())
        function = functools.partial(_gradients_of, call.forward, call.snapshot)
        present = call.snapshot.present()
        call.snapshot.restore()
        try:
            originals = dict(zip(map(id, recorded.leaves), self._inputs, strict=True))
            args = call.inputs.substitute(originals), reached, tuple(wanted)
            with torch.enable_grad():
                if is_batched:
                    found = _in_fp32(engine, call.snapshot, function, args)
                else:
                    found = guarded_call(self._steps, call.module, function, args, {})
        finally:
            call.snapshot.restore()
            present.restore()
        with torch.set_grad_enabled(creates_graph):
            return [None if each is None else each * unit for each in found]

    def _can_replay(self) -> bool:
        if any(autograd.version(each) != version for each, version in self._versions):
            self._forget_replay()
        return self._call is not None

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
        if self._call is not None and self._unused:  # They may have a graph of their own.
            self._steps.before_next_call(self._call.module, self._forget_all)
        else:
            self._forget_all()
        if self._is_held:  # There may be no next call, and the model could never be freed.
            self._forget_replay()
            self._steps, self._is_held = weakref.proxy(self._steps), False

    def _forget_graph(self) -> None:
        assert self._recorded is not None
        roots = [root._replace(edge=None) for root in self._recorded.roots]
        self._recorded = self._recorded._replace(roots=roots)

    def _forget_replay(self) -> None:
        self._call, self._versions = None, []

    def _forget_all(self) -> None:
        self._forget_replay()
        self._recorded, self._inputs = None, []


def _adopt(tensor: Tensor, gated: Tensor, *, is_input: bool) -> None:
    """Give a tensor that the call has edited in place the history of its new values."""
    if not is_input and autograd.base(tensor) is tensor:
        tensor.detach_()
    with autograd.without_new_version(tensor):
        tensor.copy_(gated)


def _gradients_of(
    forward: Function,
    snapshot: Snapshot,
    arguments: Any,
    reached: Sequence[tuple[int, Tensor]],
    wanted: Sequence[Tensor | int],
) -> tuple[Tensor | None, ...]:
    inputs = [each for each in wanted if isinstance(each, Tensor)]
    edges = list(map(get_gradient_edge, inputs))  # Before the call can edit them.
    tensors = Outputs(forward(*arguments[0], **dict(arguments[1])), snapshot).tensors
    edges += [get_gradient_edge(tensors[each]) for each in wanted if isinstance(each, int)]
    roots = [tensors[position] for position, _ in reached]
    seeds = [each.to(root.dtype) for root, (_, each) in zip(roots, reached, strict=True)]
    with gradients.hooks_replaced([each for each in inputs if each.is_leaf], gradients.ignore):
        return torch.autograd.grad(roots, edges, seeds, create_graph=True, allow_unused=True)


def _in_fp32(engine: Engine, snapshot: Snapshot, function: Function, args: Args) -> Any:
    mode = PrecisionMode(engine.setup, engine.plan_with(engine.half_places()), [snapshot])
    with engine.passing(mode), engine.forward(mode):
        return function(*args)


def _same(tensor: Tensor) -> Tensor:
    return tensor
