"""How a model's weights are stored, as ``Policy.weights`` asks."""

from __future__ import annotations

import contextlib
import itertools
import logging
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain.compact import callers, losses, resuming, sharding
from safetrain.compact import optimizers as stepping
from safetrain.compact import parameters as compact
from safetrain.compact.copies import adopt_copies
from safetrain.compact.masters import is_compact
from safetrain.compact.rounding import rounded
from safetrain.compat import distributed
from safetrain.compat.subclasses import without_subclasses
from safetrain.errors import ConfigError
from safetrain.precision.plan import Plan
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import HALF
from safetrain.runtime.wording import Wording

logger = logging.getLogger("safetrain")
_dtype = operator.attrgetter("dtype")


class Storage:
    def __init__(
        self,
        tree: ModelTree,
        weights: str,
        optimizers: Sequence[Optimizer],
        wording: Wording,
        wrappers: Sequence[nn.Module] = (),
    ) -> None:
        """``wrappers`` stand around the model, as an FSDP root may."""
        self._wrappers, self._promoted = wrappers, frozenset[int]()  # The ids of modules.
        self._tree, self._optimizers, self._wording = tree, optimizers, wording
        callers.models[tree] = wording
        self.is_compact = weights == "compact"
        self.has_half = False  # Whether a pass meets parameters in 16 bits.
        self._suits_bf16, self._searched = self.is_compact, -1  # In which revision of the tree.
        self._units: list[nn.Module] = []  # FSDP's.
        self.gathered: set[torch.dtype | None] = set()  # The dtypes in which they gather.
        self._has_checked_shards = False
        self._awaiting: set[int] = set()  # The ids of 16-bit weights that a checkpoint widens.
        self._trained: set[int] = set()  # The ids of 16-bit weights whose copies have been sought.
        for each in optimizers if self.is_compact else ():
            stepping.require_servable(each)

    def natural_dtype(self) -> str:
        """To compute in, unless one is asked for: bf16 for weights that are or were stored so."""
        if not self._suits_bf16 and self._searched != self._tree.revision:
            self._searched = self._tree.revision
            units = _of_kind(self._tree.all_modules(), distributed.is_sharded_class)
            stored = map(_dtype, self._tree.parameters.values())
            gathered = map(distributed.gathered_dtype, units)
            self._suits_bf16 = torch.bfloat16 in itertools.chain(gathered, stored)
        return "bf16" if self._suits_bf16 else "fp16"

    def device(self) -> torch.device:
        """Where the model computes, as of the latest ``refresh``."""
        return distributed.computing_device(self._units[0]) if self._units else self._tree.device()

    def refresh(self, *, trains: bool, mixed: bool) -> None:
        """Training needs masters, whole or compact. So does every weight of a model in fp32."""
        parameters = self._tree.parameters.values()
        self._follow_sharding(trains=trains, mixed=mixed)
        self.is_compact &= mixed
        scripted = self._scripted() if self.is_compact else set()
        if self.is_compact:
            compact.make_compact((x for x in parameters if id(x) not in scripted), trains=trains)
        with without_subclasses():
            small = [each for each in parameters if each.dtype in HALF]
            trained = [each for each in small if (trains and each.requires_grad) or not mixed]
        if small:
            losses.accept_16_bit_targets()
        if trained and self._units:  # What FSDP has gathered is a copy, and its own.
            theirs = {id(each) for unit in self._units for each in unit.parameters()}
            trained = [each for each in trained if id(each) not in theirs]
        if trains and not self._trained.issuperset(map(id, trained)):
            self._trained.update(map(id, trained))
            adopt_copies(trained)
        if not (
            trains or self.is_compact or self._units or self._awaiting.issuperset(map(id, small))
        ):
            self._awaiting.update(map(id, small))
            resuming.widen_before_loading(small, self._resume)
        widened = [x for x in trained if id(x) in scripted] if self.is_compact else trained
        self.has_half = len(small) > len(widened) or not self.gathered.isdisjoint(HALF)
        if trains or not self.has_half:  # Else a buffer may be a 16-bit model's cache.
            self._tree.widen_buffers()
        make_masters(widened, self._optimizers, self._wording if mixed else None)

    def _resume(self) -> None:
        self.refresh(trains=True, mixed=True)

    def _scripted(self) -> set[int]:
        """The ids of TorchScript's parameters, which it would never read as their masters."""
        modules = _of_kind(
            self._tree.all_modules(), lambda x: issubclass(x, torch.jit.ScriptModule)
        )
        return {id(each) for module in modules for each in module.parameters()}

    def _follow_sharding(self, *, trains: bool, mixed: bool) -> None:
        modules = [*self._tree.all_modules(), *self._wrappers]
        self._units = _of_kind(modules, distributed.is_sharded_class)
        self.gathered = set(map(distributed.gathered_dtype, self._units))
        if self._units and self.is_compact:
            raise ConfigError(
                'weights="compact" does not work with fully_shard, whose fp32 shards are the '
                "masters; gather in 16 bits with mp_policy=MixedPrecisionPolicy(param_dtype=...)"
            )
        if self._units and trains and not self._has_checked_shards:
            sharding.require_wide_shards(self._units)
            self._has_checked_shards = True
        if mixed:
            sharding.take_over_casts(self._units)
        else:
            self._promoted = frozenset(map(id, modules))
        sharding.promote(self._units, self._promoted)

    def follow(self, plan: Plan) -> None:
        """The plan between passes, which is when FSDP gathers under ``wrap``."""
        self._promoted = frozenset(map(id, self._modules_in(plan)))
        sharding.promote(self._units, self._promoted)

    def in_pass(self, plan: Plan, dtype: torch.dtype) -> contextlib.AbstractContextManager[None]:
        """bf16 code reads the high halves as they are. fp32 and fp16 code needs the masters."""
        if not self.gathered.isdisjoint(HALF):
            return self._gathering(
                self._modules_in(plan) if dtype in HALF else self._tree.all_modules()
            )
        if not self.is_compact or dtype is not torch.bfloat16:
            return contextlib.nullcontext()
        # Unlike `plan.parameters`, these include a weight that is tied to a 16-bit place.
        exact = {id(x) for each in self._modules_in(plan) for x in each.parameters(recurse=False)}
        return rounded(self._tree.parameters, exact)

    def _modules_in(self, plan: Plan) -> list[nn.Module]:
        return [self._tree.modules[each] for each in plan.places if each in self._tree.modules]

    @contextlib.contextmanager
    def _gathering(self, promoted: Iterable[nn.Module]) -> Iterator[None]:
        if (modules := frozenset(map(id, promoted))) == self._promoted:
            yield
            return
        try:
            sharding.promote(self._units, modules)
            yield
        finally:
            sharding.promote(self._units, self._promoted)


