"""This process's place among those that torchrun started, and what they tell each other."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safetrain.errors import SafetrainError

Result = TypeVar("Result")


class Ranks:
    """The processes of a group. With none, or a single process, every method is a plain call.

    What they tell each other are host values, so it travels over gloo and waits for no device.
    """

    def __init__(self, group: Any = None) -> None:
        self.rank = 0 if group is None else dist.get_rank(group)
        self.size = 1 if group is None else dist.get_world_size(group)
        self._group = _host_group(group) if self.size > 1 else None

    @classmethod
    def of_this_run(cls, device: torch.device) -> "Ranks":
        """All that torchrun started, joined if they are not yet."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_leave)
        return cls(dist.group.WORLD if dist.is_available() and dist.is_initialized() else None)

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that writes the run folder."""
        return self.rank == 0

    @property
    def launcher(self) -> str:
        """The command that starts as many processes again."""
        if self.size == 1:
            return "python"
        per_node = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        nodes = f" --nnodes {self.size // per_node} RENDEZVOUS_OPTIONS" * (per_node < self.size)
        return f"torchrun --nproc-per-node {per_node}{nodes}"

    def largest(self, *values: int) -> list[int]:
        """Each value's maximum over the ranks."""
        if self.size == 1:
            return list(values)
        shared = torch.tensor(values, dtype=torch.int64, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._group)
        return shared.tolist()

    def sum(self, values: list[float]) -> list[float]:
        """Each value's total over the ranks."""
        if self.size == 1:
            return values
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def any(self, flag: bool) -> bool:
        return flag if self.size == 1 else bool(self.largest(flag)[0])

    def all_gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value on the main rank, and nothing on the others."""
        values = [value] * self.size if self.is_main else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self._group)
        return values

    def on_main(self, action: Callable[[], Result]) -> Result:
        """Run ``action`` on the main rank; all ranks get its result, or its error."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = action()
            except SafetrainError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0, group=self._group)
        if isinstance(outcome[0], SafetrainError):
            raise outcome[0]
        return outcome[0]


def has_host_group(group: Any) -> bool:
    """Whether ``Ranks`` is sure to connect, whatever other groups the program has made."""
    backend, is_whole = str(dist.get_backend(group)), group.size() == dist.get_world_size()
    return "gloo" in backend or ("nccl" in backend and is_whole and dist.is_gloo_available())


@functools.cache
def _host_group(group: Any) -> Any:
    if "gloo" in str(dist.get_backend(group)):
        return group
    members = dist.get_process_group_ranks(group)
    # torch names a local group by how many each rank is in, which may differ between the ranks.
    is_local = len(members) < dist.get_world_size()
    return dist.new_group(members, backend="gloo", use_local_synchronization=is_local)


def _leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
