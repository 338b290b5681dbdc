"""Which calls are guarded whole, and which are split into their children's.

A replay happens on one rank alone, so it must hold no collective. And if a graph cannot be cut into
stages, DDP can overlap its reduction with backward only if each block is a call of its own.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compact.rules import is_arithmetic
from safetrain.compat import autograd, distributed
from safetrain.compat import modules as private
from safetrain.errors import PrecisionError
from safetrain.guard.state.writes import called_by_fsdp
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.scope import running_place
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import (
    Args,
    Function,
    Kwargs,
    is_gathered_in_fp16,
    map_call,
    tensors_in,
    widen,
)

# Under DDP, at most this share of the reduction is to wait for one stage or call to end.
LARGEST_SHARE = 1 / 3


class MetCollective(PrecisionError):
    """Leaves a pass before it waits for other ranks."""

    def __init__(self, place: str) -> None:
        super().__init__(place)
        self.place = place


class HasNoCuts(PrecisionError):
    """Leaves a pass whose graph has too large a stage, as a U-Net's skip connections make."""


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


class WideWeights(Observer):
    """A split call's gradients are not scaled, so none may pass through an fp16 weight's view."""

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        uses_one = any(map(is_gathered_in_fp16, tensors_in((args, kwargs))))
        if uses_one and torch.is_grad_enabled() and is_arithmetic(func) and not called_by_fsdp():
            args, kwargs = map_call(
                lambda x: widen(x) if is_gathered_in_fp16(x) else x, args, kwargs
            )
        return proceed(func, args, kwargs)


class Units:
    """Sorts a model's modules, which it knows by their ids. It is made again when they change."""

    def __init__(self, tree: ModelTree, met_collectives: set[int], without_cuts: set[int]) -> None:
        modules = tree.all_modules()
        sharded = list(filter(distributed.is_sharded, modules))
        replicated = [each for each in modules if isinstance(each, DistributedDataParallel)]
        self._with_weights: set[int] = set()
        self._split: set[int] = set()
        self._stacks: dict[int, int] = {}  # Those that hold a list, with their sizes.
        self._met, self._parallel = met_collectives, set(map(id, sharded + replicated))
        self._without_cuts, self._is_under_ddp = without_cuts, False
        self._total = sum(self._visit(root, {}) for root in tree.roots.values())

    def has_weights(self, module: nn.Module) -> bool:
        return id(module) in self._with_weights

    def is_split(self, module: nn.Module) -> bool:
        if id(module) in self._split:
            return True
        if not torch.is_grad_enabled():
            return False
        if autograd.running_backward() is None:  # Else a checkpoint repeats what it did then.
            self._is_under_ddp = distributed.running_ddp() is not None
        if not (self._is_under_ddp and self.is_large_stack(module)):
            return False
        return id(module) in self._without_cuts or autograd.is_checkpointing()

    def is_large_stack(self, module: nn.Module) -> bool:
        return self._stacks.get(id(module), 0) > LARGEST_SHARE * self._total

    def _visit(self, module: nn.Module, sizes: dict[nn.Module, int]) -> int:
        """Returns how many trained weights a module has, its children's too."""
        if module in sizes:
            return sizes[module]
        own = [each for each in module.parameters(recurse=False) if not nn.parameter.is_lazy(each)]
        children = list(module.children())
        sizes[module] = sum(each.numel() for each in own if each.requires_grad)
        sizes[module] += sum(self._visit(child, sizes) for child in children)
        below = set(map(id, children))
        if private.own_parameters(module) or below & self._with_weights:
            self._with_weights.add(id(module))
        if id(module) in self._met or below & self._split or below & self._parallel:
            self._split.add(id(module))
        is_list = isinstance(module, nn.ModuleList | nn.Sequential) and len(children) > 1
        is_stack = is_list or any(each in self._stacks for each in below)
        if is_stack and not private.is_compiled_wrapper(module):  # A graph is best left whole.
            self._stacks[id(module)] = sizes[module]
        return sizes[module]
