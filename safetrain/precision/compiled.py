"""Graphs that ``torch.compile`` traces under a precision mode, and that then run without it.

The operator table is part of such a graph. Left on, the mode would see each kernel of it again,
in forward and in backward, and yet miss the writes that the compiler has fused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from safetrain.compat import autograd, compiler, modes
from safetrain.precision import operators
from safetrain.runtime.tensors import Function


class _Mode(Protocol):
    setup: Any

    def note_write(self, target: Tensor) -> None: ...


# The mode of the running forward pass. Newer versions of torch hide the stack from a graph.
running: ContextVar[_Mode | None] = ContextVar("running", default=None)


def adopt_graph() -> None:
    """Have the graph that is being traced report its writes, and run without the mode."""
    compiler.intercept_compilation(_compile)


def _compile(backend: Callable[..., Function], graph: Any, inputs: Any) -> Function:
    written = _written_inputs(graph)
    # By default the compiler would narrow the backward matmuls of fp32 places again.
    with compiler.backward_for_replays():
        compiled = backend(graph, inputs)

    def run(*inputs: Any) -> Any:
        if (mode := running.get()) is None:
            return compiled(*inputs)
        mode.setup.is_compiled, leaves = True, modes.innermost() is mode
        if leaves:
            modes.pop()
        try:
            for index in written:
                mode.note_write(inputs[index])
            outputs = compiled(*inputs)
            # Under checkpointing, backward runs the user's forward code, which needs the mode.
            for node in _compiled_nodes(outputs):
                compiler.declare_nothing_donated(node)
                if not autograd.saved_tensors_are_hooked():
                    node.register_prehook(functools.partial(_leave, type(mode)))
            return outputs
        finally:
            if leaves:
                modes.push(mode)

    return run


def _leave(kind: type, gradients: Any) -> None:
    """A hook that runs one node without the mode: autograd restores the stack after each."""
    if isinstance(modes.innermost(), kind):
        modes.pop()


def _compiled_nodes(outputs: Sequence[Any]) -> set[Any]:
    nodes = {output.grad_fn for output in outputs if isinstance(output, Tensor)}
    return set(filter(compiler.is_compiled_node, nodes))


def _written_inputs(graph: torch.fx.GraphModule) -> list[int]:
    """The positions of the inputs whose memory the graph writes to."""
    targets: list[torch.fx.Node] = []
    for node in graph.graph.nodes:
        name = getattr(node.target, "__name__", str(node.target))
        target = node.args[:1] if operators.is_in_place(name) else node.kwargs.get("out")
        torch.fx.map_arg(target, targets.append)
    written = set(map(compiler.traced_storage, targets)) - {None}
    inputs = graph.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(inputs) if compiler.traced_storage(node) in written]
