"""FSDP's sharded tensors, which each rank writes and reads with torch.distributed.checkpoint.

They go into safetensors files, because its default format has a pickled index.
"""

import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed import tensor as sharding
from torch.distributed.device_mesh import DeviceMesh

from safetrain import plain_state

FOLDER = "shards"
_KEY = "__sharded__"


class ShardWriter:
    """Takes the sharded tensors out of a state, leaving a reference to each."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}

    def stand_in(self, tensor: torch.Tensor, where: str) -> Any:
        """What ``plain_state.encode`` keeps for ``tensor``."""
        if not isinstance(tensor, sharding.DTensor):
            return tensor.cpu()
        self.tensors[where] = tensor
        return {_KEY: where, "shape": tuple(tensor.shape), "dtype": tensor.dtype}

    def write(self, checkpoint: Path) -> None:
        """Write this rank's shards. Every rank must call this."""
        if not self.tensors:
            return
        writer = dcp.HuggingFaceStorageWriter(str(checkpoint / FOLDER), save_distributed=True)
        try:
            dcp.save(self.tensors, storage_writer=writer)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            if isinstance(cause, OSError):
                raise cause from None
            raise


def fill(state: Any, checkpoint: Path, mesh: DeviceMesh | None) -> Any:
    """``state`` with its references read: as shards on ``mesh``, or else as whole tensors."""
    wanted: dict[str, torch.Tensor] = {}

    def allocate(part: Any) -> Any:
        if not (isinstance(part, dict) and _KEY in part):
            return part
        shape, dtype = part["shape"], part["dtype"]
        wanted[part[_KEY]] = (
            torch.empty(shape, dtype=dtype, device="cpu")
            if mesh is None
            else sharding.empty(
                shape, dtype=dtype, device_mesh=mesh, placements=[sharding.Shard(0)]
            )
        )
        return wanted[part[_KEY]]

    state = plain_state.transform(state, allocate)
    if wanted:
        reader = dcp.HuggingFaceStorageReader(str(checkpoint / FOLDER))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.load(wanted, storage_reader=reader, no_dist=True)
    return state


def like(value: Any, target: Any) -> Any:
    """A whole tensor sharded as ``target`` is, for a run that changes to FSDP at a resume."""
    whole = isinstance(value, torch.Tensor) and not isinstance(value, sharding.DTensor)
    if not (whole and isinstance(target, sharding.DTensor) and value.shape == target.shape):
        return value
    mesh, placements = target.device_mesh, target.placements
    return sharding.distribute_tensor(value, mesh, placements, src_data_rank=None)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """The part of ``tensor`` that this rank holds."""
    return tensor.to_local() if isinstance(tensor, sharding.DTensor) else tensor


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """All of ``tensor``. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, sharding.DTensor) else tensor
