"""The modules that a precision policy governs, and their names."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from operator import attrgetter, is_
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import modules as private
from safetrain.errors import ConfigError
from safetrain.runtime.tensors import HALF

ROOT = "_root_"  # The name of a lone model, which named_modules() calls "".

Modules = nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module]
# A module's dict of parameters or buffers, a key of it, and the tensor that was there.
Slot = tuple[dict[str, Any], str, Any]

_CPU = torch.device("cpu")
_flat = itertools.chain.from_iterable
_is_cpu = attrgetter("is_cpu")


class ModelTree:
    """A listing of modules, parameters and buffers that is cheap enough to renew for each pass."""

    def __init__(self, modules: Modules) -> None:
        self.roots: MutableMapping[str, nn.Module] = _named_roots(modules)
        self._descendants: list[nn.Module] | None = None
        self._members: _Members | None = None
        self.modules: MutableMapping[str, nn.Module] = {}  # Without DDP's and compile's wrappers.
        self.names: dict[int, str] = {}  # By the id of a module.
        self.parameters: dict[int, nn.Parameter] = {}  # By id.
        self.parameter_slots: list[Slot] = []
        self.buffer_slots: list[Slot] = []
        self.quantised: set[int] = set()  # The ids of such layers' dicts of buffers.
        self.walks: dict[tuple[int, ...], Any] = {}  # What the guard has found behind some modules.
        # By the id of a dict of buffers and a key: its former dtype, and if a weight had that too.
        self._widened: dict[tuple[int, str], tuple[torch.dtype, bool]] = {}
        self.refresh()

    def refresh(self) -> bool:
        """Follow the user's edits. True if modules were added, removed or replaced."""
        if self._members is not None and self._members.are_unchanged(self.all_modules()):
            return False
        changed = self._walk()
        self._members = _Members(self.all_modules())
        return changed

    def hold_roots_weakly(self) -> None:
        """For a tree that its root owns: in a cycle, the weights would wait for the collector."""
        self.roots = weakref.WeakValueDictionary(self.roots)
        self._name_modules()

    def clear(self) -> None:
        """Let go of every module."""
        self.roots.clear()
        self._descendants = self._members = None
        self.refresh()

    def _walk(self) -> bool:
        walked = list(self.roots.values())
        seen = set(map(id, walked))
        self.parameter_slots, self.buffer_slots, self.quantised = [], [], set()
        for module in walked:
            if own := private.own_parameters(module):
                self.parameter_slots += [(own, name, value) for name, value in own.items()]
            if own := private.own_buffers(module):
                self.buffer_slots += [(own, name, value) for name, value in own.items()]
                if any(map(_is_quantised, (*own.values(), *module.parameters(recurse=False)))):
                    self.quantised.add(id(own))
            for child in private.children(module).values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    walked.append(child)
        self.parameters = {
            id(each): each for _, _, each in self.parameter_slots if each is not None
        }
        if self._descendants is not None and _ids(walked) == _ids(self.all_modules()):
            return False
        self._descendants, self.walks = walked[len(self.roots) :], {}
        self._name_modules()
        return True

    def widen_buffers(self) -> None:
        """Keep buffers in fp32, also one that a pass has bound to a 16-bit activation."""
        for index, (owner, name, _) in enumerate(self.buffer_slots):
            if name in owner and (buffer := owner[name]) is not None and buffer.dtype in HALF:
                if id(owner) in self.quantised:  # Its kernel takes scales of one dtype.
                    continue
                if not buffer.requires_grad:
                    self._widened[id(owner), name] = buffer.dtype, self._has_weights(buffer.dtype)
                owner[name] = buffer.float()
                self.buffer_slots[index] = owner, name, owner[name]
                self._members = None

    def narrow_buffers(self) -> None:
        """Undo ``widen_buffers``, except in a model whose 16-bit weights have all become fp32."""
        self.refresh()
        for owner, name, buffer in self.buffer_slots:
            dtype, alike = self._widened.pop((id(owner), name), (None, False))
            if dtype is not None and buffer is not None and (self._has_weights(dtype) or not alike):
                owner[name] = buffer.to(dtype)

    def _has_weights(self, dtype: torch.dtype) -> bool:
        return any(each.dtype is dtype for each in self.parameters.values())

    def all_modules(self) -> list[nn.Module]:
        """Every module, wrappers included."""
        return [*self.roots.values(), *(self._descendants or ())]

    def parameters_by_root(self) -> list[Iterator[nn.Parameter]]:
        return [root.parameters() for root in self.roots.values()]

    def named_parameters(self) -> dict[str, nn.Parameter]:
        """Every parameter once, under its first name."""
        named: dict[int, tuple[str, nn.Parameter]] = {}
        for prefix, module in self.modules.items():
            for name, parameter in module.named_parameters(recurse=False):
                named.setdefault(id(parameter), (_join(prefix, name), parameter))
        return dict(named.values())

    def device(self) -> torch.device:
        """Where the model computes: on an accelerator if any of it is there."""
        buffers = (buffer for _, _, buffer in self.buffer_slots if buffer is not None)
        tensors: Iterable[torch.Tensor] = self.parameters.values() or buffers
        elsewhere = next(itertools.filterfalse(_is_cpu, tensors), None)
        return _CPU if elsewhere is None else elsewhere.device

    def _name_modules(self) -> None:
        self.modules, self.names = type(self.roots)(), {}
        for prefix, root in self.roots.items():
            for name, module in self._descend(prefix, root):
                self.modules[name] = module

    def _descend(self, name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if isinstance(module, nn.DataParallel):
            raise ConfigError(
                "nn.DataParallel runs the model in threads that mixed precision does not reach; "
                "use DistributedDataParallel with torchrun, or pass the inner module"
            )
        wraps = isinstance(module, DistributedDataParallel)
        wraps = wraps or private.is_compiled_wrapper(module)
        if not wraps:
            if id(module) in self.names:
                return
            self.names[id(module)] = name
            yield name, module
        for key, child in module.named_children():
            yield from self._descend(name if wraps else _join(name, key), child)


class _Members:
    """Modules' children, parameters and buffers, to be compared without a Python loop."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._watchable = not any(isinstance(each, torch.jit.ScriptModule) for each in modules)
        if self._watchable:
            self._dicts = list(_flat(map(private.members, map(vars, modules))))
            self._sizes = list(map(len, self._dicts))
            self._filled = list(filter(None, self._dicts))
            self._views = [each.values() for each in self._filled]
            self._names, self._values = list(_flat(self._filled)), list(_flat(self._views))

    def are_unchanged(self, modules: list[nn.Module]) -> bool:
        dicts = _flat(map(private.members, map(vars, modules)))
        return (
            self._watchable
            and all(map(is_, dicts, self._dicts))
            and list(map(len, self._dicts)) == self._sizes
            and list(_flat(self._filled)) == self._names
            and all(map(is_, _flat(self._views), self._values))
        )


def _ids(modules: list[nn.Module]) -> list[int]:
    return list(map(id, modules))


def _is_quantised(tensor: torch.Tensor | None) -> bool:
    """Whether it is a matrix of 8-bit numbers, or of smaller ones packed into integers."""
    if tensor is None or tensor.dtype is torch.bool or nn.parameter.is_lazy(tensor):
        return False
    return tensor.dim() > 1 and (tensor.element_size() == 1 or tensor.dtype is torch.int32)


def _join(prefix: str, name: str) -> str:
    return name if prefix == ROOT else f"{prefix}.{name}"


def _named_roots(modules: Any) -> dict[str, nn.Module]:
    if isinstance(modules, nn.Module):
        return {ROOT: modules}
    named = modules.items() if isinstance(modules, Mapping) else None
    if named is None and isinstance(modules, Iterable):
        named = dict(enumerate(modules)).items()
    roots = {str(key): module for key, module in named or ()}
    others = [value for value in roots.values() if not isinstance(value, nn.Module)]
    if others or not roots:
        found = type(others[0] if others else modules).__name__
        raise ConfigError(f"expected a module, or a list or dict of modules, but got {found}")
    return roots
