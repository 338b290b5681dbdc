"""Runs code under a policy: the model's tree, its 16-bit copy and its plan together."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

import torch

from safetrain.compat import collectives, tf32
from safetrain.precision import compiled, distributions, hooks, plan, rules
from safetrain.precision.mode import PrecisionMode, Setup, active_mode, thread, without
from safetrain.precision.native import DEVICES
from safetrain.precision.plan import Plan
from safetrain.precision.policy import DTYPES, Policy
from safetrain.precision.scope import NOTHING, table
from safetrain.precision.stand_ins import Scopes
from safetrain.precision.storage import Storage
from safetrain.precision.tree import ModelTree, Modules
from safetrain.precision.trust import Trust
from safetrain.precision.weights import WeightCopy
from safetrain.runtime.wording import KEYWORDS, Wording


class Engine:
    """The state that outlives a pass. It knows nothing of losses, scales or faults."""

    def __init__(
        self,
        modules: Modules,
        policy: Policy,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        *,
        trains: bool = True,
        has_dtype: bool = True,
        wording: Wording = KEYWORDS,
        wrappers: Sequence[torch.nn.Module] = (),
    ) -> None:
        self.policy, self.optimizers, self.wording = policy, optimizers, wording
        self.mixed = policy.dtype != "fp32"
        collectives.reveal()
        self.tree = ModelTree(modules)
        plan.require_matches(self.tree, policy.fp32_modules, wording.key("fp32_modules"))
        self.scopes = Scopes(self.tree)
        weights = policy.weights if self.mixed else "fp32"
        self.storage = Storage(self.tree, weights, optimizers, wording, wrappers)
        if not has_dtype:  # The policy's is only its default.
            self.policy = policy = dataclasses.replace(policy, dtype=self.storage.natural_dtype())
        if self.mixed and policy.fp32_distributions:
            distributions.install()
        if self.mixed:
            hooks.install()
        self.promoted: list[str] = []
        # By the name of a custom function: whether its backward may be given scaled gradients.
        self.linear_functions: dict[str, bool] = {}
        self._stored: dict[tuple[bool, bool], int] = {}  # The revision that storage has last seen.
        self._setups: dict[str, Setup] = {}
        self.trust = Trust()
        self.use(policy.dtype)
        self.promote(())
        self.refresh(trains=trains)

    def use(self, dtype: str) -> None:
        """Run the next passes in this dtype, unless 16 bits have been given up."""
        dtype = dtype if self.mixed else "fp32"
        if dtype not in self._setups:
            self._setups[dtype] = Setup(
                self.scopes,
                DTYPES[dtype],
                rules.by_function(mixed=self.mixed),
                rules.by_name(mixed=self.mixed),
                WeightCopy(DTYPES[dtype]),
                self.mixed and self.policy.fp32_distributions,
            )
        self.dtype, self.setup = dtype, self._setups[dtype]

    def give_up_16_bits(self) -> None:
        """Convert nothing from now on, whatever the policy or an autocast block asks for."""
        self.mixed = False
        self.use("fp32")
        self.refresh()

    @contextlib.contextmanager
    def unconverted(self) -> Iterator[None]:
        """Try ``give_up_16_bits`` for a block."""
        dtype, self.mixed = self.dtype, False
        try:
            self.use("fp32")
            self.setup.device = _autocast_device(self.device)
            yield
        finally:
            self.mixed = True
            self.use(dtype)

    def refresh(
        self,
        *,
        trains: bool = True,
        part: torch.nn.Module | None = None,
        is_unchanged: bool = False,
    ) -> None:
        """See what the user has done to the model, or to the ``part`` that is about to be called.

        The caller may know that it ``is_unchanged``. Training needs masters.
        """
        tree = self.tree
        if not is_unchanged and tree.refresh(part):
            self.promote(self.promoted)
        if self._stored.get((trains, self.mixed)) != tree.revision:
            self.storage.refresh(trains=trains, mixed=self.mixed)
            tree.refresh()  # So that it notices if the user undoes what that has done.
            self._stored[trains, self.mixed], self.device = tree.revision, self.storage.device()
        self.setup.device = _autocast_device(self.device)
        self.setup.weights.track(tree.parameters)
        self.setup.half_parameters = self.storage.has_half

    def promote(self, patterns: Iterable[str]) -> None:
        """From now on, run these ``fp32_modules`` entries in fp32 beside the configured ones."""
        self.promoted[:] = list(dict.fromkeys(patterns))
        self.plan = self.plan_of(self.promoted)
        self.storage.follow(self.plan)

    def plan_of(self, promoted: Iterable[str]) -> Plan:
        found = (plan.resolve(self.tree, each) for each in (*self.policy.fp32_modules, *promoted))
        return Plan.of(self.tree, set().union(*found))

    def plan_with(self, more: Iterable[str]) -> Plan:
        """The present plan and more places, to try out."""
        return Plan.of(self.tree, self.plan.places.union(more))

    def can_trust(self) -> bool:
        """Whether anything could run without the mode. The compiler traces the table itself."""
        storage, setup = self.storage, self.setup
        is_plain = setup.dtype is torch.bfloat16 or not (storage.is_compact or storage.gathered)
        return self.mixed and is_plain and setup.is_compiled is False and setup.device in DEVICES

    def half_places(self) -> list[str]:
        return [each for each in plan.all_places(self.tree) if each not in self.plan.places]

    @contextlib.contextmanager
    def passing(self, mode: PrecisionMode) -> Iterator[None]:
        """The extent of a pass, forward and backward, since checkpointing repeats forward code."""
        needs_all = mode.module_handler or (mode.route and not self.scopes.are_routed)
        names = self.scopes.all_names() if needs_all else mode.plan.boundaries
        mode.setup.weights.invalidate()
        try:
            weights = self.storage.in_pass(mode.plan, mode.dtype)
            with self.scopes.at(names) if self.mixed else NOTHING, weights:
                yield
        finally:
            mode.setup.weights.invalidate()
            torch.clear_autocast_cache()
            tf32.release_all()

    @contextlib.contextmanager
    def forward(self, mode: PrecisionMode) -> Iterator[None]:
        """Switch the operator table on."""
        outer = compiled.running.get()
        compiled.running.set(mode)
        try:
            with (
                NOTHING if thread.resting is None else without(thread.resting),
                NOTHING if self.policy.dtype == "fp32" else table(mode, on=self.mixed),
                mode,
            ):
                yield
        finally:
            compiled.running.set(outer)

    def active_mode(self) -> PrecisionMode | None:
        mode = active_mode()
        return mode if mode is not None and mode.setup.scopes is self.scopes else None

    def suspended(self) -> contextlib.AbstractContextManager[None]:
        """Plain PyTorch for a block, also when it is called from inside a pass."""
        mode = self.active_mode()
        return NOTHING if mode is None else self._without(mode)

    @contextlib.contextmanager
    def _without(self, mode: PrecisionMode) -> Iterator[None]:
        with without(mode), table(mode, on=False):
            yield
        mode.setup.weights.invalidate()


@functools.cache
def _autocast_device(device: torch.device) -> str:
    return device.type if torch.amp.is_autocast_available(device.type) else "cpu"
