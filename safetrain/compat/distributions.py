"""The switches of ``torch.distributions``."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributions import Distribution

from safetrain.compat.lookup import require


def validates(distribution: Any) -> bool:
    """Whether a distribution, or by default a distribution class, checks its arguments."""
    return distribution._validate_args


@contextlib.contextmanager
def unvalidated() -> Iterator[None]:
    """Build distributions without checking their arguments."""
    before = validates(Distribution)
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(before)


def wrap_divergences(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Pass every function that ``kl_divergence`` chooses, now or later, through ``wrap``."""
    registry = torch.distributions.kl
    choose = require("torch.distributions.kl._dispatch_kl", "fp32 distributions")

    def choose_wrapped(first: type, second: type) -> Any:
        function = choose(first, second)
        return function if function is NotImplemented else wrap(function)

    setattr(registry, "_dispatch_kl", choose_wrapped)  # noqa: B010
    registry._KL_MEMOIZE.clear()
