"""Keeps an optimizer from the gradients of a plain ``backward()`` through an fp16 block's graph."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from safetrain.compat import autograd
from safetrain.errors import PrecisionError
from safetrain.guard import gradients
from safetrain.precision.mode import active_mode
from safetrain.precision.tree import ModelTree

_MESSAGE = (
    "loss.backward() does not scale the loss, so small fp16 gradients are lost and an overflow is "
    "not caught; call precision.backward(loss), or better precision.backward(lambda: ...)"
)


class PlainBackward:
    """To look at such gradients only brings a warning. To step with them is an error."""

    def __init__(self, tree: ModelTree) -> None:
        self._tree = tree
        self.allowed = 0  # How many backward passes are running that are known to be sound.
        self.lift_ban: Any = None

    def notice(self, gradient: Tensor) -> None:
        """A hook for the block's results."""
        mode = active_mode()
        if self.allowed or (mode is not None and mode.call_hook is not None):  # Another guard's.
            return
        if self.lift_ban is None and autograd.is_for_all_leaves():
            ban = register_optimizer_step_pre_hook(functools.partial(_refuse, weakref.ref(self)))
            self.lift_ban = weakref.finalize(self, ban.remove)
        warnings.warn(_MESSAGE, stacklevel=1)

    def forget_if_cleared(self) -> None:
        if not self.spoils(self._tree.parameters.values()):
            self.lift_ban()
            self.lift_ban = None

    def spoils(self, parameters: Iterable[Tensor]) -> bool:
        found = (each.grad for each in parameters if id(each) in self._tree.parameters)
        return any(each is not None and gradients.stored(each).any() for each in found)


def _refuse(reference: weakref.ref[PlainBackward], optimizer: Optimizer, *call: Any) -> None:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    if (owner := reference()) is not None and owner.spoils(parameters):
        raise PrecisionError(_MESSAGE)
