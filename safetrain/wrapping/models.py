"""``wrap``, ``unwrap`` and ``guard_of``: the stand-in for ``forward`` that each module gets."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import get_worker_info

from safetrain.compat import compiler, modes
from safetrain.compat import modules as private
from safetrain.errors import ConfigError
from safetrain.guard.controls import Controls
from safetrain.precision import plan
from safetrain.precision.mode import active_mode
from safetrain.precision.policy import Policy, chosen_policy
from safetrain.precision.scope import of_a_shallow_copy, reduced_to_plain
from safetrain.runtime.tensors import Args, Function, Kwargs
from safetrain.wrapping import autocasts
from safetrain.wrapping.wrapper import Wrapper

Model = TypeVar("Model", bound=nn.Module)
# What tracers and libraries read from a method.
_DESCRIPTIONS = {"__code__", "__defaults__", "__kwdefaults__", "__name__", "__qualname__"}
_KEY = "safetrain_promoted"


class Settings(NamedTuple):
    policy: Policy
    follows_autocast: bool
    is_explicit: bool = True  # If not, the program knows nothing of it, and its copies are plain.


def settings_of(policy: Policy | None, fields: dict[str, Any]) -> Settings:
    return Settings(chosen_policy(policy, fields), policy is None and "dtype" not in fields)


def wrap(model: Model, policy: Policy | None = None, **policy_fields: Any) -> Model:
    """Make a model compute in 16 bits, in any loop, and return the same object.

    It takes and returns fp32, and ``.grad`` gets true gradients. Each call, and its backward pass,
    is checked, repaired and replayed. Keyword arguments override the fields of ``policy``.
    """
    if not isinstance(model, nn.Module):
        raise ConfigError(f"wrap() takes one nn.Module, but got {type(model).__name__}")
    settings = settings_of(policy, policy_fields)
    stand_in = stand_in_of(_inner(model))
    wrapper = stand_in and stand_in.wrapper
    if stand_in is None or wrapper is None or not stand_in.settings.is_explicit:
        adopt(model, settings)
    elif stand_in.settings != settings:
        what = "model" if _inner(wrapper.root) is _inner(model) else "model that it is a part of"
        raise ConfigError(f"the {what} is wrapped with other settings; call unwrap() on that first")
    return model


def unwrap(model: Model) -> Model:
    """Make a wrapped model, and any wrapped part of it, plain fp32 again."""
    stand_in = stand_in_of(_inner(model))
    if stand_in and stand_in.wrapper and _inner(stand_in.wrapper.root) not in model.modules():
        raise ConfigError("this is a part of a wrapped model; call unwrap() on the whole of it")
    for module in model.modules():
        if stand_in := stand_in_of(module):
            stand_in.remove()
    return model


def guard_of(model: nn.Module) -> Controls:
    """A wrapped model's ``summary()``, ``promoted``, ``events`` and ``state_dict()``."""
    for module in model.modules() if isinstance(model, nn.Module) else ():
        if stand_in := stand_in_of(module):
            return stand_in.bound().controls
    raise ConfigError(f"this {type(model).__name__} is not wrapped; call safetrain.wrap(model)")


def adopt(model: nn.Module, settings: Settings) -> Wrapper:
    """Wrap a model. A part that is wrapped by itself is taken over, with its promotions."""
    _hide_from_torchscript()
    members = set(model.modules())
    found = [each for each in map(stand_in_of, model.modules()) if each is not None]
    taken = [each for each in found if each.wrapper is None or each.wrapper.root in members]
    promoted = [each.module for each in taken if each.is_promoted()]

    def cover(wrapper: Wrapper) -> None:
        for module in wrapper.engine.tree.all_modules():
            if stand_in_of(module) is None and not isinstance(module, DistributedDataParallel):
                StandIn(module, settings, wrapper)

    wrapper = Wrapper(model, settings.policy, cover, follows_autocast=settings.follows_autocast)
    for each in taken:
        each.settings, each.wrapper = settings, wrapper
    tree = wrapper.engine.tree
    wrapper.engine.promote(plan.pattern_for(tree, tree.names[id(each)]) for each in promoted)
    if settings.is_explicit and not isinstance(root := _inner(model), torch.jit.ScriptModule):
        _remove_state_hooks(root)
        root.register_state_dict_post_hook(_save_promotions)
        root.register_load_state_dict_pre_hook(_load_promotions)
    return wrapper


