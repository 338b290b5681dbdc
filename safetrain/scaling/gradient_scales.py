"""Which scale each gradient carries, so that none is unscaled twice or applied scaled."""

import functools
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from safetrain.compat.optimizers import multiply_and_check


@dataclass
class _Entry:
    """A gradient that may not carry the current scale."""

    scale: float
    flags: list[Tensor] = field(default_factory=list)  # Kept, as clipping by value hides an inf.
    stepped: bool = False
    spent: bool = False  # Stepped, and the loop has moved on since.
    hook: RemovableHandle | None = None


class GradientScales:
    """A gradient carries the current scale unless it is listed here.

    When a scaled backward pass is about to add to a listed gradient, that gradient is first
    brought to the current scale. The usual loop has cleared its gradients, and pays nothing.
    """

    def __init__(self, scale: float) -> None:
        self.scale = scale
        self._entries: dict[Tensor, _Entry] = {}
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def watch(self, optimizer: Optimizer) -> list[Tensor]:
        """Account for an optimizer from now on. Returns its parameters that have a gradient."""
        self._optimizers.add(optimizer)
        groups = optimizer.param_groups
        return list(dict.fromkeys(p for g in groups for p in g["params"] if p.grad is not None))

    def is_untouched(self, param: Tensor) -> bool:
        """Whether the gradient is as backward left it. A spent one may be overwritten by hand."""
        return param not in self._entries or self._entries[param].spent

    def unscale(self, params: list[Tensor]) -> list[Tensor]:
        """Make gradients true. Returns flags, still on their devices, that tell of overflow."""
        by_scale, flags = defaultdict(list), set()
        for param in params:
            entry = _Entry(self.scale) if self.is_untouched(param) else self._entries[param]
            by_scale[entry.scale].append(param)
            flags.update(entry.flags)
        for scale, group in by_scale.items():
            flags.update(multiply_gradients(group, 1 / scale))
        found = list(flags)
        for param in params:
            self._replace(param, _Entry(1.0, found))
        return found

    def stepped(self, params: list[Tensor], flags: list[Tensor]) -> None:
        """Record that these gradients are true and have been used."""
        for param in params:
            self._replace(param, _Entry(1.0, flags, stepped=True))

    def end_iteration(self, scale: float) -> None:
        """Move to ``scale``. Gradients that are still accumulating keep the one they have."""
        for entry in self._entries.values():
            entry.spent = entry.stepped
        if idle := {param for param, entry in self._entries.items() if entry.spent and entry.hook}:
            for param in idle - self._watched():  # Or a discarded model would stay in memory.
                self._replace(param, None)
        if scale != self.scale:
            for param in self._watched():
                self._entries.setdefault(param, _Entry(self.scale))
            self.scale = scale

    def begin_backward(self) -> None:
        """A scaled backward pass is starting."""
        for param, entry in list(self._entries.items()):
            entry.spent = entry.stepped
            if param.grad is None:
                self._replace(param, None)
            elif entry.hook is None and param.requires_grad:
                entry.hook = param.register_hook(functools.partial(self._catch_up, param))

    def _watched(self) -> set[Tensor]:
        return {param for optimizer in list(self._optimizers) for param in self.watch(optimizer)}

    def _catch_up(self, param: Tensor, _incoming: Tensor) -> None:
        if param.grad is not None:
            param.grad.detach().mul_(self.scale / self._entries[param].scale)
        self._replace(param, None)

    def _replace(self, param: Tensor, entry: _Entry | None) -> None:
        old = self._entries.pop(param, None)
        if old is not None and old.hook is not None:
            old.hook.remove()
        if entry is not None:
            self._entries[param] = entry


@torch.no_grad()
def multiply_gradients(params: list[Tensor], factor: float) -> list[Tensor]:
    """Multiply gradients in place. Returns flags that are nonzero where a result is not finite."""
    groups = defaultdict(list)
    for param in params:
        values = _real_values(param)
        groups[values.device, values.dtype, type(values)].append(values)
    return [_multiply(tensors, factor) for tensors in groups.values()]


def any_set(flags: list[Tensor]) -> bool:
    """Read flags from their devices, in one transfer."""
    return bool(flags) and bool(torch.stack([flag.to(flags[0].device) for flag in flags]).any())


def _multiply(tensors: list[Tensor], factor: float) -> Tensor:
    if tensors[0].dtype is torch.bfloat16:  # The fused kernel has no bf16 form on CUDA.
        return torch.stack([x.mul_(factor).isfinite().all() for x in tensors]).all().logical_not()
    flag = multiply_and_check(tensors, factor)
    # It checks before it multiplies, and a scale below 1 can push a finite value out of range.
    return multiply_and_check(tensors, 1.0) if factor > 1 else flag


def _real_values(param: Tensor) -> Tensor:
    """A dense, real view of a gradient's numbers."""
    values = param.grad
    assert values is not None
    if values.is_sparse:  # Repeated indices add up, and their sum may overflow.
        values = param.grad = values.coalesce()
    if values.is_conj():
        values = param.grad = values.resolve_conj()
    if values.layout is not torch.strided:
        values = values.values()
    return torch.view_as_real(values) if values.is_complex() else values
