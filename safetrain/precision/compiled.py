"""Graphs that ``torch.compile`` traces under a precision mode, and that then run without it.

The operator table is part of such a graph. Left on, the mode would see each kernel of it again,
in forward and in backward, and yet miss the writes that the compiler has fused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from safetrain.precision import operators, torch_private
from safetrain.precision.casting import Function

if TYPE_CHECKING:
    from safetrain.precision.mode import PrecisionMode


def adopt_graph(mode_class: type[PrecisionMode]) -> None:
    """Have the graph that is being traced take a ``mode_class`` off the stack when it runs."""

    def compile_graph(backend: Callable[..., Function], graph: Any, inputs: Any) -> Function:
        written = _written_inputs(graph)
        # By default the compiler would narrow the backward matmuls of fp32 places again.
        with torch_private.backward_traced_without_autocast():
            compiled = backend(graph, inputs)
        # backend="eager" has no backward graph, and its checkpoints would meet the mode there.
        is_as_traced = getattr(compiled, "__self__", compiled) is graph
        return compiled if is_as_traced else _unobserved(compiled, mode_class, written)

    torch_private.intercept_compilation(compile_graph)


def _unobserved(
    graph: Function, mode_class: type[PrecisionMode], written: Sequence[int]
) -> Function:
    def leave_mode(*_: Any) -> None:
        """For one node alone: autograd restores the thread's modes after each."""
        if isinstance(torch_private.innermost_function_mode(), mode_class):
            torch_private.pop_function_mode()

    def run(*inputs: Any) -> Any:
        modes = torch_private.function_modes()
        for mode in modes if written else ():
            if isinstance(mode, mode_class):
                with torch_private.without_torch_function():
                    for index in written:
                        mode.note_edit(inputs[index])
        if not (modes and isinstance(modes[-1], mode_class)):
            return graph(*inputs)
        torch_private.pop_function_mode()
        try:
            outputs = graph(*inputs)
            # Under checkpointing, backward runs the user's forward code, which needs the mode.
            if not torch_private.saved_tensors_are_hooked():
                for node in _compiled_nodes(outputs):
                    node.register_prehook(leave_mode)
            return outputs
        finally:
            torch_private.push_function_mode(modes[-1])

    return run


def _compiled_nodes(outputs: Sequence[Any]) -> set[Any]:
    nodes = {output.grad_fn for output in outputs if isinstance(output, Tensor)}
    return set(filter(torch_private.is_compiled_node, nodes))


def _written_inputs(graph: torch.fx.GraphModule) -> list[int]:
    """The positions of the inputs whose memory the graph writes to."""
    targets: list[torch.fx.Node] = []
    for node in graph.graph.nodes:
        target = node.args[:1] if _writes(node) else node.kwargs.get("out")
        torch.fx.map_arg(target, targets.append)
    written = set(map(torch_private.traced_storage, targets)) - {None}
    inputs = graph.graph.find_nodes(op="placeholder")
    return [i for i, node in enumerate(inputs) if torch_private.traced_storage(node) in written]


def _writes(node: torch.fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name.strip("_") in operators.ASSIGNMENTS
