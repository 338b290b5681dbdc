"""``torch.compile``'s tracer. Nothing here is needed, or looked up, until something is compiled."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from safetrain.compat import lookup
from safetrain.compat.autograd import storage_id
from safetrain.compat.lookup import require
from safetrain.errors import SafetrainError

Function = TypeVar("Function", bound=Callable[..., Any])
_private = functools.partial(require, feature="torch.compile")
_FRAMES = "torch._C._dynamo.eval_frame"
_set_eval_frame = lookup.function(f"{_FRAMES}.set_eval_frame", "wrap() and autocast()")
_is_fx_tracing = lookup.function("torch.fx._symbolic_trace.is_fx_symbolic_tracing", "wrap()")
flex_attention = lookup.function("torch.ops.higher_order.flex_attention", "flex_attention")
_refusals: list[SafetrainError] = []  # From work at import, kept until a graph is traced.


def is_loaded() -> bool:
    """False means that nothing is compiled, and spares the seconds that the import takes."""
    return "torch._dynamo" in sys.modules


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Run compiled code as it was written, so that a mode sees each operator."""
    return torch.compiler.set_stance("force_eager") if is_loaded() else contextlib.nullcontext()


def stance() -> Any:
    """What ``torch.compiler.set_stance`` has set last."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return None if frames is None else frames._stance


def restore_stance(before: Any) -> None:
    if stance() is not before:
        name = "default" if before is None else before.stance
        torch.compiler.set_stance(name, force_backend=before and before.backend)


def keep_shape(tensor: torch.Tensor) -> None:
    """Or a dynamic graph would assume that another input of the same length always has it."""
    _private("torch._dynamo.mark_static")(tensor)


def constant_when_compiled(function: Function) -> Function:
    """``torch.compiler.assume_constant_result``, without importing the compiler."""
    setattr(function, "_dynamo_marked_constant", True)  # noqa: B010
    return function


def never_compile_alone(function: Function, *, callees: bool = True) -> Function:
    """Run a function, and its ``callees``, eagerly, except where a traced graph takes it in."""
    try:
        action = _private(f"{_FRAMES}._FrameAction")
        inner = action.SKIP if callees else action.DEFAULT
        strategy = _private(f"{_FRAMES}._FrameExecStrategy")(action.SKIP, inner)
        _private(f"{_FRAMES}.set_code_exec_strategy")(function.__code__, strategy)
    except SafetrainError as refusal:
        _refusals.append(refusal)
    return function


def _tracer() -> Any:
    if _refusals:
        raise _refusals[0]
    return _private("torch._dynamo.symbolic_convert.InstructionTranslator").current_tx()


@constant_when_compiled
def set_traced_mode(on: bool) -> bool:
    """While a mode's handler is being traced, put that mode back on the stack, or take it off."""
    state = _tracer().symbolic_torch_function_state
    if on:
        state.push_torch_function_mode(state.cur_mode)
    else:
        state.pop_torch_function_mode()
    return on


@constant_when_compiled
def is_exporting() -> bool:
    """torch 2.11 traces its own function as true under ``torch.compile`` too."""
    return torch.compiler.is_exporting()


def with_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """While tracing, call a function that changes Python state, even inside a checkpoint."""
    permitted = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return permitted(function, *args)


def intercept_compilation(compile_graph: Callable[..., Callable[..., Any]]) -> None:
    """Send the graph now being traced to ``compile_graph(backend, graph, inputs)``."""
    output = _tracer().output
    if not output.export and "call_user_compiler" not in vars(output):
        output.call_user_compiler = functools.partial(compile_graph, output.call_user_compiler)


def backward_for_replays() -> Any:
    """Trace backward without autocast, and so that it keeps its saved tensors for a second run."""
    patch = _private("torch._functorch.config.patch")
    return patch(backward_pass_autocast="off", donated_buffer=False)


def traced_storage(node: Any) -> int | None:
    """The same number for two nodes of a traced graph if their tensors share their memory."""
    value = getattr(node, "meta", {}).get("example_value")
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return None
    wrapped = _private("torch._C._functorch.is_functorch_wrapped_tensor")(value)
    return None if wrapped else storage_id(value)


def is_traced_checkpoint(function: Any) -> bool:
    """Whether this is what the compiler calls in place of ``torch.utils.checkpoint``."""
    return getattr(function, "__name__", "").endswith("_activation_checkpoint")


def is_compiler_error(error: Exception | None) -> bool:
    return any(kind.__module__ == "torch._dynamo.exc" for kind in type(error).__mro__)


def is_compiled_node(node: Any) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward"


def declare_nothing_donated(node: Any) -> None:
    """For a node from ``backward_for_replays``. torch asks its global setting again in backward."""
    metadata = node._forward_cls.metadata
    metadata.bw_donated_idxs = metadata.bw_donated_idxs or []


def _set_frame_handler(handler: Any) -> Any:
    """Name what compiles this thread's next frames, and return what did."""
    return _set_eval_frame(handler)


def outside_compiler(function: Callable[..., Any], *args: Any) -> Any:
    """Call ``function(resume, *args)`` uncompiled, from code that may be under ``torch.compile``.

    ``resume(inner)`` is ``inner``, compiled if the caller would have been.
    """
    handler = _set_frame_handler(None)
    try:
        return function(functools.partial(_resume, handler), *args)
    finally:
        _set_frame_handler(handler)


def _resume(handler: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(_call_compiled, handler, function) if handler else function


def _call_compiled(handler: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if stance().stance == "force_eager":
        return function(*args, **kwargs)
    _set_frame_handler(handler)
    try:
        return _call(function, args, kwargs)
    finally:
        _set_frame_handler(None)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """The frame that is compiled: the compiler would pass over one of torch's own modules."""
    return function(*args, **kwargs)


def is_fx_tracing() -> bool:
    return bool(_is_fx_tracing())


def around_scripting(context: Callable[[Any], contextlib.AbstractContextManager[None]]) -> None:
    """Have ``torch.jit.script`` read each module inside ``context(module)``."""
    create = require("torch.jit._recursive.create_script_module", "wrap()")

    @functools.wraps(create)
    def create_within(module: Any, *args: Any, **kwargs: Any) -> Any:
        with context(module):
            return create(module, *args, **kwargs)

    vars(torch.jit._recursive)["create_script_module"] = create_within


def trace_module_calls() -> None:
    """Have ``torch.compile`` read ``Module.__call__``. It takes what it first finds for torch's."""
    compile_as_usual = torch.compile

    @functools.wraps(compile_as_usual)
    def compiling(*args: Any, **kwargs: Any) -> Any:
        vars(_private("torch._dynamo.variables.nn_module"))["unpatched_nn_module_call"] = None
        return compile_as_usual(*args, **kwargs)

    vars(torch)["compile"] = compiling


def needs_one_graph() -> bool:
    """While tracing, whether a graph break would be an error."""
    return bool(_tracer().one_graph or getattr(_tracer(), "error_on_graph_break", False))


_WRAPPED = (
    "a wrapped model checks each call outside the graph; for fullgraph=True, compile the model and "
    "not the code around it"
)


def break_graph(reason: str = _WRAPPED) -> None:
    """While tracing, leave the present call to run eagerly."""
    torch._dynamo.graph_break(msg=reason)


for _each in (_set_frame_handler, outside_compiler, _call_compiled):
    never_compile_alone(_each, callees=False)
