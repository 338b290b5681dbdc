"""Runs code under a policy: the model's tree, its 16-bit copy and its fp32 places together."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch

from safetrain.precision import compiled, distributions, places, rules
from safetrain.precision.casting import HALF
from safetrain.precision.mode import PrecisionMode, Setup, active_mode, without
from safetrain.precision.places import Placement
from safetrain.precision.policy import Policy
from safetrain.precision.scope import NOTHING, scope
from safetrain.precision.tree import ModelTree, Modules
from safetrain.precision.weights import WeightCopy, make_masters


class Engine:
    """The state that outlives a pass. It knows nothing of losses, scales or faults."""

    def __init__(
        self,
        modules: Modules,
        policy: Policy,
        optimizers: Sequence[torch.optim.Optimizer] = (),
    ) -> None:
        self.policy, self.optimizers = policy, optimizers
        self.mixed = policy.dtype != "fp32"
        self.tree = ModelTree(modules)
        places.require_matches(self.tree, policy.fp32_modules, "precision.fp32_modules")
        self.weights = WeightCopy(policy.torch_dtype)
        table = rules.rules() if self.mixed else {}
        self.setup = Setup(
            "cpu", policy.torch_dtype, table, self.weights, policy.fp32_distributions
        )
        if self.mixed and policy.fp32_distributions:
            distributions.install()
        self.promoted: list[str] = []  # As fp32_modules entries, oldest first.
        self.copies_weights = True  # Not under FSDP, whose gathered parameters come and go.
        self.place()
        self.refresh()

    def refresh(self) -> None:
        """See whatever the user has done to the model since the last pass."""
        tree = self.tree
        if tree.refresh():
            self.place()
        self.device = tree.device()
        self.setup.device = _autocast_device(self.device)
        self.weights.track(tree.parameters if self.copies_weights else {})
        small = [parameter for parameter in tree.parameters.values() if parameter.dtype in HALF]
        trained = [parameter for parameter in small if parameter.requires_grad or not self.mixed]
        make_masters(trained, self.optimizers)
        self.setup.half_parameters = len(small) > len(trained)
        tree.widen_buffers()

    def promote(self, new_places: Iterable[str]) -> None:
        patterns = (places.pattern_for(self.tree, place) for place in new_places)
        self.promoted = list(dict.fromkeys([*self.promoted, *patterns]))
        self.place()

    def place(self) -> None:
        """Resolve the configured and the promoted patterns against the model as it is now."""
        found = (places.resolve(self.tree, pattern) for pattern in self.fp32_patterns())
        self.placement = Placement(self.tree, self.setup, set().union(*found))

    def fp32_patterns(self) -> list[str]:
        return list(dict.fromkeys([*self.policy.fp32_modules, *self.promoted]))

    def placement_with(self, more: Iterable[str]) -> Placement:
        """The present placement and more, to try out."""
        return Placement(self.tree, self.setup, self.placement.places.union(more))

    def half_places(self) -> list[str]:
        return [each for each in places.all_places(self.tree) if each not in self.placement.places]

    @contextlib.contextmanager
    def placed(self, mode: PrecisionMode, placement: Placement) -> Iterator[None]:
        """The extent of a pass, forward and backward, since checkpointing repeats forward code."""
        mode.fp32_parameters = placement.fp32_parameters
        self.weights.invalidate()
        wraps = self.mixed and placement.wrappers
        if wraps:
            placement.install()
        try:
            yield
        finally:
            if wraps:
                placement.remove()
            self.weights.invalidate()
            torch.clear_autocast_cache()

    @contextlib.contextmanager
    def forward(self, mode: PrecisionMode, placement: Placement) -> Iterator[None]:
        """Switch the operator table on."""
        if not self.mixed:
            with mode if mode.inspects else contextlib.nullcontext():
                yield
            return
        outer = compiled.running.get()
        compiled.running.set(mode)
        try:
            with scope(mode.device, mode.dtype, fp32=placement.starts_in_fp32), mode:
                yield
        finally:
            compiled.running.set(outer)

    def active_mode(self) -> PrecisionMode | None:
        mode = active_mode()
        return mode if mode is not None and mode.setup is self.setup else None

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Plain PyTorch for a block, also when it is called from inside ``autocast()``."""
        mode = self.active_mode()
        return NOTHING if mode is None else self._without(mode)

    @contextlib.contextmanager
    def _without(self, mode: PrecisionMode) -> Iterator[None]:
        with without(mode), scope(mode.device, mode.dtype, enabled=False, fp32=True):
            yield
        self.weights.invalidate()


@functools.cache
def _autocast_device(device: torch.device) -> str:
    return device.type if torch.amp.is_autocast_available(device.type) else "cpu"
