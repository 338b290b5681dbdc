"""CUDA graphs that the user makes, by hand or with ``mode="reduce-overhead"``."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.cuda import make_graphed_callables

import safetrain
from tests.probes.training import Setup, brief, mlp, mse, relative


def graphed_callables(probe):
    """A block graphed in fp32 and then wrapped: its static outputs and gradients are reused."""

    def one_block():
        model = nn.Sequential(nn.Linear(64, 64), mlp(64, 64), nn.Linear(64, 16)).cuda()
        make_graphed_callables(model[1], (probe.randn(128, 64).requires_grad_(),))
        return model

    def whole():
        return make_graphed_callables(mlp().cuda(), (probe.randn(128, 64),))

    probe.compare("one block", Setup(one_block, probe.regression()))
    probe.compare("whole model", Setup(whole, probe.regression()))


def graph_capture(probe):
    """Capturing a wrapped call must either work or raise an error that names the cause."""
    torch.manual_seed(0)
    model, x = mlp().cuda(), probe.randn(128, 64)
    exact = model(x).detach()
    safetrain.wrap(model)
    try:
        error = relative(make_graphed_callables(model, (x.clone(),))(x).detach(), exact)
    except Exception as failure:
        first = failure.__context__ or failure
        named = any(word in f"{failure} {first}" for word in ("safetrain", "wrapped"))
        probe.note(brief(first), fault=not (named or isinstance(first, safetrain.SafetrainError)))
    else:
        probe.note(f"captured, with an error of {error:.2g}", fault=error > 0.02)


def _reduce_overhead(model):
    """On a CPU, only the compiler's own path is exercised."""
    torch.compiler.reset()
    if next(model.parameters()).is_cuda:
        return torch.compile(model, mode="reduce-overhead")
    return torch.compile(model, backend="aot_eager")


def _normed():
    return nn.Sequential(nn.Linear(64, 16), nn.LayerNorm(16))  # An fp32 output is not copied.


def _compare_compiled_inside(probe, label, loss, **policy):
    setup = Setup(_normed, probe.regression(), loss, before_wrap=_reduce_overhead, policy=policy)
    probe.compare(label, setup, doors=("wrap",), reference={"before_wrap": lambda model: model})


def reduce_overhead_loss(probe):
    """Calling the compiled model again, as an audit does, frees the outputs of its last call."""
    _compare_compiled_inside(probe, "wrap(compile(model))", mse)


def reduce_overhead_two_calls(probe):
    """That call also overwrites what the step's other call has saved. Here outputs are cloned."""

    def loss(model, x, y):
        out = model(x).clone() * model(x.flip(0) * 0.5).clone()
        return F.mse_loss(out.float(), y), out

    _compare_compiled_inside(probe, "wrap(compile(model))", loss)
    # With no audits the graphs are recorded by the overflow, and an overwrite would be silent.
    _compare_compiled_inside(probe, "no audits", loss, audit_every=0)


def reduce_overhead_outside(probe):
    setup = Setup(_normed, probe.regression(), after_wrap=_reduce_overhead)
    probe.compare("compile(wrap(model))", setup, reference={"after_wrap": lambda model: model})


PROBES = (
    graphed_callables,
    graph_capture,
    reduce_overhead_loss,
    reduce_overhead_two_calls,
    reduce_overhead_outside,
)
