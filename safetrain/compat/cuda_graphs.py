"""What capturing a pass asks of autograd and of DDP."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

# From a tensor: two dicts of hooks, each of which may be None.
gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
# A leaf's autograd node stays on the stream where it was made, for as long as anything holds it.
MOVES_HELD_NODES = torch.__version__ >= "2.13"


def has_held_node(leaf: Tensor) -> bool:
    """Whether the leaf's autograd node outlives a pass, as under DDP."""

    def notes() -> Any:
        return get_gradient_edge(leaf).node.metadata

    notes()["safetrain"] = True
    return notes().pop("safetrain", False)


@contextlib.contextmanager
def held_nodes_on_the_capturing_stream() -> Iterator[None]:
    with contextlib.ExitStack() as exits:
        if MOVES_HELD_NODES:
            override = torch.autograd.graph.set_override_stale_capture_stream
            exits.callback(override, torch._C._override_stale_capture_stream())
            override(True)
        yield


def reduces_plainly(replica: Any) -> bool:
    """Whether all that a DDP module does with gradients is to average them."""
    return not (replica._comm_hooks or replica.static_graph or replica._delay_all_reduce_params)


@contextlib.contextmanager
def without_collectives(replicas: Sequence[Any]) -> Iterator[None]:
    """Within the block, DDP modules only call what they wrap. All ranks must enter it."""
    before = [
        (each.require_backward_grad_sync, each.require_forward_param_sync) for each in replicas
    ]
    try:
        for each in replicas:
            each.reducer._rebuild_buckets()  # Or its next forward would.
            each.require_backward_grad_sync = each.require_forward_param_sync = False
        yield
    finally:
        for each, flags in zip(replicas, before, strict=True):
            each.require_backward_grad_sync, each.require_forward_param_sync = flags


def share_buffers(replica: Any) -> None:
    """What a DDP module does before its forward."""
    if replica.will_sync_module_buffers():
        replica._sync_buffers()
