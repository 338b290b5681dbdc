"""Which calls are guarded whole, and which are only a shell around their children's.

A replay happens on one rank alone, so it must hold no collective. And DDP can overlap its
reduction with backward only if gradients arrive block by block.
"""

from __future__ import annotations

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import distributed
from safetrain.compat import modules as private
from safetrain.errors import ConfigError, PrecisionError
from safetrain.precision.mode import Observer
from safetrain.precision.scope import running_place
from safetrain.precision.tree import ModelTree

# Under DDP, a stack of layers is split if it has more than this share of the trained weights. So
# at most that share of the reduction waits for the end of backward.
_LARGEST_SHARE = 1 / 3


class MetCollective(PrecisionError):
    """Leaves a pass before it waits for other ranks."""

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self.place = place


class Collectives(Observer):
    def __init__(self, tree: ModelTree) -> None:
        self._tree = tree

    def before_collective(self) -> None:
        raise MetCollective(running_place(self._tree))


class NoCollectives(Observer):
    def before_collective(self) -> None:
        raise PrecisionError(
            "a backward function of this wrapped model talks to other ranks, whose loss scales "
            "differ; use MixedPrecision, which keeps the ranks in step"
        )


class Units:
    """Sorts a model's modules. It is made again when they change."""

    def __init__(self, tree: ModelTree, met_collectives: set[nn.Module]) -> None:
        modules = tree.all_modules()
        sharded = list(filter(distributed.is_sharded, modules))
        if any(map(distributed.gathers_in_16_bits, sharded)):
            raise ConfigError(
                "fully_shard's mp_policy casts this model's weights, so no layer could return to "
                "fp32; leave param_dtype unset, as wrap() does the casting"
            )
        parallel = {*sharded, *(m for m in modules if isinstance(m, DistributedDataParallel))}
        self.with_weights: set[nn.Module] = set()
        self._shells: set[nn.Module] = set()
        self._stacks: dict[nn.Module, int] = {}  # Those that hold a list, with their sizes.
        self._met, self._parallel = met_collectives, parallel
        self._total = sum(self._visit(root, {}) for root in tree.roots.values())

    def is_shell(self, module: nn.Module) -> bool:
        if module in self._shells:
            return True
        splits = distributed.running_ddp() is not None and torch.is_grad_enabled()
        return splits and self._stacks.get(module, 0) > _LARGEST_SHARE * self._total

    def _visit(self, module: nn.Module, sizes: dict[nn.Module, int]) -> int:
        """Returns how many trained weights a module has, its children's too."""
        if module in sizes:
            return sizes[module]
        own = [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
        children = list(module.children())
        sizes[module] = sum(each.numel() for each in own if each.requires_grad)
        sizes[module] += sum(self._visit(child, sizes) for child in children)
        if private.own_parameters(module) or not self.with_weights.isdisjoint(children):
            self.with_weights.add(module)
        if module in self._met or any(c in self._shells or c in self._parallel for c in children):
            self._shells.add(module)
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
        # A compiled graph is best left whole.
        if (
            is_list or any(c in self._stacks for c in children)
        ) and not private.is_compiled_wrapper(module):
            self._stacks[module] = sizes[module]
        return sizes[module]
