"""Calls a compiled graph without ``torch.compile``'s checks, which take longer than it does."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safetrain.compat import compiler
from safetrain.compat.lookup import function, require

_FEATURE = "compiling the update of compact weights"
_dispatch_modes = function("torch._C._len_torch_dispatch_stack", _FEATURE)


class FlatGraph:
    """A function of flat tensors of one length, and then of tensors of a fixed shape.

    Only that length may change between calls. They run without gradients, and return nothing.
    """

    def __init__(self, source: Callable[..., None]) -> None:
        self._checked = torch.compile(source, backend=self._compile, dynamic=True, fullgraph=True)
        self._graph: Callable[..., Any] | None = None
        self._order: list[int] = []  # The graph's inputs, among the arguments and then the length.
        self._arguments: list[Tensor] = []  # During a checked call.

    @staticmethod
    def serves(length: int) -> bool:
        """The compiler treats 0 and 1 apart, indexes with 32 bits, and refuses a dispatch mode."""
        return 1 < length < 2**31 and not _dispatch_modes()

    def __call__(self, flat: Sequence[Tensor], fixed: Sequence[Tensor]) -> None:
        if self._graph is not None:
            arguments = *flat, *fixed, flat[0].numel()
            self._graph(*[arguments[index] for index in self._order])
            return
        self._arguments = [each.data for each in (*flat, *fixed)]  # It hides what they view.
        try:
            for each in self._arguments[len(flat) :]:
                compiler.keep_shape(each)
            self._checked(*self._arguments)
        finally:
            self._arguments = []

    def _compile(self, module: Any, examples: list[Any]) -> Callable[..., Any]:
        places = {id(each): index for index, each in enumerate(self._arguments)}
        order = [places.get(id(each), -1) for each in examples]
        length = self._arguments[0].numel()
        others = (x for x, index in zip(examples, order, strict=True) if index < 0)
        is_known = all(isinstance(x, torch.SymInt) and x.node.hint == length for x in others)
        graph: Callable[..., Any] = backend()(module, examples)
        if is_known and -1 in order:  # Else every call stays checked.
            self._graph, self._order = graph, order
        return graph


def backend() -> Any:
    lookup = require("torch._dynamo.lookup_backend", _FEATURE)
    # Older versions have no such setting.
    return lookup(getattr(torch.compiler, "get_default_backend", lambda: "inductor")())
