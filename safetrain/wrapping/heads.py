"""Runs an output layer in fp32 where that costs next to nothing.

A loss can amplify an output's rounding without limit, as for a value near 300 that is learnt to
0.01. The loss is outside the call, so no audit could show that.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections import Counter
from typing import Any

from safetrain import emulation
from safetrain.compat import modules as private
from safetrain.guard.audit import recomputation
from safetrain.guard.passes import Batch
from safetrain.precision import plan
from safetrain.precision.mode import Observer, PrecisionMode
from safetrain.precision.scope import running_place
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import Args, Function, Kwargs, floats_in

_SHARE = 0.01  # Of the call's arithmetic.
_MULTIPLY_ADDS = 2**24  # A GPU takes less time for these than to launch them, in any dtype.


def keep_small_heads_in_fp32(batch: Batch) -> None:
    """They count as configured, since nothing is wrong with them. It takes one forward pass."""
    engine, matmuls = batch.engine, _Matmuls(batch.engine.tree)
    with batch:
        outputs = floats_in(
            recomputation.trial(batch, 0, engine.plan, matmuls, backward=False).output
        )
    heads = {matmuls.makers.get(each.untyped_storage(), plan.LOSS) for each in outputs}
    tree, costs = engine.tree, matmuls.costs
    layers = [x for x in sorted(heads & set(tree.modules)) if not private.children(tree.modules[x])]
    budget = min(_SHARE * costs.total(), _MULTIPLY_ADDS)
    small = [each for each in layers if costs[each] <= budget]
    if small and sum(map(costs.__getitem__, small)) <= budget:
        patterns = [*engine.policy.fp32_modules, *(plan.pattern_for(tree, x) for x in small)]
        engine.policy = dataclasses.replace(engine.policy, fp32_modules=patterns)
        engine.promote(engine.promoted)


class _Matmuls(Observer):
    def __init__(self, tree: ModelTree) -> None:
        self._tree = tree
        self.costs: Counter[str] = Counter()  # By place.
        self.makers: weakref.WeakKeyDictionary[Any, str] = (
            weakref.WeakKeyDictionary()
        )  # By storage.

    def on_matmul(
        self, mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        place = running_place(self._tree)
        self.costs[place] += emulation.flops(func, args, kwargs, result)
        self.makers.update((each.untyped_storage(), place) for each in floats_in(result))
