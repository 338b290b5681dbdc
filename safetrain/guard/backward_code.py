"""The user's code in a backward pass: hooks, and the ``backward`` of custom functions.

The loss scale is right only for code that is linear in its gradient. All other code is given the
true gradient in fp32, and what it returns is scaled again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from safetrain.compat import autograd, modes
from safetrain.guard import gradients
from safetrain.guard.gradients import Graph
from safetrain.guard.state.contents import Contents
from safetrain.guard.state.reach import Reach
from safetrain.guard.state.writes import Writes
from safetrain.precision.engine import Engine
from safetrain.precision.hooks import RetainedGradient, is_users
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.scope import NOTHING
from safetrain.runtime.tensors import (
    Function,
    floats_in,
    map_tensors,
    map_tuples,
    sample,
    tensors_in,
    widen,
)

# The sizes of the gradients on which a function is tested. A linear one returns zeros for the
# first, and results in proportion for the others, which fp16 holds with all its digits.
TEST_SIZES = 0.0, 2.0**4, 2.0**12
_IN_PROPORTION = 0.1  # A kernel that draws its own rounding may be a few percent off.
_LEAF_HOOKS = autograd.tensor_hooks, autograd.accumulation_hooks


class Response(NamedTuple):
    """What a custom function has done with a test's gradient."""

    name: str
    samples: list[Tensor]
    writes_a_buffer: bool


class Effects:
    """What hooks have done in one pass, saved as each is first called."""

    def __init__(self) -> None:
        self.writes = Writes()
        self._seen: set[int] = set()
        self._contents: list[Contents] = []
        self._retained: list[tuple[Tensor, Tensor | None]] = []

    def save(self, hook: Function, owner: Any) -> None:
        if not isinstance(hook, RetainedGradient):
            roots = [hook, owner] if isinstance(owner, nn.Module) else [hook]
            self._contents.append(Contents(Reach(roots, seen=self._seen)))
        elif (tensor := hook.tensor()) is not None:
            self._retained.append((tensor, autograd.gradient_of(tensor)))

    def undo(self) -> None:
        for contents in reversed(self._contents):
            contents.restore()
        for tensor, gradient in reversed(self._retained):
            tensor.grad = gradient
        self.writes.restore()


