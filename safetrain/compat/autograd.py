"""Tensors' bookkeeping, autograd's graph and its engine."""

import contextlib
import inspect
import operator
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from safetrain.compat import modes
from safetrain.compat.lookup import function, require
from safetrain.compat.modes import without_torch_function
from safetrain.compat.modules import CALL

_engine = function("torch.autograd.graph._engine_run_backward", "the backward pass")
_preserve_version = function("torch.autograd._unsafe_preserve_version_counter", "wrap()")
_graph_task = function("torch._C._current_graph_task_id", "replays")
_saved_tensor_hooks = function(
    "torch._C._autograd._top_saved_tensors_default_hooks", "activation checkpointing"
)
_pop_saved_tensor_hooks = function(
    "torch._C._autograd._pop_saved_tensors_default_hooks", "activation checkpointing"
)
_forward_ad_is_on = function("torch._C._is_fwd_grad_enabled", "custom_bwd")
# Every autograd node that this thread makes from now on has at least this number.
next_node_number: Callable[[], int] = function("torch._C._autograd._get_sequence_nr", "replays")
node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
LeafNode: Any = function("torch._C._functions.AccumulateGrad", "replays")
# Whether the backward pass that is running was told to retain its graph.
retains_graph: Callable[[], bool] = function(
    "torch._C._autograd._get_current_graph_task_keep_graph", "wrap()"
)
# Whether it is for all leaves, unlike `autograd.grad` and `backward(inputs=...)`.
is_for_all_leaves: Callable[[], bool] = function("torch.autograd._is_checkpoint_valid", "wrap()")
_batched = [
    function(f"torch._C._functorch.is_{kind}batchedtensor", "wrap()") for kind in ("", "legacy_")
]
# The same number for two dense tensors if they share their memory.
storage_id: Callable[[Tensor], int] = function("torch._C._storage_address", "replays")
VERSION = "_version"  # The attribute that counts a tensor's edits in place.
ordinary_version: Callable[[Tensor], int] = operator.attrgetter(VERSION)
tensor_hooks: Callable[[Tensor], dict[int, Any] | None] = operator.attrgetter("_backward_hooks")
accumulation_hooks: Callable[[Tensor], Any] = operator.attrgetter("_post_accumulate_grad_hooks")
# The package in which the functions for `torch.library.register_autograd` are made.
CUSTOM_OPERATORS = "torch._library."
# From the type of a custom function's node, that function's class.
function_of: Callable[[type], Any] = operator.attrgetter("_forward_cls")
node_class_of: Callable[[type], type] = operator.attrgetter("_backward_cls")  # And the reverse.


def version(tensor: Tensor) -> int:
    """A counter of in-place writes. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """``version`` of each, in one loop in C unless there are inference tensors."""
    with without_torch_function():
        try:
            return list(map(ordinary_version, tensors))
        except RuntimeError:
            return list(map(version, tensors))


def gradient_of(tensor: Tensor) -> Tensor | None:
    """``.grad``, without the warning for a tensor that is no leaf."""
    with warnings.catch_warnings(action="ignore"):
        return tensor.grad


def base(tensor: Tensor) -> Tensor:
    """What a view looks into; any other tensor as it is."""
    return tensor if tensor._base is None else tensor._base


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse tensor, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def saved_tensors_are_hooked() -> bool:
    """Whether ``saved_tensors_hooks`` is open, as it is under activation checkpointing."""
    return _saved_tensor_hooks(True) is not None


def saved_tensor_hooks() -> Any:
    """The innermost pair that is open, if any is."""
    return _saved_tensor_hooks(True)


def pop_saved_tensor_hooks_to(outer: Any) -> None:
    while saved_tensor_hooks() not in (outer, None):
        _pop_saved_tensor_hooks()


def save_sigmoid_as(result: Tensor, rounded: Tensor) -> None:
    """If ``result`` is a sigmoid's, have its backward keep only this 16-bit copy of it."""
    node: Any = result.grad_fn
    if type(node).__name__ == "SigmoidBackward0":
        with contextlib.suppress(RuntimeError):  # It has hooks already, or has been freed.
            node._raw_saved_result.register_hooks(lambda _: rounded, Tensor.float)


