"""The function mode that applies the operator table."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from safetrain.precision import compiled, operators, torch_private
from safetrain.precision.casting import CASTABLE, Args, Function, Kwargs
from safetrain.precision.torch_private import function_transforms_active as transforms_active
from safetrain.precision.weights import WeightCopy

Rule = Callable[["PrecisionMode", Function, Args, Kwargs], Any]


@dataclass
class Tally:
    """Multiply-adds of matmuls and convolutions."""

    half: int = 0
    total: int = 0

    @property
    def half_fraction(self) -> float:
        return self.half / self.total if self.total else 0.0


@dataclass
class Setup:
    """What every pass of one model shares."""

    device: str  # The device type whose autocast flag switches the table.
    dtype: torch.dtype
    rules: dict[Function, Rule]
    weights: WeightCopy
    fp32_distributions: bool
    half_parameters: bool = False  # Whether some frozen ones are stored in 16 bits.

    def __post_init__(self) -> None:
        self.rules_by_name = {rule.__name__: rule for rule in {*self.rules.values(), checkpointed}}


def checkpointed(mode: PrecisionMode, func: Function, args: Args, kwargs: Kwargs) -> Any:
    """The compiler hands a whole checkpoint to the mode, which is off inside what it intercepts."""

    def body(*inputs: Any, **options: Any) -> Any:
        return mode.call_within(args[0], inputs, options)

    return func(body, *args[1:], **kwargs)


@torch_private.constant_when_compiled
def _adopt_graph_and_classify(func: Function) -> str:
    """Runs while a graph is being traced, and is no part of it."""
    compiled.adopt_graph()
    if torch_private.is_traced_checkpoint(func):
        return "checkpointed"
    return operators.classes().get(func, "untouched")


class PrecisionMode(TorchFunctionMode):
    """Sends each torch call through its rule. One is made for each pass."""

    def __init_subclass__(cls) -> None:
        torch_private.never_compile_alone(cls.__torch_function__)

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.device, self.dtype, self.rules = setup.device, setup.dtype, setup.rules
        self.tally, self.tallies = Tally(), True
        # Ids of promoted parameters: a layer may be promoted whose parent calls F.linear for it.
        self.fp32_parameters: frozenset[int] = frozenset()
        # Device scalars that are not finite if a NaN was kept from a kernel that would assert.
        self.alarms: list[Tensor] = []
        self.dropout = True
        self.read = setup.weights.read

    def __torch_function__(
        self, func: Function, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if is_dynamo_compiling():  # It cannot look up every function in a dict.
            rule = self.setup.rules_by_name.get(_adopt_graph_and_classify(func))
        else:
            rule = self.rules.get(func)
            if kwargs and isinstance(kwargs.get("out"), Tensor):
                self.note_edit(kwargs["out"])
        if rule is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return rule(self, func, args, kwargs or {})

    def call_within(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """From a rule, call a function whose own calls are to pass through the table."""
        if not is_dynamo_compiling():
            with self:
                return function(*args, **kwargs)
        # To the compiler `with self` is a side effect, which it forbids inside a checkpoint.
        torch_private.set_traced_mode(on=True)
        try:
            return function(*args, **kwargs)
        finally:
            torch_private.set_traced_mode(on=False)

    def narrow(self, tensor: Tensor) -> Tensor:
        """A matmul's operand in 16 bits: a weight from the copy, anything else by a cast."""
        dtype = tensor.dtype
        if dtype is self.dtype or dtype not in CASTABLE:
            return tensor
        if type(tensor) is nn.Parameter and not (is_dynamo_compiling() or transforms_active()):
            return self.read(tensor)
        return tensor.half() if self.dtype is torch.float16 else tensor.bfloat16()  # Beats to().

    def note_edit(self, target: Tensor) -> None:
        """A tensor that may outlast the pass is about to be written to."""
        self.setup.weights.invalidate(target)
        if not transforms_active():
            self.before_edit(target)

    @staticmethod
    def leave_for_node(gradients: Any) -> None:
        """A hook that runs one node without the mode: autograd restores the stack after each."""
        if isinstance(torch_private.innermost_function_mode(), PrecisionMode):
            torch_private.pop_function_mode()

    # What a pass may want to know of the code that it runs.

    inspects = False  # True if it has to see every call, those inside distributions too.

    def may_skip_inner_calls(self) -> bool:
        """Whether the calls inside a layer may go unseen: none is counted, checked or sampled."""
        return False

    def reads_alarms(self) -> bool:
        """Whether a verdict will follow. If not, a NaN must fail as it does in plain PyTorch."""
        return False

    def on_matmul(self, result: Any) -> None:
        """A matmul has run."""

    def before_edit(self, target: Tensor) -> None:
        """Forward code may be about to write to lasting state, as a codebook's update does."""

    def before_division(self, divisor: Tensor) -> None:
        """A tensor is about to divide, which would turn an inf in it into an innocent zero."""

    def differentiate(self, run: Callable[[], Any], roots: Any, *, accumulates: bool) -> Any:
        """The user's code differentiates ``roots``, into ``.grad`` if it accumulates."""
        return run()


# After a graph break the compiler would make a graph of the handler itself, and use it again for
# another function: it does not tell `tensor.shape` from `tensor.device`.
torch_private.never_compile_alone(PrecisionMode.__torch_function__)


def active_mode() -> PrecisionMode | None:
    """The innermost precision mode of this thread."""
    mode = torch_private.innermost_function_mode()
    if mode is None or isinstance(mode, PrecisionMode):
        return mode
    modes = reversed(torch_private.function_modes())
    return next((mode for mode in modes if isinstance(mode, PrecisionMode)), None)


@contextlib.contextmanager
def without(mode: PrecisionMode) -> Iterator[None]:
    """Take ``mode`` off the stack for a block, and leave any other modes on it."""
    modes = torch_private.function_modes()
    above = modes[modes.index(mode) :]
    _replace_top(len(above), above[1:])
    try:
        yield
    finally:
        _replace_top(len(above) - 1, above)


def _replace_top(count: int, modes: list[TorchFunctionMode]) -> None:
    for _ in range(count):
        torch_private.pop_function_mode()
    for mode in modes:
        torch_private.push_function_mode(mode)
