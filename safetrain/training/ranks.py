"""This process's place among those that torchrun started, and what they tell each other."""

import atexit
import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from safetrain.errors import ConfigError, SafetrainError

Result = TypeVar("Result")


def choose_device(name: str) -> torch.device:
    """The device for ``trainer.device``; under torchrun, each local rank takes its own GPU."""
    try:
        automatic = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(automatic if name == "auto" else name.lower())
    except RuntimeError:
        raise ConfigError(f"trainer.device is {name!r}; use auto, cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator == torch.device(device.type) else 0
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= count:
        raise ConfigError(
            f"trainer.device asks for {device.type}:{index}, and PyTorch sees {count} such "
            "devices; choose one that exists, or trainer.device=cpu"
        )
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


class Ranks:
    """The processes of one run. With a single process, every method is a plain call."""

    def __init__(self, device: torch.device) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group(dist.get_default_backend_for_device(device))
            atexit.register(_leave)
        several = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if several else 0
        self.size = dist.get_world_size() if several else 1
        self._group = _host_group(dist.group.WORLD) if self.size > 1 else None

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


@functools.cache
def _host_group(world: Any) -> Any:
    """A group on the CPU for bookkeeping, which then never waits for a GPU."""
    return world if dist.get_backend(world) == "gloo" else dist.new_group(backend="gloo")


def _leave() -> None:
    _host_group.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
