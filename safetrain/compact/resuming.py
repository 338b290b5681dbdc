"""Loading a state dict or casting a model, by which torch rounds fp32 values to 16 bits.

Loading may come before the weights get their masters, and before the model is wrapped. So these
hooks are in place from the import on. They leave a plain 16-bit tensor so, and put the rest aside.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safetrain.compact import bits, callers, copies, optimizers, pending
from safetrain.compact.masters import is_compact, is_plain_half
from safetrain.compact.tensors import CopiedTensor
from safetrain.compat import modes, subclasses
from safetrain.compat.modules import own_parameters
from safetrain.runtime.tensors import CASTABLE, HALF
from safetrain.runtime.weak_tables import weak_table

_awaiting = weak_table()
# Set if every model will be guarded. Otherwise one that loads fp32 weights may never need the rest.
expects_models = threading.Event()


def widen_before_loading(weights: Iterable[Tensor], widen: Callable[[], None]) -> None:
    """Have a method called before fp32 values are loaded for any of these weights."""
    _awaiting.update(dict.fromkeys(weights, weakref.WeakMethod(widen)))


def forget(weights: Iterable[Tensor]) -> None:
    for each in weights:
        _awaiting.pop(each, None)


def _install() -> None:
    subclasses.around_module_loading(_loading)
    subclasses.around_module_conversion(_converting)
    load = Optimizer.load_state_dict

    @functools.wraps(load)
    def load_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        _widen(weights)
        optimizers.load_state_dict(load, optimizer, state_dict)
        halves = [each for each in weights if each.requires_grad and is_plain_half(each)]
        # accelerate loads a new optimizer's state too, to move it.
        if expects_models.is_set() and (optimizer.state or any(map(pending.is_awaited, halves))):
            _resume(halves)

    setattr(Optimizer, "load_state_dict", load_state_dict)  # noqa: B010


def _resume(weights: list[Tensor]) -> None:
    """A script may copy or swap the weights that it resumes before it first calls their model."""
    if weights:
        with modes.without_torch_function():
            for each in weights:
                copies.convert(each)
        copies.note_trained(weights)
        copies.adopt_later_ones([])


@contextlib.contextmanager
def _loading(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> Iterator[None]:
    def pairs() -> Iterator[tuple[Tensor, Any]]:
        named = ((prefix + name, x) for name, x in own_parameters(module).items())
        return ((x, state_dict[key]) for key, x in named if x is not None and key in state_dict)

    _widen(weight for weight, saved in pairs() if getattr(saved, "dtype", None) is torch.float32)
    was_half = any(weight.dtype in HALF and weight.requires_grad for weight, _ in pairs())
    yield
    with modes.without_torch_function():
        if was_half and expects_models.is_set():  # `assign=True` may have brought its masters.
            copies.note_trained([x for x, _ in pairs() if x.dtype is torch.float32])
        for weight, saved in pairs():
            if type(weight) is nn.Parameter and _are_alike(weight, saved):
                _keep_the_rest(weight, saved)


@contextlib.contextmanager
def _converting(module: nn.Module) -> Iterator[None]:
    """A trainer of 16-bit models casts them again, as after it has loaded a checkpoint."""
    own = (x for x in own_parameters(module).values() if type(x) is nn.Parameter)
    guarded = (x for x in own if any(id(x) in tree.parameters for tree in list(callers.models)))
    masters = [(x, x.detach()) for x in guarded if x.requires_grad and x.dtype is torch.float32]
    yield
    for weight, master in masters:
        if weight.dtype in HALF and _are_alike(weight, master):
            _put_aside(weight, master)


def _are_alike(weight: Tensor, saved: Any) -> bool:
    if not (type(saved) in (Tensor, nn.Parameter) or is_compact(saved)):
        return False
    are_dense = all(x.layout is torch.strided and not x.is_meta for x in (weight, saved))
    return are_dense and weight.dtype in CASTABLE and saved.shape == weight.shape


def _keep_the_rest(weight: Tensor, saved: Tensor) -> None:
    """It waits on the host. A frozen weight only takes what a file has brought, for an average."""
    pending.forget_loss(weight)
    if weight.dtype is torch.float32:
        return
    high, is_wanted = saved.detach(), weight.requires_grad or isinstance(saved, CopiedTensor)
    if is_wanted and (low := bits.low_of(high)) is not None and high.dtype is weight.dtype:
        pending.leave(weight, pending.saved(high, low.to("cpu", copy=True)))
    elif high.dtype is torch.float32 and weight.requires_grad and expects_models.is_set():
        _put_aside(weight, high)
    elif high.dtype is torch.float32 or bits.low_of(high) is not None:
        pending.note_loss(weight)


def _put_aside(weight: Tensor, master: Tensor) -> None:
    high, low = bits.halves(master, weight.dtype)
    pending.leave(weight, pending.saved(weight.detach().copy_(high), low.cpu()))


def _widen(weights: Iterable[Tensor]) -> None:
    for each in weights:
        reference = _awaiting.get(each)
        if reference and each.requires_grad and each.dtype in HALF and (widen := reference()):
            widen()


_install()
