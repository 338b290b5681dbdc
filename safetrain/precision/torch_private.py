"""Every use of a private torch API. Each has a test that fails when torch changes it."""

import functools
import importlib
import math
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def function_transforms_active() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is running."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


# Turns autocast off on every device, at a tenth of the cost of ``torch.autocast``.
without_autocast = torch._C._DisableAutocast


def declare_own_unscaling(optimizer: torch.optim.Optimizer) -> None:
    """Have torch's GradScaler set ``grad_scale`` and ``found_inf`` on it, and leave it the rest."""
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]


def multiply_and_check(tensors: list[torch.Tensor], factor: float) -> torch.Tensor:
    """Multiply tensors of one device and dtype in place; 1 if any was non-finite before, else 0."""
    found = torch.zeros((), dtype=torch.float32, device=tensors[0].device)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, torch.full_like(found, factor))
    return found


def uses_cpu_flash_attention(query: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether ``scaled_dot_product_attention`` would hand these arguments to ``cpu_flash``."""
    flash = torch.nn.attention.SDPBackend.FLASH_ATTENTION.value
    return query.is_cpu and torch._fused_sdp_choice(query, *args, **kwargs) == flash


cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


# ---- Function modes and operator schemas


def without_torch_function() -> Any:
    """Hide a block's calls from every function mode."""
    return torch._C.DisableTorchFunction()


def function_modes() -> list[TorchFunctionMode]:
    """This thread's function modes, outermost first."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)]


def innermost_function_mode() -> TorchFunctionMode | None:
    count = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(count - 1) if count else None


pop_function_mode: Callable[[], TorchFunctionMode] = torch._C._pop_torch_function_stack
push_function_mode: Callable[[TorchFunctionMode], None] = torch._C._push_on_torch_function_stack


def opened(function: Callable[..., Any]) -> Callable[..., Any]:
    """A twin of one of torch's Python functions that does not hand itself to a function mode.

    A mode is off inside a function that it intercepts. Through the twin it sees the inner calls.
    """
    namespace = {**function.__globals__, "has_torch_function": _never}
    twin = types.FunctionType(
        function.__code__, namespace, function.__name__, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _never(arguments: object) -> bool:
    return False


def is_pure_operator(name: str) -> bool:
    """Whether ``aten::name`` maps tensors to new tensors, with no alias annotation."""
    schemas = [
        schema
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}")
        if not any(argument.is_out for argument in schema.arguments)
    ]
    arguments = [argument for schema in schemas for argument in schema.arguments]
    returns = [result for schema in schemas for result in schema.returns]
    return all(
        any("Tensor" in str(value.type) for value in values)
        and all(value.alias_info is None for value in values)
        for values in (arguments, returns)
    )


# ---- Tensors and autograd


def version(tensor: Tensor) -> int:
    """A counter of in-place writes. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


ordinary_version: Callable[[Tensor], int] = operator.attrgetter("_version")
tensor_hooks: Callable[[Tensor], dict[int, Any] | None] = operator.attrgetter("_backward_hooks")
# The same number for two dense tensors if they share their memory.
storage_id: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


def saved_tensors_are_hooked() -> bool:
    """Whether ``saved_tensors_hooks`` is open, as it is under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def run_engine(root: Tensor, seed: Tensor, retain_graph: bool) -> None:
    """``root.backward(seed)`` without its checks, and past any function mode, which stays on."""
    torch.autograd.graph._engine_run_backward(
        (root,), (seed,), retain_graph, False, (), allow_unreachable=True, accumulate_grad=True
    )


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def next_node_number() -> int:
    """Every autograd node that this thread makes from now on has at least this number."""
    return torch._C._autograd._get_sequence_nr()


node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
LeafNode: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def norms(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The Euclidean norm of each tensor, in one fused call."""
    return torch._foreach_norm(list(tensors))


def multiply_(tensors: Sequence[Tensor], factor: float) -> None:
    # Where the call is not fused, torch would convert a Python number anew for each tensor.
    exact = torch.float32 if math.frexp(factor)[0] == 0.5 else torch.float64
    torch._foreach_mul_(list(tensors), torch.full((), factor, dtype=exact, device="cpu"))


def fused_edits() -> list[Callable[..., Any]]:
    """The functions that write to each tensor of a list."""
    names = (name for name in dir(torch) if name.startswith("_foreach_") and name.endswith("_"))
    return [getattr(torch, name) for name in names]


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse tensor, coalesced or not."""
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


# ---- Modules


def children(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


# From a module's attributes, its dicts of children, of parameters and of buffers.
members = operator.itemgetter("_modules", "_parameters", "_buffers")


def was_lazy(attributes: dict[str, Any]) -> bool:
    """Whether these are the attributes of a lazy module before its first call."""
    return "_initialize_hook" in attributes


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules


def without_autocast_decorator(function: Any, device: str | None = None) -> Any:
    """What ``@torch.autocast`` has wrapped, unless it asks for fp32 or turns ``device``'s off."""
    if getattr(function, "__code__", None) is not _AUTOCAST_WRAPPER:
        return function
    contents = (cell.cell_contents for cell in function.__closure__)
    context = next(each for each in contents if isinstance(each, torch.autocast))
    if context.fast_dtype is torch.float32 or (context.device == device and not context._enabled):
        return function
    owner = getattr(function, "__self__", None)
    return function.__wrapped__ if owner is None else function.__wrapped__.__get__(owner)


_AUTOCAST_WRAPPER = torch.autocast("cpu", enabled=False)(_never).__code__


# ---- The compiler


def constant_when_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """``torch.compiler.assume_constant_result``, without importing the compiler."""
    setattr(function, "_dynamo_marked_constant", True)  # noqa: B010
    return function


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Run a function and all it calls eagerly, except where a traced graph takes it in."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def _tracer() -> Any:
    return sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx()


@constant_when_compiled
def set_traced_mode(on: bool) -> bool:
    """While a mode's handler is being traced, put that mode back on the stack, or take it off."""
    state = _tracer().symbolic_torch_function_state
    if on:
        state.push_torch_function_mode(state.cur_mode)
    else:
        state.pop_torch_function_mode()
    return on


def intercept_compilation(compile_graph: Callable[..., Callable[..., Any]]) -> None:
    """Send the graph now being traced to ``compile_graph(backend, graph, inputs)``."""
    output = _tracer().output
    if not output.export and "call_user_compiler" not in vars(output):
        output.call_user_compiler = functools.partial(compile_graph, output.call_user_compiler)


def backward_traced_without_autocast() -> Any:
    return importlib.import_module("torch._functorch.config").patch(backward_pass_autocast="off")


def traced_storage(node: Any) -> int | None:
    """The same number for two nodes of a traced graph if their tensors share their memory."""
    value = getattr(node, "meta", {}).get("example_value")
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return None
    return None if torch._C._functorch.is_functorch_wrapped_tensor(value) else storage_id(value)


def is_traced_checkpoint(function: Any) -> bool:
    """Whether this is what the compiler calls in place of ``torch.utils.checkpoint``."""
    return getattr(function, "__name__", "").endswith("_activation_checkpoint")


def is_compiler_error(error: Exception | None) -> bool:
    errors = sys.modules.get("torch._dynamo.exc")
    return errors is not None and isinstance(error, errors.TorchDynamoException)


def is_compiled_node(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def compiler_loaded() -> bool:
    """False means that nothing is compiled, and spares the seconds that the import takes."""
    return "torch._dynamo" in sys.modules


# ---- Distributions


def validates(distribution: Any) -> bool:
    """Whether a distribution, or by default a distribution class, checks its arguments."""
    return distribution._validate_args


def wrap_divergences(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Pass every function that ``kl_divergence`` chooses, now or later, through ``wrap``."""
    registry = torch.distributions.kl
    choose = registry._dispatch_kl

    def choose_wrapped(first: type, second: type) -> Any:
        function = choose(first, second)
        return function if function is NotImplemented else wrap(function)

    setattr(registry, "_dispatch_kl", choose_wrapped)  # noqa: B010
    registry._KL_MEMOIZE.clear()


# ---- FSDP


def reset_fsdp(module: Any) -> None:
    """Reshard a ``fully_shard`` module, and forget a forward pass that it was waiting to finish."""
    if module._get_fsdp_state()._is_root and hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
    module.reshard()
