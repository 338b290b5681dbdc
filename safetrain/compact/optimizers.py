"""Has any optimizer's ``step`` update the masters, and its state dict carry their low bits.

Adam has a kernel. An optimizer that is known to treat each parameter by itself is stepped on a few
fp32 masters at a time. Any other runs once, on tensors that work as fp32 ones in each operator.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from safetrain.compact import adam, bits, gradients, kernels, pending, rounding
from safetrain.compact.masters import is_compact, is_plain_half, is_rounded
from safetrain.compact.posing import own_kernels, posing_as_fp32
from safetrain.compact.tensors import ORDINARY, CompactParameter
from safetrain.compat import autograd, compiler, modes, subclasses
from safetrain.errors import ConfigError
from safetrain.runtime.tensors import HALF, Function, tensors_in
from safetrain.runtime.weak_tables import weak_table

# By the name of the code of their `step`, which a subclass inherits unless it has its own.
_ADAMS = ("torch.optim.adam.Adam.step", "safetrain.scaling.adam.Adam.step")
_SEPARABLE = ("torch.optim.", "safetrain.scaling.", "torchao.optim.adam.")
# A chunk's masters and wide gradients take 8 bytes an element, so a quarter of a byte a weight.
_CHUNK_SHARE = 1 / 32

_running: ContextVar[Optimizer | None] = ContextVar("running", default=None)
_served: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_proven: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # To write through torch's operators.
# Until its next step: the fp32 state that an optimizer has loaded for plain 16-bit weights.
_unrounded: weakref.WeakKeyDictionary[Optimizer, dict[tuple[int, str], Tensor]]
_unrounded = weakref.WeakKeyDictionary()
_narrow_by_choice = weak_table()  # State that an optimizer has loaded in 16 bits for fp32 weights.
# What makes parameters compact ahead of their model's first call, if every model is going to be.
adopters: list[Callable[[Iterable[Tensor]], None]] = []


@functools.cache
def install() -> None:
    register_optimizer_step_pre_hook(_before_step)
    method = Optimizer.state_dict

    @functools.wraps(method)
    def state_dict(optimizer: Optimizer) -> dict[str, Any]:
        return _with_low_bits(optimizer, method(optimizer))

    setattr(Optimizer, "state_dict", state_dict)  # noqa: B010


def require_servable(optimizer: Optimizer) -> None:
    if isinstance(optimizer, torch.optim.LBFGS) or optimizer.defaults.get("line_search_fn"):
        reason = "compares losses more finely than 16-bit weights allow"
    elif optimizer.defaults.get("differentiable"):
        reason = "is differentiable, and the low bits of compact weights are not"
    elif not subclasses.intercept_step(type(optimizer), _step):
        reason = "has a step that does not run torch's optimizer hooks"
    else:
        return
    raise ConfigError(f'{type(optimizer).__name__} {reason}; use another, or weights="fp32"')


def widen_state(parameters: Iterable[Tensor], optimizer: Optimizer) -> None:
    """State that was made or loaded for 16-bit weights."""
    unrounded = _unrounded.get(optimizer, {})
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, Tensor) and value.dtype in HALF and value not in _narrow_by_choice:
                state[name] = unrounded.pop((id(parameter), name), value).to(value.device).float()


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _name(step: Function) -> str:
    return f"{step.__module__}.{getattr(step, '__qualname__', '')}"


# ---- Stepping


@compiler.never_compile_alone
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A closure may be about to call the model for the first time, and make it compact."""
    if torch.compiler.is_dynamo_compiling():
        compiler.break_graph()
    if _has_compact(optimizer):
        require_servable(optimizer)
    elif adopters:
        subclasses.intercept_step(type(optimizer), _step)


