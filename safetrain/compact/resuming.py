"""16-bit weights become fp32 when they first train, but a run loads its checkpoint before that.

torch would round the saved masters, and the optimizer's state, to the dtype that the weights have.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from safetrain.compact import bits
from safetrain.compact.tensors import ORDINARY
from safetrain.compat import subclasses
from safetrain.runtime.tensors import HALF

_awaiting = WeakIdKeyDictionary()


def widen_before_loading(weights: Iterable[Tensor], widen: Callable[[], None]) -> None:
    """Have a method called before fp32 values are loaded for any of these weights."""
    install()
    _awaiting.update(dict.fromkeys(weights, weakref.WeakMethod(widen)))


@functools.cache
def expect_models() -> None:
    """A model that is guarded only from its first call keeps its dtype, and gets low bits."""
    install()
    subclasses.around_module_loading(_keeping_bits)


def forget(weights: Iterable[Tensor]) -> None:
    for each in weights:
        _awaiting.pop(each, None)


@functools.cache
def install() -> None:
    subclasses.around_module_loading(_widening)
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        _widen(each for group in optimizer.param_groups for each in group["params"])
        load(optimizer, state_dict)

    setattr(Optimizer, "load_state_dict", load_state_dict)  # noqa: B010


@contextlib.contextmanager
def _widening(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
    for name, weight in module.named_parameters(recurse=False):
        if getattr(state_dict.get(prefix + name), "dtype", None) is torch.float32:
            _widen([weight])
    yield
    with subclasses.without_subclasses():
        for name, weight in module.named_parameters(recurse=False):
            saved = state_dict.get(prefix + name)
            if _can_take(weight, saved) and (low := vars(saved).get(bits.LOW)) is not None:
                bits.make_room(weight).copy_(low)  # For an average, whose copy is still plain.


@contextlib.contextmanager
def _keeping_bits(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
    yield
    for name, weight in module.named_parameters(recurse=False):
        saved: Any = state_dict.get(prefix + name)
        if type(weight) is nn.Parameter and _can_take(weight, saved):
            if saved.dtype is torch.float32:
                bits.store(weight, saved.to(weight.device))
            elif bits.LOW not in vars(saved):
                bits.forget_low(weight)


def _can_take(weight: Tensor, saved: Any) -> bool:
    """Whether a weight that has loaded this may keep low bits. A frozen one never grows."""
    is_dense = type(weight) in ORDINARY and weight.layout is torch.strided
    is_trainable = is_dense and weight.dtype is torch.bfloat16 and weight.requires_grad
    return is_trainable and isinstance(saved, Tensor) and saved.shape == weight.shape


def _widen(weights: Iterable[Tensor]) -> None:
    for each in weights:
        reference = _awaiting.get(each)
        if reference and each.requires_grad and each.dtype in HALF and (widen := reference()):
            widen()
