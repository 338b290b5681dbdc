"""Keeps an audit's passes within the memory that training has already needed.

This is activation checkpointing, by operator. A pass that would not fit is cut into segments of
torch calls. Each but the last frees what it has saved, and makes its calls again when backward
arrives. None of the model's own code is repeated, so its caches, counters and hooks are left alone.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from safetrain.compat import autograd, modes
from safetrain.guard.passes import Batch
from safetrain.guard.results import Failure, PassResult
from safetrain.guard.tally import Tally
from safetrain.precision import operators
from safetrain.precision.mode import Observer, PrecisionMode, Proceed
from safetrain.precision.plan import Plan
from safetrain.precision.scope import call_in_scope, table
from safetrain.runtime.tensors import Args, Function, Kwargs, map_call, tensors_in

# Classes of the table whose calls are made only once. Those inside an attention layer are repeated.
_ONCE = {"attention_layer", "flex", "collective", "grad", "backward", "tensor_backward", "hooking"}
_OPERAND = torch.empty(0, device="cpu")  # Takes each tensor's place in a call's arguments.
_peaks: dict[torch.device, tuple[int, int]] = {}  # After the latest audit, and without audits.


@contextlib.contextmanager
def training_peak(device: torch.device) -> Iterator[int]:
    """For an audit: the most memory that anything else has needed, or 0 if that is not known."""
    peak = _statistic("max_memory_allocated", device)
    after_audit, before_audit = _peaks.get(device, (None, 0))
    peak = before_audit if peak == after_audit else peak
    yield peak
    _peaks[device] = _statistic("max_memory_allocated", device), peak


def trial(batch: Batch, budget: int, plan: Plan, *more: Observer, **options: Any) -> PassResult:
    """``Batch.trial`` in about ``budget`` bytes of the device. With 0, in as few as it can."""
    if applies_to(batch):
        with contextlib.closing(_Recomputation(batch.engine.device, budget)) as first:
            result = batch.trial(plan, first, *more, **options)
        if result.failure is not Failure.ERROR or not first.has_freed:
            return result
    return batch.trial(plan, *more, **options)


def applies_to(batch: Batch) -> bool:
    """FSDP frees the weights that a repeated call would read."""
    return batch.engine.device.type not in ("cpu", "meta") and not batch.parallel.sharded


def counted(batch: Batch) -> Tally:
    """The arithmetic of an eager forward pass, which saves nothing unless it differentiates."""

    def refuse(_: None) -> Tensor:
        raise RuntimeError("this pass has saved nothing")

    with saved_tensors_hooks(lambda _: None, refuse):
        result = batch.trial(batch.engine.plan, tally := Tally(), backward=False)
    if result.failure is Failure.ERROR:
        trial(batch, 0, batch.engine.plan, tally := Tally(), backward=False)
    return tally


def _statistic(name: str, device: torch.device) -> int:
    try:
        return int(getattr(torch.get_device_module(device), name)(device))
    except (AttributeError, RuntimeError):  # A plugged-in allocator keeps none.
        return 0


class _Recomputation(Observer):
    """It has to be a pass's first observer, so that the others see each repeated call too."""

    def __init__(self, device: torch.device, budget: int) -> None:
        self._device, self._budget, self.has_freed = device, budget, False

    def on_start(self) -> None:
        allocated = _statistic("memory_allocated", self._device)
        # The other half is for the tensors that backward itself makes.
        self._room, self._kept = (self._budget - allocated) / 2, 0
        self._inputs: weakref.WeakKeyDictionary[Any, weakref.WeakSet[_Value]]  # By storage.
        self._inputs = weakref.WeakKeyDictionary()
        self._written: list[Tensor] = []  # By the running call.
        self._segment = _Segment()

    def close(self) -> None:
        """The last segment's calls refer to the mode, which refers to this."""
        self._segment, self._written = _Segment(), []

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        operands: list[Any] = []
        template = map_call(lambda each: operands.append(each) or _OPERAND, args, kwargs)  # type: ignore[func-returns-value]
        written: list[Tensor] = []
        self._written = written
        if mode.in_backward() or not self._can_repeat(func, operands, kwargs):
            return proceed(func, args, kwargs)
        if not mode.fp32 and operators.classes().get(func) == "sigmoid":
            return proceed(func, args, kwargs)  # A later call may round what it has saved.
        known = {id(each): self._segment.value_of(each) for each in operands}
        device = operands[0].device
        settings = mode.fp32, torch.is_autocast_enabled(mode.device), device, _random_state(device)
        saved: list[weakref.ref[_Saved]] = []
        with saved_tensors_hooks(functools.partial(_Saved, saved), _Saved.unpack):
            result = proceed(func, args, kwargs)
        results, own = list(tensors_in(result)), {k for k, v in known.items() if v and v.is_own}
        others = [each for each in operands if id(each) not in own and _is_plain(each)]
        foreign = [each.untyped_storage() for each in others]
        edits_others = any(not _is_statistic(x) and x.untyped_storage() in foreign for x in written)
        is_in_graph = any(each.requires_grad for each in results) and all(map(_is_plain, results))
        if is_in_graph and not edits_others:
            values = [known[id(each)] or self._input(each) for each in operands]
            made = [
                self._segment.remember(x, _Value(x, is_own=x.untyped_storage() not in foreign))
                for x in results
            ]
            self._segment.add(_Call(mode, proceed, func, template, *settings, values, made), saved)
            # With no room, segments grow as their inputs add up: with the root of the depth.
            if self._segment.bytes > max(self._room - self._kept, self._kept / 2):
                self._segment.free()
                self._segment, self.has_freed = _Segment(), True
        written.clear()
        return result

    def before_write(self, target: Tensor) -> None:
        if _is_plain(target):
            self._written.append(target)
            self._segment.forget(target)
            for value in self._inputs.pop(target.untyped_storage(), ()):
                value.keep(value.read().detach().clone())

    def _can_repeat(self, func: Function, operands: list[Tensor], kwargs: Kwargs) -> bool:
        if not (torch.is_grad_enabled() and any(each.requires_grad for each in operands)):
            return False
        if autograd.saved_tensors_are_hooked() or modes.function_transforms_active():
            return False  # As inside a checkpoint of the model's own.
        is_attribute = getattr(func, "__name__", "") == "__get__"
        if is_attribute or operators.classes().get(func) in _ONCE or kwargs.get("generator"):
            return False
        is_readable = all(_is_plain(each) or isinstance(each, nn.Parameter) for each in operands)
        return is_readable and operands[0].device.type == self._device.type

    def _input(self, tensor: Tensor) -> _Value:
        """A tensor from outside the segment, which has to stay in memory."""
        if (value := self._segment.value_of(tensor)) is not None:
            return value
        value = _Value(tensor, is_own=False)
        value.keep(tensor if isinstance(tensor, nn.Parameter) else tensor.detach())
        if not _is_plain(tensor):
            return value
        if (storage := tensor.untyped_storage()) not in self._inputs:
            self._inputs[storage] = weakref.WeakSet()
            self._kept += _activation_bytes(tensor)
        self._inputs[storage].add(value)
        return self._segment.remember(tensor, value)


