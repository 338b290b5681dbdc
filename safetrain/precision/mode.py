"""The function mode that applies the operator table, and the observers that it reports to."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from safetrain.compat import autograd, compiler, modes
from safetrain.compat.modes import function_transforms_active as transforms_active
from safetrain.compat.operators import REGISTERED
from safetrain.precision import compiled, operators
from safetrain.precision.notes import Notes
from safetrain.precision.out import into_out
from safetrain.precision.plan import LOSS, Plan
from safetrain.precision.small_weights import Copies
from safetrain.precision.weights import WeightCopy
from safetrain.runtime.tensors import CASTABLE, Args, Function, Kwargs, tensors_in

Rule = Callable[["PrecisionMode", Function, Args, Kwargs], Any]
Proceed = Callable[[Function, Args, Kwargs], Any]
# Takes over a module's call: the module, its forward, and the arguments.
ModuleHandler = Callable[[nn.Module, Function, Args, Kwargs], Any]
# Likewise, by the module's name and with the pass's mode first.
Route = Callable[["PrecisionMode", str, Function, Args, Kwargs], Any]


@dataclass
class Setup:
    """What every pass of one model in one dtype shares."""

    scopes: Any  # The model's ``Scopes``, by which a mode is known as that model's.
    dtype: torch.dtype
    rules: dict[Function, Rule]
    rules_by_name: dict[str, Rule]
    weights: WeightCopy
    fp32_distributions: bool
    device: str = "cpu"  # The device type whose autocast flag switches the table.
    half_parameters: bool = False  # Whether some frozen ones are stored in 16 bits.
    has_backward_hooks: bool = False  # Whether a pass has met one, on an activation or a module.
    is_compiled: bool | None = None  # Whether passes run compiled graphs, once one has run.


@dataclass
class Signals:
    """Device scalars that rules leave for the verdict. One that is not finite has gone off."""

    awaited: Callable[[], bool]  # If no verdict will follow, a NaN must fail as in plain PyTorch.
    alarms: list[Tensor] = field(default_factory=list)  # A kernel was spared a NaN.
    overflow_flags: list[Tensor] = field(default_factory=list)  # An inf may have turned finite.
    # For these fp32 places, the largest magnitudes that they take and return are listed.
    measured: frozenset[str] = frozenset()
    sizes: list[tuple[str, Tensor]] = field(default_factory=list)


class Observer:
    """Watches a pass. A mode calls only the methods that a subclass overrides."""

    inspects = False  # Whether it has to see the calls inside distributions, which are in fp32.

    def on_start(self) -> None:
        """A pass begins. It may be a second attempt, after the first ran out of memory."""

    def call(
        self, mode: PrecisionMode, proceed: Proceed, func: Function, args: Args, kwargs: Kwargs
    ) -> Any:
        """Stand around every torch call, those inside layers too."""
        return proceed(func, args, kwargs)

    def on_matmul(
        self, mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        """A matmul has run, with these operands. Those inside layers are reported too."""

    def on_result(self, result: Tensor) -> None:
        """A matmul or a norm has made a new tensor."""

    def before_write(self, target: Tensor) -> None:
        """A tensor is about to be edited in place."""

    def on_pointer(self, tensor: Tensor) -> None:
        """A tensor's address is taken, as for a Triton kernel, which may write there unseen."""

    def on_hook(self, handle: RemovableHandle) -> None:
        """A hook has been put on a leaf."""

    def on_mask(self, value: float) -> None:
        """fp16's lowest number has been written in place of this constant, which hides a score."""

    def before_collective(self) -> None:
        """The code is about to wait for other ranks."""

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        """The user's code differentiates ``roots``, into ``.grad`` if it accumulates."""
        return run()


_HOOKS = [name for name in vars(Observer) if not name.startswith(("_", "inspects"))]


@functools.cache
def _overridden(kind: type) -> list[str]:
    return [name for name in _HOOKS if getattr(kind, name) is not getattr(Observer, name)]


@compiler.constant_when_compiled
def _adopt_graph_and_classify(func: Function) -> str:
    """Runs while a graph is being traced, and is no part of it."""
    compiled.adopt_graph()
    if compiler.is_traced_checkpoint(func):
        return "checkpointed"
    return operators.classes().get(func, "untouched")


