"""Makes every process of a distributed run reach the same decision."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributions import Distribution
from torch.nn.parallel import DistributedDataParallel

from safetrain.precision import torch_private
from safetrain.precision.scope import NOTHING


class Ranks:
    """The ranks that train one model. With one process, every method is the identity.

    Verdicts are host values, so they travel over gloo and never wait for a device.
    """

    def __init__(self, modules: Sequence[nn.Module], group: Any = None) -> None:
        self.replicated: list[DistributedDataParallel] = []
        self.sharded: list[Any] = []
        self._shards: dict[int, nn.Parameter] = {}
        for module in modules:
            self._attach(module)
        if group is None and self.replicated:
            group = self.replicated[0].process_group
        elif group is None and self.sharded:
            group = dist.group.WORLD
        self.many = group is not None and dist.get_world_size(group) > 1
        self._group = _host_group(group) if self.many else None

    def _attach(self, module: nn.Module) -> None:
        """Take note of a module if it is a DDP wrapper or has been through ``fully_shard``."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if isinstance(module, DistributedDataParallel):
            self.replicated.append(module)
        elif fsdp is not None and isinstance(module, fsdp.FSDPModule):
            self.sharded.append(module)
            module.reshard()
            self._shards.update((id(each), each) for each in module.parameters())

    @property
    def reduces_in_place(self) -> bool:
        """Whether something may reduce what it finds in ``.grad``, as DDP does."""
        return not self.sharded and dist.is_available() and dist.is_initialized()

    @property
    def reuses_gradients(self) -> bool:
        return any(module.gradient_as_bucket_view for module in self.replicated)

    def sum(self, values: list[float]) -> list[float]:
        if not self.many:
            return values
        totals = torch.tensor(values, dtype=torch.float64, device="cpu")
        dist.all_reduce(totals, group=self._group)
        return totals.tolist()

    def any(self, flag: bool) -> bool:
        return bool(self.sum([float(flag)])[0]) if self.many else flag

    def gather(self, text: str) -> list[str]:
        """Every rank's text, in rank order."""
        if not self.many:
            return [text]
        data = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        lengths = [0.0] * dist.get_world_size(self._group)
        lengths[dist.get_rank(self._group)] = len(data)
        lengths = self.sum(lengths)
        padded = nn.functional.pad(data, (0, 1 + int(max(lengths)) - len(data)))
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group=self._group)
        return [bytes(p[: int(n)].tolist()).decode() for p, n in zip(parts, lengths, strict=True)]

    def reset(self) -> None:
        """Bring FSDP back to rest after a forward pass that had no backward pass."""
        accumulated = [(shard, shard.grad) for shard in self._shards.values()]
        for module in self.sharded:
            torch_private.reset_fsdp(module)  # From torch 2.16 on, this clears gradients too.
        for shard, gradient in accumulated:
            shard.grad = gradient

    def in_lockstep(self) -> contextlib.AbstractContextManager[None]:
        """Let a NaN reach the loss rather than raise from a distribution's check.

        A rank that left in the middle of forward would strand the others in a collective.
        """
        return unvalidated() if self.many else NOTHING


@contextlib.contextmanager
def unvalidated() -> Iterator[None]:
    """Build distributions without checking their arguments."""
    before = torch_private.validates(Distribution)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def _host_group(group: Any) -> Any:
    if "gloo" in str(dist.get_backend(group)):
        return group
    members = dist.get_process_group_ranks(group)
    return dist.new_group(members, backend="gloo", use_local_synchronization=True)