class _Value:
    """Stands for a tensor in a segment's calls. If it ``is_own``, they make its memory anew."""

    def __init__(self, like: Tensor, *, is_own: bool) -> None:
        self.is_own, self._requires_grad = is_own, like.requires_grad

    def keep(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, autograd.version(tensor)

    def read(self) -> Tensor:
        if autograd.version(self._tensor) != self._version:
            raise RuntimeError("a kernel has edited a tensor that was kept for recomputation")
        if isinstance(self._tensor, nn.Parameter):
            return self._tensor
        tensor = self._tensor.detach().requires_grad_(self._requires_grad)
        return tensor.clone() if _is_statistic(tensor) else tensor


class _Saved:
    """A tensor that autograd has saved. Once it is freed, ``segment`` can make it again."""

    def __init__(self, listed: list[weakref.ref[_Saved]], tensor: Tensor) -> None:
        with modes.without_torch_function():
            self.tensor: Tensor | None = tensor.detach()
            self.kind, self.bytes = (tensor.shape, tensor.dtype), _activation_bytes(tensor)
        self.segment: _Segment | None = None
        listed.append(weakref.ref(self))

    def unpack(self) -> Tensor:
        if self.tensor is None and self.segment is not None:
            self.segment.repeat()
        assert self.tensor is not None
        return self.tensor


class _Call(NamedTuple):
    mode: PrecisionMode
    proceed: Proceed
    func: Function
    template: tuple[Args, Kwargs]
    fp32: bool
    is_table_on: bool
    device: torch.device
    random_state: tuple[Tensor, Tensor]
    operands: list[_Value]
    results: list[_Value]

    def repeat(self, tensors: dict[_Value, Tensor]) -> list[Tensor]:
        """Returns what it saves. It takes operands from ``tensors``, and adds its results."""
        tensors.update({each: each.read() for each in self.operands if each not in tensors})
        operands = map(tensors.__getitem__, self.operands)
        saved: list[Tensor] = []
        call = self.func, *map_call(lambda _: next(operands), *self.template)
        present = _random_state(self.device)
        _set_random_state(self.random_state, self.device)
        with (
            torch.enable_grad(),
            table(self.mode, on=self.is_table_on),
            saved_tensors_hooks(lambda each: saved.append(each.detach()), lambda _: _OPERAND),
        ):
            result = call_in_scope(self.mode, self.fp32, self.proceed, call, {})
        _set_random_state(present, self.device)
        tensors.update(zip(self.results, tensors_in(result), strict=True))
        return [saved.pop(0) for _ in range(len(saved))]  # The new graph holds that list.


class _Segment:
    def __init__(self) -> None:
        self._calls: list[tuple[_Call, list[weakref.ref[_Saved]]]] = []
        self._values: weakref.WeakKeyDictionary[Any, dict[Any, _Value]]  # By storage and view.
        self._values = weakref.WeakKeyDictionary()
        self._counted: set[int] = set()  # Storages.
        self.bytes = 0  # Of the activations that it has saved.

    def value_of(self, tensor: Tensor) -> _Value | None:
        views = self._values.get(tensor.untyped_storage()) if _is_plain(tensor) else None
        return views.get(_view(tensor)) if views else None

    def remember(self, tensor: Tensor, value: _Value) -> _Value:
        self._values.setdefault(tensor.untyped_storage(), {})[_view(tensor)] = value
        return value

    def forget(self, tensor: Tensor) -> None:
        self._values.pop(tensor.untyped_storage(), None)

    def add(self, call: _Call, saved: list[weakref.ref[_Saved]]) -> None:
        self._calls.append((call, saved))
        for each in filter(None, (reference() for reference in saved)):
            if each.bytes and (storage := autograd.storage_id(each.unpack())) not in self._counted:
                self._counted.add(storage)
                self.bytes += each.bytes

    def free(self) -> None:
        for each in filter(None, (reference() for _, saved in self._calls for reference in saved)):
            each.tensor, each.segment = None, self

    def repeat(self) -> None:
        mode = self._calls[0][0].mode
        # It edits only tensors of its own, which no snapshot has to save.
        watchers, mode.hooks["before_write"] = mode.hooks["before_write"], []
        stack = modes.stack()
        try:
            modes.set_stack([])  # As while a mode handles a call.
            self._refill()
        finally:
            modes.set_stack(stack)
            mode.hooks["before_write"] = watchers

    def _refill(self) -> None:
        tensors: dict[_Value, Tensor] = {}
        last_uses = {each: call for call, _ in self._calls for each in call.operands + call.results}
        for call, saved in self._calls:
            for reference, tensor in zip(saved, call.repeat(tensors), strict=True):
                if (each := reference()) is not None:
                    if each.kind != (tensor.shape, tensor.dtype):
                        raise RuntimeError("a repeated call has saved another kind of tensor")
                    each.tensor, each.segment = tensor, None
            for value in call.operands + call.results:
                if last_uses[value] is call:
                    tensors.pop(value, None)


def _random_state(device: torch.device) -> tuple[Tensor, Tensor]:
    """The host's too, from which some kernels are seeded."""
    return torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)


def _set_random_state(state: tuple[Tensor, Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0])
    torch.get_device_module(device).set_rng_state(state[1], device)


def _view(tensor: Tensor) -> tuple[Any, ...]:
    """All that tells a tensor from others in its storage, and from itself before an edit."""
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj()
    return *geometry, type(tensor), tensor.dtype, tensor.requires_grad, autograd.version(tensor)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and type(tensor) in (Tensor, nn.Parameter)


def _is_statistic(tensor: Tensor) -> bool:
    """As a batch norm's. A repeated call is given a copy, and so may update it again."""
    return tensor.ndim <= 1 and not tensor.requires_grad


def _activation_bytes(tensor: Tensor) -> int:
    is_weight = isinstance(autograd.base(tensor), nn.Parameter)
    return tensor.untyped_storage().nbytes() if _is_plain(tensor) and not is_weight else 0