class PrecisionMode(TorchFunctionMode):
    """Sends each torch call through its rule. One is made for each pass.

    With a ``module_handler``, the calls of the model's modules are handed to that.
    """

    def __init__(
        self,
        setup: Setup,
        plan: Plan,
        observers: Sequence[Observer] = (),
        *,
        signals: Signals | None = None,
        module_handler: ModuleHandler | None = None,
    ) -> None:
        super().__init__()
        self.setup, self.plan, self.module_handler = setup, plan, module_handler
        self.signals = signals or Signals(awaited=bool)
        self.device, self.dtype, self.rules = setup.device, setup.dtype, setup.rules
        self.read, self.notes = setup.weights.read, Notes()
        self.fp32 = LOSS in plan.places  # The scope: whether the running place is an fp32 one.
        self.call_hook: Function | None = None  # Calls a backward hook, with its arguments.
        self.route: Route | None = None
        self.trusted: frozenset[str] | None = None  # In a trusted call: who runs without this.
        self.copies: Copies | None = None  # And the weights that were cast before it.
        self.hooks: dict[str, list[Function]] = {name: [] for name in _HOOKS}
        for observer in observers:
            kind: type = type(observer)
            for name in _overridden(kind):
                self.hooks[name].append(getattr(observer, name))
        for hook in self.hooks["on_start"]:
            hook()
        self._outer_backward = autograd.running_backward()
        self._around = self.hooks["call"]
        self.inspects = bool(self._around) and any(each.inspects for each in observers)

    @contextlib.contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        kind: type = type(observer)
        added = [(self.hooks[name], getattr(observer, name)) for name in _overridden(kind)]
        for hooks, hook in added:
            hooks.append(hook)
        try:
            yield
        finally:
            for hooks, hook in added:
                hooks.remove(hook)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        # Ctrl-C may strike while torch has taken the mode off, and must not become another error.
        if error is None or modes.innermost() is self:
            super().__exit__(kind, error, traceback)

    # After a graph break the compiler would make a graph of this handler itself, and use it again
    # for another function: it does not tell `tensor.shape` from `tensor.device`.
    @compiler.never_compile_alone
    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():  # It cannot look up every function in a dict.
            rule = self.setup.rules_by_name.get(_adopt_graph_and_classify(func))
            if rule is not None and kwargs and kwargs.get("out") is not None:
                return into_out(rule, self, func, args, kwargs)
        elif self._around:
            return self._observed(0, func, args, kwargs or {})
        elif kwargs or type(func) in REGISTERED:
            return self._apply(func, args, kwargs or {})
        else:
            rule = self.rules.get(func)
        if rule is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return rule(self, func, args, kwargs or {})

    def _observed(self, index: int, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if index == len(self._around):
            return self._apply(func, args, kwargs)
        proceed = functools.partial(self._observed, index + 1)
        return self._around[index](self, proceed, func, args, kwargs)

    def _apply(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        rule = self.rules.get(func)
        if kwargs.get("inplace"):
            self.note_write(args[0])
        elif kwargs.get("out") is not None:
            for target in tensors_in(kwargs["out"]):
                self.note_write(target)
            if rule is not None:
                return into_out(rule, self, func, args, kwargs)
        if rule is None and type(func) in REGISTERED:
            rule = self.setup.rules_by_name["registered"]
        return func(*args, **kwargs) if rule is None else rule(self, func, args, kwargs)

    def call_within(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """From a rule, call a function whose own calls are to pass through the table."""
        if not is_dynamo_compiling():
            with self:
                return function(*args, **kwargs)
        # To the compiler `with self` is a side effect, which it forbids inside a checkpoint.
        compiler.set_traced_mode(on=True)
        try:
            return function(*args, **kwargs)
        finally:
            compiler.set_traced_mode(on=False)

    def in_backward(self) -> bool:
        """Whether the pass's own backward is running. A replay may be inside the caller's."""
        return autograd.running_backward() != self._outer_backward

    def set_scope(self, fp32: bool) -> None:
        if is_dynamo_compiling():
            compiler.with_side_effects(_set_scope, self, fp32)
        else:
            self.fp32 = fp32

    def narrow(self, tensor: Tensor) -> Tensor:
        """A matmul's operand in 16 bits: a weight from the copy, anything else by a cast."""
        dtype = tensor.dtype
        if dtype is self.dtype or dtype not in CASTABLE:
            return tensor
        if type(tensor) is nn.Parameter and not (is_dynamo_compiling() or transforms_active()):
            return self.read(tensor)
        return tensor.half() if self.dtype is torch.float16 else tensor.bfloat16()  # Beats to().

    def note_write(self, target: Tensor) -> None:
        """A tensor is about to be edited in place."""
        self.setup.weights.invalidate(target)
        if self.copies is not None:
            self.copies.before_write(target)
        for hook in self.hooks["before_write"]:
            hook(target)

    def note_mask(self, value: float) -> None:
        for hook in () if is_dynamo_compiling() else self.hooks["on_mask"]:
            hook(value)

    def note_result(self, result: Any) -> None:
        for hook in self.hooks["on_result"]:
            hook(result if isinstance(result, Tensor) else result[0])


def _set_scope(mode: PrecisionMode, fp32: bool) -> None:
    mode.fp32 = fp32


class _Thread(threading.local):
    resting: Any = None  # The running pass's mode, while it is off the stack.


thread = _Thread()


def switched(mode: PrecisionMode, on: bool, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """Call a function with the running pass's mode on the stack, or off it."""
    if on and thread.resting is mode:
        thread.resting = None
        modes.push(mode)
        try:
            return function(*args, **kwargs)
        finally:
            if modes.innermost() is mode:  # As in `PrecisionMode.__exit__`.
                modes.pop()
            thread.resting = mode
    if on or modes.innermost() is not mode:
        return function(*args, **kwargs)
    thread.resting = mode
    modes.pop()
    try:
        return function(*args, **kwargs)
    finally:
        modes.push(mode)
        thread.resting = None


class without:
    """For a block, it is as if this mode's pass were not running. Other modes stay on."""

    def __init__(self, mode: PrecisionMode | None) -> None:
        self._mode = mode

    def __enter__(self) -> None:
        self._stack, self._resting, thread.resting = modes.stack(), thread.resting, None
        modes.set_stack([each for each in self._stack if each is not self._mode])

    def __exit__(self, *exception: object) -> None:
        modes.set_stack(self._stack)
        thread.resting = self._resting


@compiler.never_compile_alone
def active_mode() -> PrecisionMode | None:
    """The mode of this thread's innermost pass."""
    mode = modes.innermost()
    if mode is not None and not isinstance(mode, PrecisionMode):
        mode = next((each for each in modes.stack()[::-1] if isinstance(each, PrecisionMode)), None)
    return mode if mode is not None or is_dynamo_compiling() else thread.resting
