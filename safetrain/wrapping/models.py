"""``wrap``, ``unwrap`` and ``guard_of``: the stand-in for ``forward`` that each module gets."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import get_worker_info

from safetrain.compact import exporting
from safetrain.compat import compiler, dispatch, modes
from safetrain.compat import modules as private
from safetrain.errors import ConfigError
from safetrain.guard.controls import Controls
from safetrain.precision import plan
from safetrain.precision.mode import PrecisionMode, active_mode, thread
from safetrain.precision.policy import Policy, chosen_policy
from safetrain.precision.scope import routed
from safetrain.precision.stand_ins import of_a_shallow_copy, reduced_to_plain
from safetrain.precision.storage import make_plain
from safetrain.precision.tree import ModelTree
from safetrain.runtime.tensors import Args, Function, Kwargs
from safetrain.runtime.wording import Wording
from safetrain.wrapping import autocasts, outside
from safetrain.wrapping.wrapper import Wrapper

Model = TypeVar("Model", bound=nn.Module)
# What tracers and libraries read from a method.
_DESCRIPTIONS = {"__code__", "__defaults__", "__kwdefaults__", "__name__", "__qualname__"}
_KEY = "safetrain_promoted"
unwrapped: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # `safetrain.run` leaves these alone.
DATA_PARALLEL = (
    "nn.DataParallel runs the model in threads that mixed precision does not reach; use one "
    "device, as with CUDA_VISIBLE_DEVICES=0, or torchrun and DistributedDataParallel"
)


class Chooser(Protocol):
    """Decides which calls are guarded, for a model that the program has not wrapped itself."""

    wording: Wording

    def wrapped(self, wrapper: Wrapper) -> None:
        """The model has got this wrapper."""

    def for_part(self, module: nn.Module) -> Chooser:
        """The one for a part that has outlived the whole."""

    def is_paused(self) -> bool:
        """Whether every call is plain just now. The compiler traces this."""

    def caller(self, wrapper: Wrapper, module: nn.Module, args: Args, kwargs: Kwargs) -> Function:
        """What makes an outermost call, in place of ``wrapper.call``."""


class Settings(NamedTuple):
    policy: Policy
    follows_autocast: bool
    is_explicit: bool = True  # If not, the program knows nothing of it, and its copies are plain.
    chooser: Chooser | None = None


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
    stand_in = stand_in_of(inner_model(model))
    wrapper = stand_in and stand_in.wrapper
    if stand_in is None or wrapper is None or not stand_in.settings.is_explicit:
        adopt(model, settings)
    elif stand_in.settings != settings:
        what = (
            "model"
            if inner_model(wrapper.root) is inner_model(model)
            else "model that it is a part of"
        )
        raise ConfigError(f"the {what} is wrapped with other settings; call unwrap() on that first")
    return model


def unwrap(model: Model) -> Model:
    """Make a wrapped model, and any wrapped part of it, plain fp32 again."""
    stand_in = stand_in_of(inner_model(model))
    if stand_in and stand_in.wrapper and inner_model(stand_in.wrapper.root) not in model.modules():
        raise ConfigError("this is a part of a wrapped model; call unwrap() on the whole of it")
    found = list(filter(None, map(stand_in_of, model.modules())))
    make_plain(model)
    for wrapper in {each.wrapper for each in found if each.wrapper is not None}:
        wrapper.leave_the_model()
    for each in found:
        each.remove()
    unwrapped.update(model.modules())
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
            if (stand_in := stand_in_of(module)) is not None:
                stand_in.place = wrapper.engine.tree.names.get(id(module))

    chooser, follows = settings.chooser, settings.follows_autocast
    wording = chooser.wording if chooser else Wording(type(inner_model(model)).__name__, "keyword")
    wrapper = Wrapper(model, settings.policy, cover, wording, follows_autocast=follows)
    for each in taken:
        each.settings, each.wrapper = settings, wrapper
    tree = wrapper.engine.tree
    wrapper.engine.promote(plan.pattern_for(tree, tree.names[id(each)]) for each in promoted)
    if chooser is not None:
        chooser.wrapped(wrapper)
    if settings.is_explicit and not isinstance(root := inner_model(model), torch.jit.ScriptModule):
        _remove_state_hooks(root)
        root.register_state_dict_post_hook(_save_promotions)
        root.register_load_state_dict_pre_hook(_load_promotions)
    return wrapper


class StandIn:
    """Takes the place of a module's ``forward``. A copy's has no wrapper until it is first used.

    The module owns it, so it holds the module weakly, and a dropped model is freed at once.
    """

    _follows_class: bool  # Whether it stands for the class's own function.
    place: str | None = None  # Its name for the short way, unless a shallow copy has called it.

    def __init__(self, module: nn.Module, settings: Settings, wrapper: Wrapper) -> None:
        if is_shallow_copy(module):
            del vars(module)["forward"]
        self.__setstate__((module, vars(module).get("forward"), settings, False))
        self.wrapper: Wrapper | None = wrapper
        self._forward = None if self._follows_class else getattr(module, "forward", None)
        vars(module)["forward"] = self

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        module, self.replaced, self.settings, self._was_promoted = state[:4]
        self._was_named: bool | None = state[4] if len(state) > 4 else None
        self.wrapper, self._forward, self._removed = None, self.replaced, False
        self._method = inspect.getattr_static(type(module), "forward")
        self._follows_class = self.replaced is None and inspect.isfunction(self._method)
        self._attach(module)
        outside.install()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._removed or not self.settings.is_explicit:
            return reduced_to_plain(self.module, self.replaced)
        state = self.module, self.replaced, self.settings, self.is_promoted(), self.is_named()
        return object.__new__, (StandIn,), state

    def _attach(self, module: nn.Module) -> None:
        self._module: Any = weakref.ref(module, self._outlive)
        self._id, self._kind, self._attributes = id(module), type(module), vars(module)
        _stand_ins[module] = weakref.ref(self)

    def _outlive(self, reference: object, is_exiting: Any = sys.is_finalizing) -> None:
        """The module is being freed. If it was the root, its parts are on their own from now on."""
        if is_exiting():  # Globals may be gone.
            return
        if self._attributes.get("forward") is self:
            del self._attributes["forward"]
        if (wrapper := self.wrapper) is not None and wrapper.root is None:
            for each in (self, *map(stand_in_of, wrapper.engine.tree.all_modules())):
                if each is not None and each.wrapper is wrapper:
                    each._was_promoted, each._was_named = each.is_promoted(), each.is_named()
                    each.wrapper = None
            wrapper.close()

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:  # The caller has kept `model.forward` alone.
            module = self._kept = object.__new__(self._kind)
            vars(module).update(self._attributes, forward=self)
            self._attach(module)
        return module

    @property
    def __wrapped__(self) -> Function:
        """The module's own method, under the name at which libraries read its signature."""
        if self._follows_class:
            return types.MethodType(self._method, self.module)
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
            mode = thread.resting
            if mode is not None and self.place in mode.trusted and self._follows_class:
                if mode.copies and (forward := mode.copies.forward_of(self._id)):
                    return forward(*args, **kwargs)
                return type(module := self._module()).forward(module, *args, **kwargs)
            module = self.module
            if own := of_a_shallow_copy(module):
                self.place = None
                return _copys_own(own)(*args, **kwargs)
            if self._follows_class:
                self._method = type(module).forward  # It may have been patched.
        mode = active_mode()
        if mode is not None and mode.module_handler is None:
            if is_dynamo_compiling() or (place := self._place_in(mode)) is None:
                return self._own(args, kwargs)
            forward = (
                mode.copies.forward_of(self._id) if mode.copies and self._follows_class else None
            )
            return routed(mode, place, forward or self.__wrapped__, args, kwargs)
        if is_dynamo_compiling():
            is_plain = self._removed or (self.wrapper is not None and self.wrapper.is_plain)
            chooser = self.settings.chooser
            if is_plain or (chooser is not None and chooser.is_paused()) or compiler.is_exporting():
                return self._own(args, kwargs)
            compiler.break_graph()
        return self._handler(mode, args, kwargs)(self.module, self.__wrapped__, args, kwargs)

    @compiler.never_compile_alone
    def _place_in(self, mode: PrecisionMode) -> str | None:
        """Its name, if the pass is its own model's."""
        is_own = self.wrapper is not None and mode.setup.scopes is self.wrapper.engine.scopes
        return mode.setup.scopes.tree.names.get(self._id) if is_own else None

    def _own(self, args: Args, kwargs: Kwargs) -> Any:
        if self._follows_class:  # The compiler cannot bind a method.
            return self._method(self._module(), *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    @compiler.never_compile_alone
    def _handler(self, mode: Any, args: Args, kwargs: Kwargs) -> Function:
        if self._removed or is_out_of_reach():
            return _plainly
        chooser = self.settings.chooser if mode is None else None
        if chooser.is_paused() if chooser else autocasts.is_kept_in_fp32():
            return _plainly
        wrapper = self.bound()  # This may give it a chooser of its own.
        if mode is None:
            chooser = self.settings.chooser
            return chooser.caller(wrapper, self.module, args, kwargs) if chooser else wrapper.call
        return mode.module_handler if mode.setup.scopes is wrapper.engine.scopes else _plainly

    def bound(self) -> Wrapper:
        """Its wrapper. A part that has been copied, or has outlived the whole, gets its own."""
        if self.wrapper is not None:
            return self.wrapper
        tree, policy = ModelTree(self.module), self.settings.policy
        patterns = [each for each in policy.fp32_modules if plan.resolve(tree, each)]
        if self._was_named is not None:
            found = {name: stand_in_of(each) for name, each in tree.modules.items()}
            patterns = [plan.pattern_for(tree, k) for k, v in found.items() if v and v.is_named()]
        policy = dataclasses.replace(policy, fp32_modules=patterns)
        own = self.settings.chooser and self.settings.chooser.for_part(self.module)
        return adopt(self.module, self.settings._replace(policy=policy, chooser=own))

    def is_promoted(self) -> bool:
        if self.wrapper is None:
            return self._was_promoted
        engine = self.wrapper.engine
        place = engine.tree.names.get(self._id)
        return place is not None and not {place, place + plan.OWN}.isdisjoint(engine.promoted)

    def is_named(self) -> bool | None:
        """Whether ``fp32_modules`` keeps it in fp32. None for the root, to which they refer."""
        if self.wrapper is None:
            return self._was_named
        place = self.wrapper.engine.tree.names.get(self._id, plan.ROOT)
        is_fp32 = place in self.wrapper.engine.plan.places
        return None if place == plan.ROOT else is_fp32 and not self.is_promoted()

    def remove(self) -> None:
        """If a library has put its own function around this one, it stays and does nothing."""
        self._removed, self.wrapper, attributes = True, None, vars(self.module)
        del _stand_ins[self.module]
        _remove_state_hooks(self.module)
        if attributes.get("forward") is self:
            del attributes["forward"]
            attributes.update({} if self.replaced is None else {"forward": self.replaced})


for _each in (StandIn.__call__, StandIn._own):
    compiler.never_compile_alone(_each, callees=False)
for _name in ("module", "__wrapped__"):
    compiler.never_compile_alone(vars(StandIn)[_name].fget)
compiler.never_compile_alone(StandIn._outlive)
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


def is_tracing() -> bool:
    return torch.jit.is_tracing() or torch.compiler.is_exporting() or compiler.is_fx_tracing()


def is_out_of_reach() -> bool:
    """Whether the caller is a tracer, a transform, a DataLoader's worker or a weight's property."""
    is_transformed = is_tracing() or modes.function_transforms_active()
    return is_transformed or get_worker_info() is not None or private.is_parametrizing()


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
    exporting.install()
    exporting.unguarding.append(_without_stand_ins)


@contextlib.contextmanager
def _without_stand_ins(model: nn.Module) -> Iterator[None]:
    found = [each for each in map(stand_in_of, model.modules()) if each and each.replaced is None]
    tables = (vars(each.module) for each in found)  # An outer block may have lifted them.
    lifted = [(each, each.pop("forward")) for each in tables if "forward" in each]
    try:
        yield
    finally:
        for attributes, forward in lifted:
            attributes["forward"] = forward


def _copys_own(forward: Any) -> Function:
    """A shallow copy's method, which is plain fp32."""
    if dispatch.is_replica(forward.args[0]) and torch.is_grad_enabled():
        raise ConfigError(DATA_PARALLEL)
    return forward


def _plainly(module: nn.Module, forward: Function, args: Args, kwargs: Kwargs) -> Any:
    return forward(*args, **kwargs)


def inner_model(model: nn.Module) -> nn.Module:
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
