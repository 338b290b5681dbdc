"""What else takes part in a call and its backward pass: dispatch modes, functions and graphs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from safetrain.compat import compiler
from safetrain.compat.lookup import function, require

# Hides a block's operators from every `TorchDispatchMode`.
without_dispatch_modes = function("torch.utils._python_dispatch._disable_current_modes", "wrap()")
_will_execute = function("torch._C._will_engine_execute_node", "wrap()")
_REPEATABLE = ("safetrain.", "torch.nn.")
Args = tuple[Any, ...]


@functools.lru_cache(maxsize=1024)
def is_foreign_function(kind: Any) -> bool:
    """Whether such a node may use up what it has saved, as a compiled backward does."""
    is_custom = issubclass(kind, BackwardCFunction)
    return is_custom and not kind._forward_cls.__module__.startswith(_REPEATABLE)


def compiler_has_cuda_graphs() -> bool:
    """Whether anything that was compiled with ``mode="reduce-overhead"`` has run."""
    name = "torch._inductor.cudagraph_trees"
    if name not in sys.modules:
        return False
    manager = require(f"{name}.get_manager", "torch.compile")
    devices = range(torch.cuda.device_count())
    return any(manager(each, create_if_none_exists=False) is not None for each in devices)


def sparing_cuda_graphs() -> contextlib.AbstractContextManager[Any]:
    """Run eagerly if there are any: a further run would overwrite results that the caller holds."""
    return compiler.eagerly() if compiler_has_cuda_graphs() else contextlib.nullcontext()


def ends_a_recomputation(error: BaseException) -> bool:
    """Whether this is how a checkpoint leaves its function, once it has all that it needs."""
    return isinstance(error, require("torch.utils.checkpoint._StopRecomputationError", "wrap()"))


def is_replica(module: Any) -> bool:
    """Whether ``nn.DataParallel`` has made this copy."""
    return "_is_replica" in vars(module)


def needs_gradient(tensor: torch.Tensor) -> bool:
    """Whether the running backward pass has a use for this tensor's gradient."""
    if not (tensor.requires_grad and tensor.is_leaf):
        return tensor.requires_grad
    try:
        return bool(_will_execute(torch.autograd.graph.get_gradient_edge(tensor).node))
    except RuntimeError:  # It refuses just those leaves that `autograd.grad` has been asked for.
        return True


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this when the running backward pass has ended well."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def preparing(preparers: Mapping[str, Callable[[Args], Args]]) -> object:
    """Pass each of these operators' arguments through a function, while the result is kept.

    Unlike a mode, this covers every thread, and no other operator is slowed or takes another path.
    """
    library = torch.library.Library("aten", "IMPL")
    key = require("torch._C.DispatchKey", "wrap()").BackendSelect

    def kernel(operator: Any, prepare: Callable[[Args], Args], keys: Any, *args: Any) -> Any:
        return operator.redispatch(keys.remove(key), *prepare(args))

    for name, prepare in preparers.items():
        operator = getattr(torch.ops.aten, name).default
        own = functools.partial(compiler.never_compile_alone(kernel), operator, prepare)
        library.impl(operator, own, "BackendSelect", with_keyset=True)
    return library