def _of_kind(modules: Sequence[nn.Module], test: Callable[[type], bool]) -> list[nn.Module]:
    """Each class is tested once, since this is on the path of every pass."""
    kinds = set(filter(test, set(map(type, modules))))
    return [each for each in modules if type(each) in kinds] if kinds else []


def make_masters(
    parameters: Collection[Tensor], optimizers: Iterable[Optimizer], wording: Wording | None
) -> None:
    """Store 16-bit parameters in fp32 from now on, with their gradients and optimizer state."""
    if not parameters:
        return
    if wording is not None:
        size = sum(each.numel() for each in parameters)
        remedy = wording.setting("weights", "compact")
        text = (
            f"{size:,} trainable weights go from 16 bits to fp32, from {2 * size:,} bytes to "
            f"{4 * size:,}, so that small updates are not lost; {remedy} keeps them in 16"
        )
        logger.warning(wording.about(text))
    compact.widen(parameters)
    for optimizer in optimizers:
        stepping.widen_state(parameters, optimizer)


def make_plain(model: nn.Module) -> None:
    """Undo what only a guarded model can use. Masters that are whole stay so."""
    if any(is_compact(each) and each.requires_grad for each in model.parameters()):
        ModelTree(model).widen_buffers()
    compact.make_plain(model.parameters())
    resuming.forget(model.parameters())
    sharding.give_casts_back(model.modules())
