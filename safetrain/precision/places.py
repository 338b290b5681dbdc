"""Places that can run in fp32, the patterns that name them, and what makes them do so.

A place is one module's own code, without its children's, or the code outside every module.
"""

from __future__ import annotations

import difflib
import inspect
import threading
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.errors import ConfigError
from safetrain.precision import torch_private
from safetrain.precision.casting import HALF, Function, map_tuples, widen
from safetrain.precision.mode import Setup
from safetrain.precision.scope import in_fp32, scope
from safetrain.precision.tree import ROOT, ModelTree

LOSS = "_loss_"  # The place of code outside every module.
OWN = ":self"  # After a name: that module without its children.


def all_places(tree: ModelTree) -> list[str]:
    return [*tree.modules, LOSS]


def pattern_for(tree: ModelTree, place: str) -> str:
    """The ``fp32_modules`` entry that names this place and no other."""
    has_children = place in tree.modules and any(True for _ in tree.modules[place].children())
    return place + OWN if has_children else place


def resolve(tree: ModelTree, pattern: str) -> set[str]:
    """The places that an ``fp32_modules`` entry names."""
    glob = pattern.removesuffix(OWN) or ROOT
    places = {LOSS} if fnmatchcase(LOSS, glob) else set()
    exact = glob in tree.modules
    for name, module in tree.modules.items():
        classes = (base.__name__ for base in type(module).__mro__)
        if name == glob or (not exact and (fnmatchcase(name, glob) or glob in classes)):
            members = [module] if pattern.endswith(OWN) else module.modules()
            places.update(tree.names[id(each)] for each in members if id(each) in tree.names)
    return places


def require_matches(tree: ModelTree, patterns: Iterable[str], source: str) -> None:
    for pattern in patterns:
        if not resolve(tree, pattern):
            names = [
                *all_places(tree),
                *{type(module).__name__ for module in tree.modules.values()},
            ]
            close = difflib.get_close_matches(pattern, names, n=3) or names[:6]
            raise ConfigError(
                f"{source} has {pattern!r}, which matches no module name or class; "
                f"the model has, for example, {', '.join(close)}"
            )


class Placement:
    """A set of fp32 places, and the wrappers that switch scope on the way into and out of them."""

    def __init__(self, tree: ModelTree, setup: Setup, places: Iterable[str]) -> None:
        self.places = frozenset(places)
        self.starts_in_fp32 = LOSS in self.places
        promoted = {name: module for name, module in tree.modules.items() if name in self.places}
        # Whatever an fp32 place calls needs a wrapper too, to return to 16 bits.
        calls_out = self.starts_in_fp32 or any(map(torch_private.children, promoted.values()))
        self.wrappers = [
            ScopedForward(module, setup, fp32=name in promoted)
            for name, module in tree.modules.items()
            if calls_out or name in promoted or _has_autocast_decorator(module)
        ]
        self.fp32_parameters = _parameter_ids(promoted.values())
        if promoted:  # A tied weight is promoted only when all of its owners are.
            others = (module for name, module in tree.modules.items() if name not in promoted)
            self.fp32_parameters -= _parameter_ids(others)
        self._users = 0
        self._lock = threading.Lock()

    @classmethod
    def by_scope_alone(cls, tree: ModelTree, setup: Setup) -> Placement:
        """Everything in fp32, because the pass starts so and nothing switches back."""
        placement = cls(tree, setup, ())
        placement.starts_in_fp32 = True
        decorated = (wrapper.module for wrapper in placement.wrappers)
        placement.wrappers = [ScopedForward(module, setup, fp32=True) for module in decorated]
        return placement

    def install(self) -> None:
        """The wrappers are on the model only while a pass runs, so that it stays ordinary."""
        self._count_user(+1)

    def remove(self) -> None:
        self._count_user(-1)

    def _count_user(self, change: int) -> None:
        with self._lock:
            was_used = self._users > 0
            self._users += change
            if was_used != (self._users > 0):
                for wrapper in self.wrappers:
                    wrapper.remove() if was_used else wrapper.install()


def _has_autocast_decorator(module: nn.Module) -> bool:
    forward = inspect.getattr_static(module, "forward", None)
    while isinstance(forward, ScopedForward):  # A pass is running.
        forward = forward.__wrapped__
    return torch_private.without_autocast_decorator(forward) is not forward


def _parameter_ids(modules: Iterable[nn.Module]) -> frozenset[int]:
    return frozenset(id(each) for module in modules for each in module.parameters(recurse=False))


class ScopedForward:
    """Stands in for one module's ``forward`` and runs it in a 16-bit or an fp32 scope."""

    def __init__(self, module: nn.Module, setup: Setup, *, fp32: bool) -> None:
        self.module, self.setup, self.fp32 = module, setup, fp32
        # No mode reaches into TorchScript, where only the flag decides.
        self.enabled = not (fp32 and isinstance(module, torch.jit.ScriptModule))
        self.inner: Function = _absent
        self._replaced: Function | None = None

    def install(self) -> None:
        self._replaced = vars(self.module).get("forward")
        self.inner = getattr(self.module, "forward", _absent)
        self.__wrapped__ = self.inner  # Libraries read forward's signature.
        while isinstance(self.inner, ScopedForward) and self.inner.setup is self.setup:
            self.inner = self.inner.inner  # A later placement overrules an earlier one.
        # The decorator would overwrite the scope, and the table does its job.
        self.inner = torch_private.without_autocast_decorator(self.inner, self.setup.device)
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        if self._replaced is None:
            vars(self.module).pop("forward", None)
        else:
            vars(self.module)["forward"] = self._replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle taken during a pass gets the module's own method."""
        return getattr, (self.module, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        device, dtype = self.setup.device, self.setup.dtype
        if not torch.is_autocast_enabled(device) or not (self.fp32 or in_fp32()):
            return self.inner(*args, **kwargs)
        if not self.fp32:
            with scope(device, dtype):
                result = self.inner(*args, **kwargs)
            return map_tuples(widen, result)
        # An in-place operator cannot widen its target, so the place's inputs arrive widened.
        inputs = _WidenedInputs()
        args = map_tuples(inputs.widen, args)
        kwargs = {name: map_tuples(inputs.widen, value) for name, value in kwargs.items()}
        with scope(device, dtype, enabled=self.enabled, fp32=True):
            result = self.inner(*args, **kwargs)
        inputs.write_back()
        return result


def _absent(*args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError("this module has no forward method")


class _WidenedInputs:
    """fp32 copies of a call's 16-bit inputs. What is written to a copy reaches its original."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def widen(self, tensor: Tensor) -> Tensor:
        if tensor.dtype not in HALF:
            return tensor
        for original, copy in self.pairs:
            if original is tensor:  # Attention layers ask whether `query is key`.
                return copy
        if not torch.compiler.is_dynamo_compiling() and torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # Only an ordinary tensor counts its writes.
                self.pairs.append((tensor, tensor.detach().float()))
        else:
            self.pairs.append((tensor, tensor.float()))
        return self.pairs[-1][1]

    def write_back(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            for original, copy in self.pairs:
                if torch_private.version(copy):
                    original.copy_(copy)