class StandIn:
    """Takes the place of a module's ``forward``. A copy's has no wrapper until it is first used."""

    def __init__(self, module: nn.Module, settings: Settings, wrapper: Wrapper) -> None:
        if is_shallow_copy(module):
            del vars(module)["forward"]
        self.__setstate__((module, vars(module).get("forward"), settings, False))
        self.wrapper: Wrapper | None = wrapper
        self._forward = getattr(module, "forward", None)
        vars(module)["forward"] = self

    def __setstate__(self, state: tuple[nn.Module, Any, Settings, bool]) -> None:
        self.module, self.replaced, self.settings, self._was_promoted = state
        self.wrapper, self._forward, self._removed = None, self.replaced, False
        self._method = inspect.getattr_static(type(self.module), "forward")
        self._follows_class = self.replaced is None and inspect.isfunction(self._method)
        _stand_ins[self.module] = weakref.ref(self)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._removed or not self.settings.is_explicit:
            return reduced_to_plain(self.module, self.replaced)
        state = self.module, self.replaced, self.settings, self.is_promoted()
        return object.__new__, (StandIn,), state

    @property
    def __wrapped__(self) -> Function:
        """The module's own method, under the name at which libraries read its signature."""
        if self._forward is None:
            self._forward = type(self.module).forward.__get__(self.module)
        return self._forward

    def __getattr__(self, name: str) -> Any:
        if name == "__func__" and self._follows_class:
            return _unbound(self._method)
        if name not in _DESCRIPTIONS:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            if own := of_a_shallow_copy(self.module):
                return own(*args, **kwargs)
            if self._follows_class and type(self.module).forward is not self._method:
                self._method, self._forward = type(self.module).forward, None  # It was patched.
        mode = active_mode()
        if mode is not None and mode.door is None:
            return self.__wrapped__(*args, **kwargs)
        if is_dynamo_compiling():
            if self._removed or torch.compiler.is_exporting():
                return self.__wrapped__(*args, **kwargs)
            compiler.break_graph()
        return self._door(mode)(self.module, self.__wrapped__, args, kwargs)

    @compiler.never_compile_alone
    def _door(self, mode: Any) -> Function:
        if self._removed or is_out_of_reach():
            return _plainly
        wrapper = self.bound()
        if mode is None:
            return wrapper.call
        return mode.door if mode.setup.scopes is wrapper.engine.scopes else _plainly

    def bound(self) -> Wrapper:
        return self.wrapper or adopt(self.module, self.settings)

    def is_promoted(self) -> bool:
        if self.wrapper is None:
            return self._was_promoted
        engine = self.wrapper.engine
        place = engine.tree.names.get(id(self.module))
        return place is not None and plan.pattern_for(engine.tree, place) in engine.promoted

    def remove(self) -> None:
        """If a library has put its own function around this one, it stays and does nothing."""
        self._removed, self.wrapper, attributes = True, None, vars(self.module)
        del _stand_ins[self.module]
        _remove_state_hooks(self.module)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update({} if self.replaced is None else {"forward": self.replaced})


compiler.never_compile_alone(StandIn.__call__, callees=False)
compiler.never_compile_alone(vars(StandIn)["__wrapped__"].fget)
_stand_ins: weakref.WeakKeyDictionary[nn.Module, weakref.ref[StandIn]] = weakref.WeakKeyDictionary()


def stand_in_of(module: nn.Module) -> StandIn | None:
    reference = _stand_ins.get(module)
    return None if reference is None else reference()


def is_shallow_copy(module: nn.Module) -> bool:
    """Whether it has another module's stand-in. It then computes in plain fp32."""
    found: Any = vars(module).get("forward")
    is_foreign = isinstance(found, StandIn) and found.module is not module
    return is_foreign and isinstance(module, type(found.module))


def is_wrapped(module: nn.Module) -> bool:
    """Whether ``wrap`` has been asked to, of the module or of what it was copied from."""
    stand_in = stand_in_of(module)
    return stand_in is not None and stand_in.settings.is_explicit


def is_out_of_reach() -> bool:
    """Whether the caller is a tracer, a transform, a DataLoader's worker or an fp32 block."""
    tracing = torch.jit.is_tracing() or torch.compiler.is_exporting() or compiler.is_fx_tracing()
    elsewhere = modes.function_transforms_active() or get_worker_info() is not None
    return tracing or elsewhere or autocasts.is_kept_in_fp32()


def _unbound(method: Function) -> Function:
    """For a library that binds a method's function anew, so that it follows copies of a module."""

    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (stand_in := stand_in_of(module)) is None:
            return method(module, *args, **kwargs)
        return stand_in(*args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(method)
    return compiler.never_compile_alone(forward, callees=False)


@functools.cache
def _hide_from_torchscript() -> None:
    compiler.around_scripting(_without_stand_ins)


@contextlib.contextmanager
def _without_stand_ins(model: nn.Module) -> Iterator[None]:
    found = [each for each in map(stand_in_of, model.modules()) if each and each.replaced is None]
    lifted = [(vars(each.module), vars(each.module).pop("forward", each)) for each in found]
    try:
        yield
    finally:
        for attributes, forward in lifted:
            attributes["forward"] = forward


def _plainly(module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    return forward(*args, **kwargs)


def _inner(model: nn.Module) -> nn.Module:
    """Without DDP's and the compiler's wrappers."""
    while isinstance(model, DistributedDataParallel) or private.is_compiled_wrapper(model):
        model = next(model.children())
    return model


def _save_promotions(module: nn.Module, state: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """A state dict's metadata adds no key, and ``torch.save`` keeps it."""
    if promoted := [name for name, each in module.named_modules() if _is_promoted(each)]:
        metadata[_KEY] = promoted


def _load_promotions(module: nn.Module, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
    if (saved := metadata.get(_KEY)) and (stand_in := stand_in_of(module)):
        engine, modules = stand_in.bound().engine, dict(module.named_modules())
        engine.refresh(trains=False)
        places = filter(None, (engine.tree.names.get(id(modules.get(name))) for name in saved))
        patterns = [plan.pattern_for(engine.tree, place) for place in places]
        if not set(patterns) <= set(engine.promoted):
            engine.promote([*engine.promoted, *patterns])


def _is_promoted(module: nn.Module) -> bool:
    stand_in = stand_in_of(module)
    return stand_in is not None and stand_in.is_promoted()


def _remove_state_hooks(module: nn.Module) -> None:
    for hooks in private.state_hooks(module):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_save_promotions, _load_promotions):
                del hooks[key]