def _step(step: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        compiler.break_graph()
    if _running.get() is optimizer:  # A subclass is calling its parent's.
        return step(optimizer, *args, **kwargs)
    if (has_compact := _has_compact(optimizer)) != (optimizer in _served):
        (_served.add if has_compact else _served.discard)(optimizer)
        if not (has_compact and _name(step) in _ADAMS):
            wide = (p for p in _parameters(optimizer) if is_compact(p) or p.dtype not in HALF)
            widen_state(wide, optimizer)
            adam.hand_back(optimizer)
    if not (optimizer in _served or (adopters and (args or kwargs))):
        return step(optimizer, *args, **kwargs)
    return compiler.outside_compiler(_served_step, step, optimizer, args, kwargs)


compiler.never_compile_alone(_step, callees=False)


@compiler.never_compile_alone
def _has_compact(optimizer: Optimizer) -> bool:
    """It may be used inside a pass, as in an autocast block."""
    parameters = _parameters(optimizer)
    for each in filter(is_rounded, parameters):
        rounding.expose(each)
    return CompactParameter in map(type, parameters)


def _served_step(resume: Any, step: Function, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    token = _running.set(optimizer)
    try:
        serve = _separately if _name(step).startswith(_SEPARABLE) else _as_a_whole
        result = serve(step, optimizer, *args, **kwargs)
    finally:
        _running.reset(token)
    with modes.without_torch_function():
        for weight in filter(is_compact, _parameters(optimizer)):
            pending.forget(weight)
            if weight.grad is not None:  # One that is zeroed in place starts its next sum anew.
                gradients.forget(weight.grad)
    return result


def _separately(step: Function, optimizer: Optimizer, closure: Any = None) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    with modes.without_torch_function():
        limit = _CHUNK_SHARE * sum(map(Tensor.numel, _parameters(optimizer)))
    for group in optimizer.param_groups:
        has_kernel = _name(step) in _ADAMS and adam.can_update(group)
        with modes.without_torch_function(), modes.without_autocast(), torch.no_grad():
            suited, compact, others = list[Tensor](), list[Tensor](), list[Tensor]()
            for each in (each for each in group["params"] if each.grad is not None):
                if not is_compact(each):
                    others.append(each)
                else:
                    (suited if has_kernel and adam.suits(each) else compact).append(each)
            adam.step(optimizer, group, suited)
        for chunk in kernels.chunks(compact, Tensor.numel, limit):
            _step_masters(step, optimizer, group, chunk)
        if others:
            widen_state((each for each in others if each.dtype is torch.float32), optimizer)
            with _holding_only(optimizer, group, others):
                step(optimizer)
    return loss


def _step_masters(
    step: Function, optimizer: Optimizer, group: dict[str, Any], weights: list[Any]
) -> None:
    """Each weight lends its state to an fp32 parameter, which the optimizer updates."""
    widen_state(weights, optimizer)
    with modes.without_torch_function(), torch.no_grad():
        masters = [nn.Parameter(bits.master(each)) for each in weights]
        for weight, master in zip(weights, masters, strict=True):
            master.grad = weight.grad.float()
            if weight in optimizer.state:
                optimizer.state[master] = optimizer.state[weight]
    try:
        with _holding_only(optimizer, group, masters):
            step(optimizer)
    finally:
        states = [optimizer.state.pop(master, None) for master in masters]
    with modes.without_torch_function(), torch.no_grad():
        for weight, master, state in zip(weights, masters, states, strict=True):
            bits.store(weight, master)
            if state is not None:
                optimizer.state[weight] = state


@contextlib.contextmanager
def _holding_only(optimizer: Optimizer, group: dict[str, Any], weights: Any) -> Iterator[None]:
    groups, optimizer.param_groups = optimizer.param_groups, [{**group, "params": weights}]
    try:
        yield
    finally:
        optimizer.param_groups = groups


def _as_a_whole(step: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """It may count its steps or take a norm over all gradients, so it is called only once."""
    name, weights = type(optimizer).__name__, list(filter(is_compact, _parameters(optimizer)))
    args = tuple(map(_unposed, args))
    kwargs = {key: _unposed(value) for key, value in kwargs.items()}
    before = [] if optimizer in _proven else list(map(_fingerprint, weights))
    with posing_as_fp32(name):
        result = step(optimizer, *args, **kwargs)
    for (high, low), weight in zip(before, weights, strict=False):
        now_high, now_low = _fingerprint(weight)
        if now_high != high and now_low == low:
            raise own_kernels(name)
        if now_low != low:
            _proven.add(optimizer)
    return result


def _unposed(value: Any) -> Any:
    """A closure runs the model, which has to see its weights as they are."""
    return posing_as_fp32(None)(value) if callable(value) else value


def _fingerprint(weight: Tensor) -> tuple[int, int]:
    """Of the high half's values, and of the writes to the low bits."""
    with modes.without_torch_function():
        saved = pending.saved(weight)
        return int(saved["checksum"]), autograd.version(saved["bits"])


# ---- State dicts


def _by_key(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    keys = (key for group in state_dict.get("param_groups", ()) for key in group["params"])
    return zip(keys, _parameters(optimizer), strict=False)


def _with_low_bits(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """The low bits are an entry beside ``state``, which an optimizer of plain weights ignores."""
    if _has_compact(optimizer):
        with modes.without_torch_function():
            weights = ((key, p) for key, p in _by_key(optimizer, state_dict) if is_compact(p))
            with_bits = ((key, p) for key, p in weights if bits.low_of(p) is not None)
            state_dict[bits.LOW] = {key: pending.saved(weight) for key, weight in with_bits}
    return state_dict


def load_state_dict(method: Function, optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """torch casts the state to each weight's dtype, which is right only for Adam's kernel."""
    is_adam = _name(inspect.unwrap(type(optimizer).step)) in _ADAMS
    poses = _has_compact(optimizer)
    poses = poses and not (is_adam and all(map(adam.can_update, optimizer.param_groups)))
    with posing_as_fp32(type(optimizer).__name__ if poses else None):
        method(optimizer, state_dict)
    saved, unrounded = state_dict.get(bits.LOW, {}), {}
    with modes.without_torch_function():
        for key, weight in _by_key(optimizer, state_dict):
            if key in saved and type(weight) in ORDINARY:
                _load_low_bits(weight, saved[key])
            if weight.dtype not in HALF or (poses and is_compact(weight)):
                loaded = tensors_in(optimizer.state.get(weight, {}))
                _narrow_by_choice.update({x: None for x in loaded if x.dtype in HALF})
            is_rounding = weight.dtype in HALF and type(weight) is not CompactParameter
            state = state_dict.get("state", {}).get(key, {}) if is_rounding else {}
            for name, value in state.items():
                if type(value) is Tensor and value.dtype is torch.float32 and name != "step":
                    unrounded[id(weight), name] = value.cpu()
    _unrounded[optimizer] = unrounded
    if unrounded:
        _forget_after_steps()


def _load_low_bits(weight: Tensor, saved: dict[str, Tensor]) -> None:
    if is_plain_half(weight):  # It may never be wrapped.
        pending.leave(weight, {name: each.cpu() for name, each in saved.items()})
    else:
        pending.leave(weight, saved)
        pending.claim(weight)


@functools.cache
def _forget_after_steps() -> None:
    register_optimizer_step_post_hook(_forget_unrounded)


@compiler.never_compile_alone
def _forget_unrounded(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    _unrounded.pop(optimizer, None)
