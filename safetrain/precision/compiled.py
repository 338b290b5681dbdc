"""Graphs that ``torch.compile`` traces under a precision mode, and that then run without it.

The operator table is part of such a graph. Left on, the mode would see each kernel of it again,
in forward and in backward, and yet miss the writes that the compiler has fused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from safetrain.precision import operators, torch_private
from safetrain.precision.casting import Function

if TYPE_CHECKING:
    from safetrain.precision.mode import PrecisionMode

# The mode of the running forward pass. Newer versions of torch hide the stack from a graph.
running: ContextVar[PrecisionMode | None] = ContextVar("running", default=None)


def adopt_graph() -> None:
    """Have the graph that is being traced report its writes, and run without the mode."""
    torch_private.intercept_compilation(_compile)


def _compile(backend: Callable[..., Function], graph: Any, inputs: Any) -> Function:
    written = _written_inputs(graph)
    # By default the compiler would narrow the backward matmuls of fp32 places again.
    with torch_private.backward_traced_without_autocast():
        compiled = backend(graph, inputs)

    def run(*inputs: Any) -> Any:
        if (mode := running.get()) is None:
            return compiled(*inputs)
        leaves = torch_private.innermost_function_mode() is mode
        if leaves:
            torch_private.pop_function_mode()
        try:
            for index in written:
                mode.note_edit(inputs[index])
            outputs = compiled(*inputs)
            # Under checkpointing, backward runs the user's forward code, which needs the mode.
            if not torch_private.saved_tensors_are_hooked():
                for node in _compiled_nodes(outputs):
                    node.register_prehook(mode.leave_for_node)
            return outputs
        finally:
            if leaves:
                torch_private.push_function_mode(mode)

    return run


def _compiled_nodes(outputs: Sequence[Any]) -> set[Any]:
    nodes = {output.grad_fn for output in outputs if isinstance(output, Tensor)}
    return set(filter(torch_private.is_compiled_node, nodes))


def _written_inputs(graph: torch.fx.GraphModule) -> list[int]:
    """The positions of the inputs whose memory the graph writes to."""
    targets: list[torch.fx.Node] = []
    for node in graph.graph.nodes:
        name = getattr(node.target, "__name__", str(node.target))
        target = node.args[:1] if operators.is_in_place(name) else node.kwargs.get("out")
        torch.fx.map_arg(target, targets.append)
    written = set(map(torch_private.traced_storage, targets)) - {None}
    inputs = graph.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(inputs) if torch_private.traced_storage(node) in written]