class BackwardCode:
    """Calls that code in the passes of one batch.

    A pass that is only to learn from leaves out the hooks that have changed no gradient, so that
    one which logs or collects runs once for a batch.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.effects: Effects | None = None  # The latest pass's.
        self.untested: set[str] = set()  # Its custom functions that may or may not be linear.
        self.responses: list[Response] = []
        self.peaks: list[Tensor] = []  # In a probe, the largest of each 16-bit gradient.
        self.has_skipped = self.skips_none = False
        self._changing: set[Any] = set()  # The code of the hooks that have changed a gradient.

    def begin(self) -> None:
        self.effects, self.untested, self.responses, self.has_skipped = None, set(), [], False
        self.peaks = []

    def undo(self) -> None:
        if self.effects is not None:
            self.effects.undo()
            self.effects = None

    @contextlib.contextmanager
    def running(
        self, mode: PrecisionMode, graph: Graph, factor: Any, spec: Any, *, counts: bool
    ) -> Iterator[None]:
        """For a backward pass whose gradients are the true ones times ``factor``."""
        self._mode, self._factor, self._counts = mode, factor, counts
        self._test, self._probes, self._is_testing = spec.test, spec.probe, False
        mode.call_hook = self._call_hook if self._engine.mixed else None
        mode.hooks["differentiate"].append(self._differentiate)
        try:
            with self._within(graph):
                yield
        finally:
            mode.call_hook = None
            mode.hooks["differentiate"].pop()
            del self._mode

    def _differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        """A reentrant checkpoint's graph is no part of the outer one."""
        with self._within(gradients.survey(tensors_in(roots))):
            return run()

    def _within(self, graph: Graph) -> contextlib.AbstractContextManager[Any]:
        custom = custom_nodes(graph) if self._engine.dtype == "fp16" else []
        hooked = (map(each, graph.leaves) for each in _LEAF_HOOKS)
        has_code = custom or self._probes or any(itertools.chain(*hooked))
        return self._taking_over(graph, custom) if has_code else NOTHING

    @contextlib.contextmanager
    def _taking_over(self, graph: Graph, custom: list[Any]) -> Iterator[None]:
        engine = self._engine
        with contextlib.ExitStack() as stack:
            for node in custom:
                stack.callback(vars(node).pop, "apply", None)
                is_linear = engine.linear_functions.get(name := _name(node))
                if is_linear is None:
                    self.untested.add(name)
                if is_linear is False:
                    node.apply = functools.partial(self._call_function, node)
                elif is_linear is None and self._test is not None and not self._is_testing:
                    node.apply = functools.partial(self._test_function, node)
            for node in graph.nodes if self._probes else ():
                stack.enter_context(node.register_hook(self._measure))
            with (
                gradients.hooks_replaced(graph.leaves if engine.mixed else (), self._call_hook),
                gradients.accumulation_hooks_postponed(graph.leaves),
            ):
                yield

    def _measure(self, *gradients: Any) -> None:
        with modes.without_torch_function():
            narrow = (each for each in floats_in(gradients) if each.dtype is torch.float16)
            self.peaks += [each.detach().abs().amax() for each in narrow]

    def _call_hook(self, hook: Function, *args: Any) -> Any:
        """``args`` are a gradient, or a module and tuples of them. It may replace the first."""
        if args[0] is None:  # An unused weight, which only shares a node with others.
            return None
        code = _code(hook)
        if not (self._counts or self.skips_none or code in self._changing):
            self.has_skipped = True
            return None
        effects = self.effects = self.effects or Effects()
        with modes.without_torch_function():
            effects.save(hook, args[0])
        position, true = int(isinstance(args[0], nn.Module)), map_tuples(self._unscaled, args)
        versions = list(map(autograd.version, tensors_in(true[position])))
        with self._unscaled_block(effects.writes.save):
            result = hook(*true)
        if result is None and versions == list(map(autograd.version, tensors_in(true[position]))):
            return None
        self._changing.add(code)
        result = true[position] if result is None else result
        if isinstance(result, Tensor):
            return self._scaled(result, args[position])
        return (*map(self._scaled, result, args[position]), *result[len(args[position]) :])

    def _call_function(self, node: Any, *given: Any) -> Any:
        true = map_tuples(self._unscaled, given)
        with self._unscaled_block(_ignore):
            result = type(node).apply(node, *true)
        if self._is_unscaled():
            return result
        overflow = sum((0 * each).sum() for each in floats_in(given))  # It may have been clamped.
        return map_tensors(lambda each: widen(each) * self._factor + overflow, result)

    def _test_function(self, node: Any, *given: Any) -> Any:
        written: list[Tensor] = []
        patterns = map_tuples(functools.partial(_pattern, self._test or 0.0), given)
        self._is_testing = True  # What it differentiates itself is part of it.
        try:
            with self._unscaled_block(written.append):
                result = type(node).apply(node, *patterns)
        finally:
            self._is_testing = False
        buffers = floats_in([buffer for _, _, buffer in self._engine.tree.buffer_slots])
        shared = set(map(autograd.storage_id, buffers)) & {
            autograd.storage_id(each) for each in floats_in(written)
        }
        samples = list(map(sample, floats_in(result)))
        self.responses.append(Response(_name(node), samples, bool(shared)))
        return result

    @contextlib.contextmanager
    def _unscaled_block(self, before_write: Callable[[Tensor], None]) -> Iterator[None]:
        factor, self._factor = self._factor, 1.0
        self._mode.hooks["before_write"].append(before_write)
        try:
            yield
        finally:
            self._mode.hooks["before_write"].pop()
            self._factor = factor

    def _is_unscaled(self) -> bool:
        return not isinstance(self._factor, Tensor) and self._factor == 1

    def _unscaled(self, gradient: Tensor) -> Tensor:
        return widen(gradient) if self._is_unscaled() else widen(gradient) / self._factor

    def _scaled(self, new: Tensor | None, given: Tensor | None) -> Tensor | None:
        if new is None or given is None:
            return new
        if self._is_unscaled():
            return new.to(given.dtype)
        # The zero keeps an overflow visible that a clamp would hide.
        return (widen(new) * self._factor).to(given.dtype) + 0 * given


def custom_nodes(graph: Graph) -> list[Any]:
    """The nodes whose ``backward`` is the user's own code, or a library's."""
    custom = set(filter(_is_custom, graph.kinds))
    return [node for node in graph.nodes if type(node) in custom] if custom else []


@functools.lru_cache(maxsize=1024)
def _is_custom(kind: type) -> bool:
    return issubclass(kind, BackwardCFunction) and is_users(autograd.function_of(kind))


def has_untested(engine: Engine, nodes: Iterable[Any]) -> bool:
    """Of what ``custom_nodes`` has given."""
    return engine.dtype == "fp16" and any(_name(n) not in engine.linear_functions for n in nodes)


def not_linear(zero: list[Response], small: list[Response], large: list[Response]) -> set[str]:
    """The functions that must see true gradients, by their responses to the ``TEST_SIZES``."""
    found = {each.name for each in small if each.writes_a_buffer}
    found |= {each.name for each in zero if any(x.nan_to_num(0).any() for x in each.samples)}
    for one, other in zip(small, large, strict=False):
        for low, high in zip(one.samples, other.samples, strict=False):
            if one.name == other.name and low.shape == high.shape:
                high = high * (TEST_SIZES[1] / TEST_SIZES[2])
                low, high = (each[(low + high).isfinite()] for each in (low, high))
                lost = torch.finfo(torch.float16).tiny * len(low) ** 0.5  # To underflow.
                if (low - high).norm() > _IN_PROPORTION * low.norm() + lost:
                    found.add(one.name)
    return found


def _pattern(size: float, like: Tensor) -> Tensor:
    if not floats_in(like):
        return like * 0
    values = torch.arange(like.numel(), dtype=torch.float32, device=like.device).cos_()
    return torch.empty_like(like).copy_(values.mul_(size).view(like.shape))


def _name(node: Any) -> str:
    function = autograd.function_of(type(node))
    return f"{function.__module__}.{function.__qualname__}"


def _code(hook: Any) -> Any:
    """The same for a hook in each pass, although forward may make it anew."""
    hook = getattr(hook, "func", hook)
    return getattr(hook, "__code__", type(hook))


def _ignore(target: Tensor) -> None:
    """A function's writes are the pass's own."""
