"""Finds the models of a script, and wraps each when it first gains from 16 bits."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from safetrain.compact import resuming
from safetrain.compact.parameters import expect_compact_models
from safetrain.compat import autograd, compiler
from safetrain.errors import ConfigError, SafetrainError
from safetrain.guard.events import logger
from safetrain.guard.repair.locate import quoted
from safetrain.precision import plan
from safetrain.precision.tree import ModelTree
from safetrain.run import autocast_blocks, rounded_tables
from safetrain.run.module_calls import Runner, intercept_calls, is_loading_data
from safetrain.run.scaler import replace_scalers
from safetrain.run.script_model import ScriptModel, exported
from safetrain.runtime.tensors import Args, Function, Kwargs
from safetrain.runtime.weak_tables import weak_table
from safetrain.wrapping import models, outside, reducer
from safetrain.wrapping.models import Settings, StandIn, inner_model, stand_in_of

UNWRAPPED = "after unwrap()"
GRAPH = "as a traced, scripted or exported module"
_GRAPHS = torch.jit.ScriptModule, fx.GraphModule, torch.export.UnflattenedModule


class ModelFinder:
    """The models that a script has called. ``is_forced`` says that options ask for 16 bits."""

    def __init__(self, settings: Settings, *, is_forced: bool) -> None:
        self.found: list[ScriptModel] = []
        self.unmatched = set(settings.policy.fp32_modules)
        self._settings, self._is_forced = settings._replace(is_explicit=False), is_forced
        self._by_module: weakref.WeakKeyDictionary[nn.Module, ScriptModel]
        self._by_module = weakref.WeakKeyDictionary()
        self._by_weights = weak_table()  # By the first weight, and then by outline.
        self._refused: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._names: Counter[str] = Counter()

    def install(self) -> None:
        intercept_calls(self._runner_for)
        resuming.expects_models.set()
        if self._settings.policy.weights == "compact" and self._settings.policy.dtype != "fp32":
            expect_compact_models()
        setattr(nn.Module, "__reduce_ex__", _reduced_without_stand_in)  # noqa: B010
        compiler.around_scripting(_noting_export)
        torch.export.export = _noting_its_model(torch.export.export)
        outside.install()
        reducer.listen_to_every_ddp()
        autocast_blocks.take_over()
        rounded_tables.watch()
        replace_scalers()

    def _runner_for(self, module: nn.Module, args: Args, kwargs: Kwargs) -> Runner | None:
        """How to run a call that stays plain. A module with a stand-in is left to that."""
        if models.is_tracing():
            exported.add(module)
        if stand_in_of(module) is not None or models.is_shallow_copy(module):
            return None
        if isinstance(module, nn.DataParallel):
            if len(module.device_ids) > 1:
                raise ConfigError(models.DATA_PARALLEL)
            return None
        if not _is_new(module) or models.is_out_of_reach() or is_loading_data():
            return None
        if autograd.running_backward() is not None and inner_model(module) not in self._by_module:
            return None  # A checkpoint is recomputing a part of a call that was left plain.
        if earlier := self._twin_of(inner_model(module)):
            earlier.is_superseded = not earlier.guarded_calls
            return None
        model = self._model_of(module)
        if reason := self._reason_to_leave(inner_model(module)):
            model.plain_calls[reason] += 1
            return _plainly
        if model.has_own_blocks and not autocast_blocks.in_16_bit_block():
            return None  # The modules that it calls in them are the models.
        if choice := model.choose(module, args, kwargs):
            return functools.partial(model.run_plainly, choice)
        try:
            self._adopt(module, model)
        except SafetrainError:
            raise
        except Exception as error:
            fault = quoted(error)
            logger.warning(
                "safetrain could not guard %s (%s), so it runs in fp32", model.name, fault
            )
            self._refused.update(dict.fromkeys(module.modules(), f"after an error ({fault})"))
            return _plainly
        return None

    def _twin_of(self, module: nn.Module) -> ScriptModel | None:
        """A holder that is made anew for each step, as an ODE solver's is, is the caller's code."""
        if module in self._by_module or any(True for _ in module.parameters(recurse=False)):
            return None
        return self._by_weights.get(next(module.parameters()), {}).get(_outline(module))

    def _reason_to_leave(self, module: nn.Module) -> str | None:
        if module in models.unwrapped:
            return UNWRAPPED
        return GRAPH if isinstance(module, _GRAPHS) else self._refused.get(module)

    def _model_of(self, module: nn.Module) -> ScriptModel:
        root = inner_model(module)
        if (model := self._by_module.get(root)) is None:
            model = ScriptModel(
                root, self._name_of(root, module), self._model_of, is_forced=self._is_forced
            )
            for part in filter(None, map(self._by_module.get, root.modules())):
                part.is_superseded = not part.has_trained  # A probe has called it by itself.
            self._by_module[root] = model
            self._by_weights.setdefault(next(root.parameters(), root), {})[_outline(root)] = model
            self.found.append(model)
            if self.unmatched:
                with contextlib.suppress(ConfigError):  # If it is wrapped, that is raised again.
                    self.unmatched.difference_update(self._patterns_for(ModelTree(module)))
        return model

    def _name_of(self, root: nn.Module, outer: nn.Module) -> str:
        """Its class, with its variable in the script or its path in a model, or else a number."""
        variables = list(vars(sys.modules["__main__"]).items())
        names = [name for name, each in variables if each is root or each is outer]
        called = [(x.name.partition(" (")[0], whole) for whole, x in self._by_module.items()]
        for prefix, whole in (*called, *variables):  # An agent's parts are called, but not itself.
            if issubclass(type(whole), nn.Module):
                names += (path for path, each in whole.named_modules(prefix=prefix) if each is root)
        name = f"{names[0]} ({type(root).__name__})" if names else type(root).__name__
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} #{self._names[name]}"

    def _patterns_for(self, tree: ModelTree) -> list[str]:
        return [each for each in self._settings.policy.fp32_modules if plan.resolve(tree, each)]

    def _adopt(self, module: nn.Module, model: ScriptModel) -> None:
        rounded_tables.restore_tables(module)
        tree = ModelTree(module)
        left = (name for name, each in tree.modules.items() if each in models.unwrapped)
        patterns = [*self._patterns_for(tree), *(plan.pattern_for(tree, each) for each in left)]
        policy = dataclasses.replace(self._settings.policy, fp32_modules=patterns)
        models.adopt(module, self._settings._replace(policy=policy, chooser=model))


def _reduced_without_stand_in(module: nn.Module, protocol: Any) -> Any:
    """A copy or a pickle of a model that the script has not wrapped itself is a plain one."""
    reduced: Any = super(nn.Module, module).__reduce_ex__(protocol)
    state = reduced[2] if isinstance(reduced, tuple) and len(reduced) > 2 else None
    found = state.get("forward") if isinstance(state, dict) else None
    if not isinstance(found, StandIn) or found.settings.is_explicit or found.replaced is not None:
        return reduced
    plain = {name: each for name, each in reduced[2].items() if name != "forward"}
    return *reduced[:2], plain, *reduced[3:]


def _is_new(module: nn.Module) -> bool:
    """One whose weights are all in wrapped models, such as ``model[:3]``, is the caller's code.

    Not so if those are its own parts, which only a probe has called.
    """
    owners = (x for x in module.modules() if any(True for _ in x.parameters(recurse=False)))
    found = list(map(stand_in_of, owners))
    if None in found or not found:
        return bool(found)
    parts = {(each.settings.chooser, each.wrapper) for each in found if each is not None}
    return all(
        isinstance(model, ScriptModel)
        and not model.has_trained
        and wrapper
        and _is_inside(wrapper.root, module)
        for model, wrapper in parts
    )


def _is_inside(part: nn.Module, module: nn.Module) -> bool:
    return part is not module and part in module.modules()


def _outline(module: nn.Module) -> tuple[object, ...]:
    return type(module), *map(id, module.parameters())


def _plainly(function: Function, args: Args, kwargs: Kwargs) -> Any:
    with autocast_blocks.plainly():
        return function(*args, **kwargs)


@contextlib.contextmanager
def _noting_export(module: nn.Module) -> Iterator[None]:
    exported.add(module)
    yield


def _noting_its_model(export: Function) -> Function:
    """The exporter calls modules in a way of its own."""

    @functools.wraps(export)
    def noting(mod: Any, *args: Any, **kwargs: Any) -> Any:
        exported.update([mod] if isinstance(mod, nn.Module) else [])
        return export(mod, *args, **kwargs)

    return noting
