"""The modules that a precision policy governs, and their names."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from safetrain.compat import cpython, modes
from safetrain.compat import modules as private
from safetrain.errors import ConfigError
from safetrain.runtime.listing import Listing, Reading
from safetrain.runtime.tensors import HALF

ROOT = "_root_"  # The name of a lone model, which named_modules() calls "".

Modules = nn.Module | Iterable[nn.Module] | Mapping[str, nn.Module]
# A module's dict of parameters or buffers, a key of it, and the tensor that was there.
Slot = tuple[dict[str, Any], str, Any]

_CPU = torch.device("cpu")
_flat = itertools.chain.from_iterable
_is_cpu = attrgetter("is_cpu")
_parameter_facts = attrgetter("dtype", "device", "requires_grad")
_buffer_facts = attrgetter("dtype", "device")
# By the id of a module, the tree that has listed it last.
_trees: weakref.WeakValueDictionary[int, ModelTree] = weakref.WeakValueDictionary()


class ModelTree:
    """A listing of modules, parameters and buffers that is cheap to check before each pass."""

    def __init__(self, modules: Modules) -> None:
        self.roots: MutableMapping[str, nn.Module] = _named_roots(modules)
        self._descendants: list[nn.Module] | None = None
        self._members: dict[int | None, _Members] = {}  # Of the whole, and of parts by id.
        self._identity: tuple[object, ...] = ()  # The modules' ids and classes.
        self.revision = 0  # Goes up with every change that `refresh` notices.
        self.modules: MutableMapping[str, nn.Module] = {}  # Without DDP's and compile's wrappers.
        self.names: dict[int, str] = {}  # By the id of a module.
        self.parameters: dict[int, nn.Parameter] = {}  # By id.
        self._buffer_names: list[tuple[dict[str, Any], str]] = []
        self.quantised: set[int] = set()  # The ids of such layers' dicts of buffers.
        self.walks: dict[tuple[int, ...], Any] = {}  # What the guard has found behind some modules.
        # By the id of a dict of buffers and a key: its former dtype, and if a weight had that too.
        self._widened: dict[tuple[int, str], tuple[torch.dtype, bool]] = {}
        self.refresh()

    def refresh(self, part: nn.Module | None = None) -> bool:
        """Follow the user's edits. True if modules were added, removed, replaced or given a class.

        While a ``part`` is as it was and no module is given a child, the rest is not looked at.
        """
        if part is not None and (own := self._members.get(id(part))) and own.are_unchanged([part]):
            return False
        roots, whole = list(self.roots.values()), self._members.get(None)
        changed = False
        if whole is None or not whole.are_unchanged(roots):
            changed, self.revision = self._walk(), self.revision + 1
            parts = [each for each in self.all_modules() if id(each) in self._members]
            self._members = {id(each): _Members.of(each) for each in parts}
            self._members[None] = _Members(roots, self._descendants or [])
        if part is not None and id(part) in self.names:
            self._members[id(part)] = _Members.of(part)
            _follow_additions()
        return changed

    def expect_a_child(self) -> None:
        self._members, self.revision = {}, self.revision + 1

    @property
    def buffer_slots(self) -> list[Slot]:
        return [(own, name, own[name]) for own, name in self._buffer_names if name in own]

    def hold_roots_weakly(self) -> None:
        """For a tree that its root owns: in a cycle, the weights would wait for the collector."""
        self.roots = weakref.WeakValueDictionary(self.roots)
        self._name_modules()

    def clear(self) -> None:
        """Let go of every module."""
        self.roots.clear()
        self._descendants, self._members = None, {}
        self.refresh()

    def _walk(self) -> bool:
        walked = list(self.roots.values())
        seen = set(map(id, walked))
        parameters: dict[int, nn.Parameter] = {}
        self._buffer_names, self.quantised = [], set()
        for module in walked:
            if own := private.own_parameters(module):
                parameters |= {id(each): each for each in own.values() if each is not None}
            if own := private.own_buffers(module):
                self._buffer_names += [(own, name) for name, _ in own.items()]
                if any(map(_is_quantised, (*own.values(), *module.parameters(recurse=False)))):
                    self.quantised.add(id(own))
            for child in private.children(module).values():
                if child is not None and id(child) not in seen:
                    seen.add(id(child))
                    walked.append(child)
        if list(parameters) != list(self.parameters):
            self.parameters = parameters
        before, self._identity = (
            self._identity,
            (*map(id, walked), *map(id, map(vars, walked)), *map(type, walked)),
        )
        if self._descendants is not None and self._identity == before:
            return False
        self._descendants, self.walks = walked[len(self.roots) :], {}
        self._name_modules()
        _trees.update(dict.fromkeys(self.names, self))
        return True

    def widen_buffers(self) -> None:
        """Keep buffers in fp32, also one that a pass has bound to a 16-bit activation."""
        for owner, name, buffer in self.buffer_slots:
            # A quantised layer's kernel takes scales of one dtype.
            if buffer is not None and buffer.dtype in HALF and id(owner) not in self.quantised:
                if not buffer.requires_grad:
                    self._widened[id(owner), name] = buffer.dtype, self._has_weights(buffer.dtype)
                owner[name] = buffer.float()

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
    """Some modules' classes, children and parameters, and the names and kinds of their buffers.

    It does not hold the ``heads``, one of which may own it, and no buffer, which a call may rebind.
    """

    def __init__(self, heads: list[nn.Module], descendants: list[nn.Module]) -> None:
        modules, self._descendants = heads + descendants, descendants
        self._reading: Reading | None = None
        if not any(isinstance(each, torch.jit.ScriptModule) for each in modules):
            self._dicts = list(_flat(map(private.members, map(vars, modules))))  # For their ids.
            children, parameters, self._buffers = (self._dicts[each::3] for each in range(3))
            self._reading = Listing(children + parameters).read()
            self._parameters = [x for own in parameters for x in own.values() if x is not None]
            self._facts = self._present_facts(modules)

    @classmethod
    def of(cls, module: nn.Module) -> _Members:
        return cls([module], list(module.modules())[1:])

    def are_unchanged(self, heads: list[nn.Module]) -> bool:
        if (before := self._reading) is None or before.listing.changes(before):
            return False
        return self._present_facts(heads + self._descendants) == self._facts

    def _present_facts(self, modules: list[nn.Module]) -> tuple[Any, ...]:
        attributes, filled = list(map(vars, modules)), list(filter(None, self._buffers))
        buffers = list(_flat(map(dict.values, filled)))
        is_tensor = list(map(is_not, buffers, itertools.repeat(None)))
        with modes.without_torch_function():
            return (
                list(map(type, modules)),
                cpython.ids((*attributes, *_flat(map(private.members, attributes)))),
                list(map(type, self._parameters)),
                list(map(_parameter_facts, self._parameters)),
                (list(map(id, filled)), list(_flat(filled)), is_tensor),
                list(map(_buffer_facts, itertools.compress(buffers, is_tensor))),
            )


@functools.cache
def _follow_additions() -> None:
    def note(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        tree = None if torch.compiler.is_dynamo_compiling() else _trees.get(id(parent))
        if tree is not None and id(parent) in tree.names:
            tree.expect_a_child()

    register_module_module_registration_hook(note)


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
