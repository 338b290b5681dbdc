"""What DDP and FSDP2 ask of a pass that every rank may have to run again."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import distributed, distributions
from safetrain.errors import ConfigError
from safetrain.precision.mode import Observer
from safetrain.precision.scope import NOTHING
from safetrain.runtime.collectives import average_gradients
from safetrain.runtime.ranks import Ranks


class Parallel:
    """The DDP and FSDP2 modules among some, and the ranks that train them."""

    def __init__(self, modules: Sequence[nn.Module] = (), group: Any = None) -> None:
        self.replicated = [each for each in modules if isinstance(each, DistributedDataParallel)]
        self.sharded: list[Any] = list(filter(distributed.is_sharded, modules))
        for module in self.sharded:
            module.reshard()
        self._shards = {each for module in self.sharded for each in module.parameters()}
        if group is None and self.replicated:
            group = self.replicated[0].process_group
        elif group is None and self.sharded:
            group = dist.group.WORLD
        self.ranks, self.has_group = Ranks(group), group is not None
        self.many = self.ranks.size > 1
        self.reuses_gradients = any(each.gradient_as_bucket_view for each in self.replicated)

    @property
    def reduces_in_place(self) -> bool:
        """Whether something may reduce what it finds in ``.grad``, as DDP does."""
        return not self.sharded and dist.is_available() and dist.is_initialized()

    @property
    def leaves_ranks_out(self) -> bool:
        """Whether there are other ranks, and it has been told of none."""
        is_told = self.has_group or not (dist.is_available() and dist.is_initialized())
        return not is_told and dist.get_world_size() > 1

    def require_reductions(self) -> None:
        """FSDP2 would keep a pass's gradients to itself: scaled, and those of replays too."""
        if any(map(distributed.holds_gradients_back, self.sharded)):
            raise ConfigError(
                "under set_requires_gradient_sync(False), MixedPrecision cannot unscale or check "
                "gradients; leave it on, as they accumulate all the same, or use safetrain.wrap"
            )

    def reset(self) -> None:
        """Bring FSDP back to rest after a forward pass that had no backward pass."""
        accumulated = [(shard, shard.grad) for shard in self._shards]
        for module in self.sharded:
            distributed.reset_fsdp(module)  # From torch 2.16 on, this clears gradients too.
        for shard, gradient in accumulated:
            shard.grad = gradient

    def buffer_broadcasts(self) -> list[bool]:
        """Whether each DDP module's next forward pass begins with one. A forward pass sets that."""
        return [module.require_forward_param_sync for module in self.replicated]

    def set_buffer_broadcasts(self, flags: list[bool]) -> None:
        for module, flag in zip(self.replicated, flags, strict=True):
            module.require_forward_param_sync = flag

    def average_gradients(self, modules: Sequence[DistributedDataParallel]) -> None:
        """Do the work of DDP modules whose own backward pass was dropped, or ran in a graph."""
        for module in modules:
            trained = [each for each in module.parameters() if each.requires_grad]
            average_gradients(trained, self.ranks, module.process_group)

    def in_lockstep(self) -> contextlib.AbstractContextManager[None]:
        """Let a NaN reach the loss rather than raise from a distribution's check.

        A rank that left in the middle of forward would strand the others in a collective.
        """
        return distributions.unvalidated() if self.many else NOTHING


class NoCollectives(Observer):
    """For a rank that decides alone: its replays and its loss scale would not be the others'."""

    def before_collective(self) -> None:
        raise ConfigError(
            "this loss talks to other ranks, which then have to replay and scale it alike; give "
            "MixedPrecision the DDP module, or process_group=torch.distributed.group.WORLD"
        )


ALONE = Parallel()
