"""These fail if torch changes the compiler's private parts that ``compat.compiler`` uses."""

import copy
import functools
import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from safetrain import MixedPrecision, emulation
from safetrain.precision.mode import active_mode
from tests.cases.judge import flat_gradient
from tests.cases.models import CASES
from tests.guard.rigs import BEYOND_HALF, Rig, relative_error, with_codes


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(module):
    return torch.compile(module, fullgraph=True, backend="aot_eager")


def test_a_compiled_model_is_repaired_at_one_recompilation():
    # A replay would rewind a list: Lightning, once imported, leaves the backend on the module.
    counting = CompileCounterWithBackend("aot_eager")
    attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    rig = Rig(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), attention, nn.Linear(8, 1)))
    compiled = torch.compile(rig.model, fullgraph=True, backend=counting)
    precision, counts = MixedPrecision(compiled, rig.optimizer), []
    for gain in (1, 1, BEYOND_HALF, 1):
        rig.optimizer.zero_grad()
        precision.backward(lambda gain=gain: rig.loss(gain, model=compiled))
        assert rig.gradient_error(gain) < 0.01 and precision.step()
        counts.append(counting.frame_count)
    assert counts == [1, 1, 2, 2] and precision.promoted == ["0"]
    assert 0.9 < precision.summary()["half_fraction"] < 1


def test_the_mode_is_off_inside_a_graph_and_on_around_it():
    seen = []

    def note(where):
        seen.append((where, active_mode() is not None))

    def compiler(where):
        def compile_graph(graph, inputs):
            return make_boxed_func(lambda *args: note(where) or graph(*args))

        return compile_graph

    backend = aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))
    rig = Rig(audit_every=0)
    tail = torch.compile(rig.model[1:], fullgraph=True, backend=backend)

    def model(x):
        hidden = rig.model[0](x)
        hidden.register_hook(lambda _: note("upstream"))
        output = tail(hidden)
        note("downstream")
        return output

    for _ in range(2):
        seen.clear()
        rig.precision.backward(lambda: rig.loss(weight=0.1, model=model))
    assert seen == [
        ("forward", False),
        ("downstream", True),
        ("backward", False),
        ("upstream", True),
    ]


@pytest.mark.parametrize("native", [True, False])
def test_an_fp32_place_has_fp32s_gradient(native):
    rig = Rig(fp32_modules=["*"], audit_every=0)
    with emulation.forced(native=native):
        rig.precision.backward(lambda: rig.loss(model=compiled(rig.model)))
    assert rig.gradient_error() < 1e-6


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_a_compiled_block_repeats_it_in_16_bits(reentrant):
    rig = Rig()
    block = compiled(rig.model[1:])

    def model(x):
        return checkpoint(block, rig.model[0](x), use_reentrant=reentrant)

    rig.precision.backward(lambda: rig.loss(weight=0.1, model=model))
    assert 1e-5 < rig.gradient_error(weight=0.1) < 0.01 and not rig.precision.events


@pytest.mark.parametrize(
    ("backend", "native"), [("eager", True), ("aot_eager", True), ("aot_eager", False)]
)
def test_a_checkpoint_inside_a_graph_follows_the_table_and_can_be_repaired(backend, native):
    attention = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    rig = Rig(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), attention, nn.Linear(8, 1)))

    @torch.compile(backend=backend, fullgraph=True)
    def model(x):
        return checkpoint(rig.model, x, use_reentrant=False)

    with emulation.forced(native=native):
        for gain in (1, BEYOND_HALF):
            rig.optimizer.zero_grad()
            rig.precision.backward(lambda gain=gain: rig.loss(gain, 0.1, model))
            assert 1e-5 < rig.gradient_error(gain, 0.1) < 0.01
    assert [event.kind for event in rig.precision.events] == ["promoted"]


@pytest.mark.parametrize("block", [True, False])
def test_eager_code_between_graphs_is_not_compiled_operator_by_operator(block):
    @torch.compiler.disable(recursive=False)
    def between(x):
        return x + torch.zeros(x.shape, device=x.device, dtype=x.dtype)

    rig = Rig()
    model = torch.compile(lambda x: rig.model[1:](between(rig.model[0](x))), backend="aot_eager")
    loss = functools.partial(rig.loss, weight=0.1, model=model)
    rig.precision.backward(rig.precision.autocast()(loss)() if block else loss)
    assert 1e-5 < rig.gradient_error(weight=0.1) < 0.01 and not rig.precision.events


def test_an_error_is_found_although_fused_kernels_do_not_overflow_as_the_audit_does():
    case = CASES["sigmoid_then_bce"]()
    twin, model = copy.deepcopy(case.model), torch.compile(case.model, fullgraph=True)
    MixedPrecision(model).backward(lambda: model(*case.batch))
    twin(*case.batch).backward()
    assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01


def test_code_that_cannot_be_compiled_raises_the_compilers_error():
    @compiled
    def model(x):
        torch._dynamo.graph_break()
        return rig.model(x)

    rig = Rig()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        rig.precision.backward(lambda: rig.loss(model=model))


@pytest.mark.parametrize(
    "update",
    [
        lambda m: m.codes.add_(1),
        lambda m: m.codes.data.add_(1),
        lambda m: m.codes[:].add_(1),
        lambda m: m.codes.__setitem__(slice(None), m.codes + 1),
        lambda m: torch._foreach_add_((m.codes,), 1),
        lambda m: torch.add(m.codes, 1, out=m.codes),
    ],
)
def test_a_parameter_that_a_graph_updates_moves_once_and_not_for_a_bad_batch(update):
    rig = Rig(with_codes(update))
    codes = rig.model.codes
    model = compiled(rig.model)
    for gain in (1, math.nan):
        rig.precision.backward(lambda gain=gain: rig.loss(gain, model=model))
    assert rig.precision.dropped and codes.tolist() == [1, 1]


def test_a_compiled_step_around_backward_stays_in_16_bits():
    rig = Rig()

    @torch.compile(backend="aot_eager")
    def step(x):
        rig.precision.backward(lambda: 0.1 * (rig.model(x) - rig.y).square().mean())

    step(rig.x)
    assert 1e-5 < rig.gradient_error(weight=0.1) < 0.01 and not rig.precision.events