def keep_custom_backward_from_autocast() -> None:
    """If a ``custom_fwd`` function is running, have its ``custom_bwd`` leave autocast off."""
    frame = None if _forward_ad_is_on() else inspect.currentframe()  # Off in a custom forward.
    while frame is not None and frame.f_code.co_name != "decorate_fwd":
        # A module that such a function calls, as a checkpoint does, has a scope of its own.
        frame = None if frame.f_code.co_name == CALL else frame.f_back
    if frame is not None:
        frame.f_locals["args"][0]._fwd_used_autocast = False


def is_checkpointing() -> bool:
    """Whether a non-reentrant checkpoint is counting the tensors that autograd saves."""
    hooks = _saved_tensor_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def accumulate(
    roots: Sequence[Any], seeds: Sequence[Tensor], inputs: Sequence[Any], *, retain: bool
) -> None:
    """``torch.autograd.backward`` without its checks, and past a function mode, which stays on."""
    call = tuple(roots), tuple(seeds), retain, False, tuple(inputs)
    _engine(*call, allow_unreachable=True, accumulate_grad=True)


def capture(
    roots: Sequence[Any], seeds: Sequence[Tensor], inputs: Sequence[Any], *, retain: bool
) -> Sequence[Tensor | None]:
    """``torch.autograd.grad`` in the same way."""
    call = tuple(roots), tuple(seeds), retain, False, tuple(inputs)
    found = _engine(*call, allow_unreachable=True, accumulate_grad=False) if inputs else ()
    if running_backward() is None:
        for device in {each.device for each in found if each is not None and each.is_cuda}:
            _wait_for_thread(device)
    return found


def _wait_for_thread(device: torch.device) -> None:
    """A device's thread may hold a pass's gradients until its next task. This launches nothing."""
    with modes.without_torch_function(), torch.enable_grad():
        leaf = torch.empty(0, device=device, requires_grad=True)
        capture_one = (leaf.view(0),), (leaf.detach(),), False, False, (leaf,)
        _engine(*capture_one, allow_unreachable=True, accumulate_grad=False)


def without_new_version(tensor: Tensor) -> Any:
    """A context manager in which an edit does not invalidate the graphs that saved a tensor."""
    return _preserve_version(tensor)


def is_batched(tensor: Tensor) -> bool:
    """Whether this gradient stands for several, as under ``is_grads_batched`` or ``vmap``."""
    return any(test(tensor) for test in _batched)


def asked_nodes() -> Iterator[Any]:
    """The nodes of the ``inputs`` of each backward pass that is running, in any thread."""
    for arguments in _running_passes():
        for asked in arguments["args"][3]:
            yield asked.grad_fn if isinstance(asked, Tensor) else asked.node


def running_roots() -> list[Any]:
    """The tensors and edges at which those passes have begun."""
    return [root for arguments in _running_passes() for root in arguments["t_outputs"]]


def _running_passes() -> Iterator[dict[str, Any]]:
    for frame in sys._current_frames().values():
        for each, _ in traceback.walk_stack(frame):
            if each.f_code is _engine.__code__:
                yield each.f_locals


def edges_to(node: Any) -> list[GradientEdge]:
    """One for each gradient that a node takes."""
    return [GradientEdge(node, index) for index in range(len(node._input_metadata))]


def gradient_dtypes(node: Any) -> list[torch.dtype]:
    """Those of the gradients that a node takes."""
    return [each.dtype for each in node._input_metadata]


def around_backward(around: Callable[..., Any]) -> None:
    """Send each ``backward()`` to ``around(run, roots, seeds)``, which calls ``run(seeds)``."""
    inner = require("torch.autograd._engine_run_backward", "--compare and --report")

    def engine(roots: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
        def run(seeds: Any) -> Any:
            return inner(roots, seeds, *args, **kwargs)

        return around(run, roots, seeds) if kwargs.get("accumulate_grad") else run(seeds)

    vars(torch.autograd)["_engine_run_backward"] = engine


def running_backward() -> int | None:
    """A number for the innermost backward pass that is running."""
    task = _graph_task()
    return None if task == -1 else int(task)
