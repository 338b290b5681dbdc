"""``to_half`` and ``load_half``."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from safetrain.errors import ConfigError
from safetrain.guard.events import logger
from safetrain.guard.repair import search
from safetrain.inference import files, magnitudes
from safetrain.inference.checked import CheckedRun
from safetrain.inference.copies import frozen_copy
from safetrain.inference.examples import Examples, Outputs
from safetrain.inference.half_model import HalfModel
from safetrain.inference.originals import tree_of
from safetrain.precision import plan
from safetrain.precision.engine import Engine
from safetrain.precision.mode import PrecisionMode
from safetrain.precision.policy import Policy
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import Args, Function, Kwargs, largest_finite

_SAFE = magnitudes.FP16_MAX / magnitudes.MARGIN
_CURED = 0.5  # As a share of the tolerance, so that a cure is not a near miss.


@torch.inference_mode(False)
def to_half(
    model: nn.Module,
    examples: Iterable[Any],
    *,
    tolerance: float = 0.01,
    fp32_modules: Sequence[str] = (),
) -> HalfModel:
    """A frozen copy of ``model`` in eval mode, with fp16 weights wherever that is safe.

    Each example is a tensor, a tuple of arguments or a dict of keyword arguments. A place stays in
    fp32 if ``fp32_modules`` names it, if it comes close to fp16's limit on the examples, or if the
    outputs' relative error would otherwise pass ``tolerance``.
    """
    if not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        raise ConfigError(f"tolerance is {tolerance!r}; it must be a positive relative error")
    tree = tree_of(model)
    chosen = _resolved(tree, Policy(fp32_modules=fp32_modules).fp32_modules, "fp32_modules")
    trials = _Trials(tree, Examples(examples, tree.device()))
    chosen, error = trials.with_headroom(chosen | _holding_large_weights(tree))
    if error > tolerance:
        chosen, error = trials.with_headroom(chosen | trials.cure(chosen, _CURED * tolerance))
    if not math.isfinite(error):
        raise ConfigError(
            "the model's outputs differ in shape or finiteness between two runs in fp32, so "
            "to_half cannot measure its error; seed or remove its own source of randomness"
        )
    if error > tolerance:
        logger.warning(
            "to_half's error is %.2g, and no fp32 module brings it under %.2g: the model does "
            "not repeat its own outputs that closely",
            error,
            tolerance,
        )
    return HalfModel(frozen_copy(tree, chosen), _patterns(tree, chosen), error)


@torch.inference_mode(False)
def load_half(model: nn.Module, path: str | os.PathLike[str]) -> HalfModel:
    """What ``HalfModel.save`` wrote. ``model`` only lends its architecture and device."""
    tree = tree_of(model)
    header, tensors = files.read(path)
    module = frozen_copy(tree, _resolved(tree, header.fp32_modules, f"the policy in {path}"))
    files.fill(module, tensors, path)
    return HalfModel(module, header.fp32_modules, header.error)


class _MarginRun(CheckedRun):
    """Also lists the places whose matmuls come too close to the limit."""

    def on_matmul(
        self, mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        if (magnitude := magnitudes.peak((args, kwargs, result))) > _SAFE and not mode.fp32:
            self.note("matmul", magnitude)


class _Trials:
    """Tries sets of fp32 places. Each gets a fresh copy, as a model may cache what it computes."""

    def __init__(self, tree: ModelTree, examples: Examples) -> None:
        self.tree, self.examples = tree, examples
        run = CheckedRun(self._engine(set(plan.all_places(tree))))
        self.reference = examples.reference(run.call_model)
        _require_measurable(self.reference)

    def with_headroom(self, chosen: set[str]) -> tuple[set[str], float]:
        """``chosen`` and the places that lack headroom, with the error that all these leave."""
        while True:
            run = _MarginRun(self._engine(chosen))
            error = self.examples.trial(run.call_model, self.reference).error
            if run.sites.keys() <= chosen:
                return chosen, error
            chosen = chosen.union(run.sites)
            del run  # Its copy of the model, before the next is made.

    def cure(self, chosen: set[str], target: float) -> set[str]:
        """The fewest further places that bring the error down to ``target``, or none if none do."""

        def cures(more: list[str]) -> bool:
            run = CheckedRun(self._engine(chosen.union(more)))
            return self.examples.trial(run.call_model, self.reference).error <= target

        candidates = search.cheapest_first(self._engine(chosen))
        return set(
            search.smallest_cure(cures, candidates, budget=96).places if cures(candidates) else ()
        )

    def _engine(self, chosen: set[str]) -> Engine:
        policy = Policy(fp32_modules=_patterns(self.tree, chosen))
        return Engine(frozen_copy(self.tree, chosen), policy)


def _require_measurable(reference: Outputs) -> None:
    if not any(reference):
        raise ConfigError(
            "the model returns no tensor, so to_half cannot measure its error; "
            "return tensors, or tuples, dicts or dataclasses of them"
        )
    for index, tensors in enumerate(reference):
        if any(tensor.isnan().any() for tensor in tensors):
            raise ConfigError(
                f"the model gives NaN on example {index} in fp32 too; check that example, and "
                "pass the model as it was before any .half()"
            )


def _holding_large_weights(tree: ModelTree) -> set[str]:
    return {
        name
        for name, module in tree.modules.items()
        if largest_finite(list(module.parameters(recurse=False))) > _SAFE
    }


def _resolved(tree: ModelTree, patterns: Sequence[str], source: str) -> set[str]:
    plan.require_matches(tree, patterns, source)
    return {place for pattern in patterns for place in plan.resolve(tree, pattern)}


def _patterns(tree: ModelTree, chosen: set[str]) -> list[str]:
    return [plan.pattern_for(tree, each) for each in plan.all_places(tree) if each in chosen]
