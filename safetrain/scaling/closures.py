"""Skipping an optimizer's step from inside the closure that it calls."""

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


class ClosureOverflow(Exception):
    """Leaves ``optimizer.step`` before it can use gradients that are not finite."""

    def __init__(self, flags: list[Tensor]) -> None:
        super().__init__()
        self.flags = flags


def worth_repeating(optimizer: Optimizer, loss: Any) -> bool:
    """Whether to run the closure again at a lower scale. Only some closures expect that."""
    return (
        _searches(optimizer) and loss is not None and bool(torch.as_tensor(loss).isfinite().all())
    )


@contextlib.contextmanager
def restored_on_overflow(optimizer: Optimizer) -> Iterator[None]:
    """Undo whatever the optimizer changed before its closure overflowed."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    weights = [param.detach().clone() for param in params]
    searches = _searches(optimizer)  # The others call their closure before they change state.
    states = {p: copy.deepcopy(state) for p, state in optimizer.state.items()} if searches else {}
    try:
        yield
    except ClosureOverflow:
        for param, weight in zip(params, weights, strict=True):
            param.detach().copy_(weight)
        if searches:
            optimizer.state.clear()
            optimizer.state.update(states)
        raise


def _searches(optimizer: Optimizer) -> bool:
    """Whether it cannot step without a closure, because it evaluates many points, like LBFGS."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty
