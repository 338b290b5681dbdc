import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from safetrain import emulation
from safetrain.emulation import cells, convolutions
from safetrain.runtime.tensors import map_tensors, tensors_in
from tests.emulation.calls import CALLS, MASK, QKV, T, call

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=list(CALLS))
FAMILIES = ["linear", "matmul broadcast", "conv2d", "einsum", "attention", "gru"]
every_family = pytest.mark.parametrize("call", [CALLS[name] for name in FAMILIES], ids=FAMILIES)


@pytest.fixture(autouse=True)
def widened_everywhere():
    with emulation.forced(native=False), emulation.forced(native=False, device_type="cuda"):
        yield


def torchs(func, args, kwargs):
    return func(*args, **kwargs)


def derivatives(run, call, dtype, device="cpu", order=1):
    """The call's outputs, then the gradients of their squares, and so on."""
    args, kwargs, leaves = call.build(dtype, device)
    latest = list(tensors_in(run(call.func, args, kwargs)))
    found = list(latest)
    for remaining in reversed(range(order)):
        loss = sum(value.float().square().sum() for value in latest) / 2
        latest = torch.autograd.grad(loss, leaves, create_graph=remaining > 0)
        found += latest
    return found


def assert_near(actual, expected, dtype, roundings):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == dtype
        size = max(theirs.abs().max().item(), 0.1) if theirs.numel() else 0
        tolerance = roundings * torch.finfo(dtype).eps * size
        torch.testing.assert_close(ours.float(), theirs.float(), rtol=0, atol=tolerance)


def test_every_function_in_the_table_has_a_call_here():
    untested = {func.__name__ for func in emulation.MATMULS} - {
        c.func.__name__ for c in CALLS.values()
    }
    # multi_dot's deprecated name, and what tests/precision/test_extensions.py calls.
    assert untested == {"chain_matmul", "_grouped_mm"}


def test_the_table_holds_the_functions_that_a_mode_sees():
    class Recorder(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, 2, 2)
    layers = [nn.Linear(2, 2), nn.Conv1d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1), nn.LSTM(2, 2)]
    for use in [*layers, lambda x: x @ x, lambda x: x.bmm(x), lambda x: torch.tensordot(x, x)]:
        seen = []
        with Recorder():
            use(x)
        assert sum(func in emulation.MATMULS for func in seen) == 1


@every_device
@every_call
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_values_and_gradients_match_torchs_16_bit_kernels(call, dtype, device):
    ours = derivatives(emulation.run, call, dtype, device)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # It has no 16-bit LSTM.
        assert_near(ours, derivatives(torchs, call, dtype, device), dtype, roundings=6)


@every_call
def test_the_result_is_fp32s_rounded_once(call):
    ours = derivatives(emulation.run, call, torch.float16, order=0)
    roundings = 2 if call.func in cells.GATES else 0.5  # A cell's gates round too.
    assert_near(ours, derivatives(torchs, call, torch.float32, order=0), torch.float16, roundings)


@every_call
def test_double_backward_matches_fp32(call):
    with sdpa_kernel(SDPBackend.MATH):  # torch's fused attention has no second derivative.
        ours = derivatives(emulation.run, call, torch.float16, order=2)
        assert_near(ours, derivatives(torchs, call, torch.float32, order=2), torch.float16, 6)


@every_call
def test_only_16_bit_activations_are_saved(call):
    args, kwargs, _ = call.build(torch.float16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        emulation.run(call.func, args, kwargs)
    if call.func is F.scaled_dot_product_attention and saved[-1].dim() == 3:
        saved.pop()  # One fp32 normaliser for each query, as a GPU keeps.
    assert {x.dtype for x in saved if x.is_floating_point()} == {torch.float16}


@every_call
def test_multiply_adds_are_counted_from_shapes(call):
    args, kwargs, _ = call.build(torch.float32)
    result = call.func(*args, **kwargs)
    assert emulation.flops(call.func, args, kwargs, result) == call.multiply_adds


@pytest.mark.parametrize("name", [name for name in CALLS if not name.endswith("_cell")])
def test_the_result_may_be_changed_in_place(name):
    call = CALLS[name]

    def then(activation):
        return lambda *given: map_tensors(activation, emulation.run(*given))

    with sdpa_kernel(SDPBackend.MATH):  # Fused attention needs its result, in fp32 too.
        in_place = derivatives(then(torch.relu_), call, torch.float16)
        assert_near(in_place, derivatives(then(torch.relu), call, torch.float16), torch.float16, 0)


@every_device
@pytest.mark.parametrize("name", ["linear", "bmm", "conv2d", "conv_transpose2d", "einsum"])
@pytest.mark.parametrize(("gain", "seed"), [(1000.0, 0.001), (10.0, 30000.0)])
def test_overflow_happens_where_torchs_kernel_overflows(name, gain, seed, device):
    def infinities(run):
        args, kwargs, leaves = CALLS[name].build(torch.float16, device)
        for leaf in leaves:
            leaf.data.abs_().mul_(gain)  # One sign, so that no order of summation matters.
        result = run(CALLS[name].func, args, kwargs)
        grads = torch.autograd.grad(result, leaves, torch.full_like(result, seed))
        return torch.cat([x.flatten() for x in (result, *grads)]).isinf()

    ours = infinities(emulation.run)
    assert ours.any() and not ours.all()
    assert torch.equal(ours, infinities(torchs))


def test_a_sum_may_pass_the_range_on_its_way():
    x = torch.tensor([[60000.0, 60000.0, -60000.0]], dtype=torch.float16)
    assert emulation.run(F.linear, (x, torch.ones_like(x)), {}).item() == 60000


@pytest.mark.parametrize(
    "name", ["linear", "bmm", "addmm", "conv2d", "conv_transpose2d", "gru_cell"]
)
def test_backward_does_not_repeat_the_forward(name):
    def cost(run, dtype):
        with FlopCounterMode(display=False) as counter:
            derivatives(run, CALLS[name], dtype)
        return counter.get_total_flops()

    assert cost(emulation.run, torch.float16) == cost(torchs, torch.float32) > 0


@every_family
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_same_gradients_and_frees_the_operands(call, reentrant):
    def gradients(wrap):
        args, kwargs, leaves = call.build(torch.float16)

        def block(*_):
            copies = map_tensors(Tensor.clone, args)
            inner.extend(weakref.ref(x) for x in tensors_in(copies))
            return next(tensors_in(emulation.run(call.func, copies, kwargs)))

        inner = []
        result = wrap(block, *leaves)
        alive = any(reference() is not None for reference in inner)
        result.sum().backward()
        return [leaf.grad for leaf in leaves], alive

    ours, alive = gradients(lambda *given: checkpoint(*given, use_reentrant=reentrant))
    assert not alive
    assert_near(ours, gradients(lambda block, *_: block())[0], torch.float16, 0)


@every_family
@pytest.mark.parametrize("order", [1, 2])
def test_backward_is_the_same_with_autocasts_flag_on(call, order):
    def run(*given):
        with torch.autocast("cpu", enabled=False):
            return emulation.run(*given)

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(run, call, torch.float16, order=order)
        with torch.autocast("cpu", torch.bfloat16):
            assert_near(derivatives(run, call, torch.float16, order=order), expected, torch.half, 0)


@every_family
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_trainings_values(call, context):
    with context():
        ours = derivatives(emulation.run, call, torch.float16, order=0)
    assert not ours[0].requires_grad
    assert_near(ours, derivatives(emulation.run, call, torch.float16, order=0), torch.float16, 0.5)


@every_call
def test_each_operand_alone_gets_the_same_gradient(call):
    def gradient(index, others):
        args, kwargs, leaves = call.build(torch.float16)
        for leaf in leaves:
            leaf.requires_grad_(others or leaf is leaves[index])
        result = next(tensors_in(emulation.run(call.func, args, kwargs)))
        return torch.autograd.grad(result.sum(), leaves[index])

    for index in range(len(call.build(torch.float16)[2])):
        assert_near(gradient(index, False), gradient(index, True), torch.float16, 0.5)


@pytest.mark.parametrize("func", [torch.matmul, torch.inner, F.scaled_dot_product_attention])
def test_an_operand_passed_twice_gets_both_gradients(func):
    def gradient(run, dtype):
        x = (torch.arange(9.0).view(1, 1, 3, 3) / 8).to(dtype).requires_grad_()
        count = 3 if func is F.scaled_dot_product_attention else 2
        return torch.autograd.grad(run(func, (x,) * count, {}).sum(), x)

    assert_near(gradient(emulation.run, torch.half), gradient(torchs, torch.float), torch.half, 2)


def two_layer_gru(x, run):
    weights = [w.detach().half().to(x.dtype) for w in nn.GRU(4, 4, 2).parameters()]
    state = torch.zeros(2, 3, 4, dtype=x.dtype)
    return run(torch.gru, (x, state, weights, True, 2, 0.5, True, False, False), {})[0]


def dropped_attention(x, run):
    return run(F.scaled_dot_product_attention, (x, x, x), {"dropout_p": 0.5})


@pytest.mark.parametrize("model", [two_layer_gru, dropped_attention])
def test_dropout_draws_fp32s_masks_once(model):
    def outcome(run, dtype):
        torch.manual_seed(0)
        x = torch.randn(2, 3, 4).half().to(dtype).requires_grad_()
        result = model(x, run)
        between = torch.rand(4)
        grad = torch.autograd.grad(result.sum(), x)
        return [result, *grad], torch.cat([between, torch.rand(4)])

    ours, our_draws = outcome(emulation.run, torch.float16)
    theirs, their_draws = outcome(torchs, torch.float32)
    assert_near(ours, theirs, torch.float16, 2)
    assert torch.equal(our_draws, their_draws)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("reorders", [False, True])
def test_a_convolution_keeps_its_inputs_memory_format(layout, reorders, monkeypatch):
    def laid_out(func, args, kwargs):
        x = args[0].clone(memory_format=layout)
        x.register_hook(seen.append)
        seen.append(emulation.run(func, (x, *args[1:]), kwargs))
        return seen[-1]

    monkeypatch.setattr(convolutions, "_AVX512", reorders)
    seen, large = [], call(0, F.conv2d, T(1, 2, 48, 48), T(64, 2, 3, 3), T(64))
    ours = derivatives(laid_out, large, torch.float16)
    assert [x.is_contiguous(memory_format=layout) for x in seen] == [True, True]
    assert_near(ours, derivatives(torchs, large, torch.float32), torch.float16, 1)


@pytest.mark.parametrize("func", [F.linear, torch.matmul])
def test_a_transposed_batch_takes_one_product_not_one_for_each_item(func):
    x, weight = (torch.ones(size).half().requires_grad_() for size in ((3, 2, 4), (4, 4)))
    with FlopCounterMode(display=False) as counter:
        result = emulation.run(func, (x.transpose(0, 1), weight), {})
        result.backward(x.detach().transpose(0, 1))
    assert set(counter.get_flop_counts()["Global"]) == {torch.ops.aten.mm}


def test_attention_with_a_row_masked_out_gives_fp32s_zeros():
    masked = call(0, F.scaled_dot_product_attention, *QKV, MASK.roll(1, 0) & MASK.roll(1, 1))
    ours = derivatives(emulation.run, masked, torch.float16)
    assert not ours[0][:, :, 1].any()
    assert_near(ours, derivatives(torchs, masked, torch.float32), torch.float16, 2)


@pytest.mark.parametrize("name", ["linear by keyword", "conv2d", "einsum"])
def test_it_compiles_as_one_graph_that_saves_16_bit_operands(name):
    def pack(x):
        saved.add(x.dtype)
        return x

    torch.compiler.reset()
    compiled, saved = torch.compile(emulation.run, fullgraph=True, backend="aot_eager"), set()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        derivatives(compiled, CALLS[name], torch.float16, order=0)
    assert saved == {torch.float16}
    eager = derivatives(emulation.run, CALLS[name], torch.float16)
    assert_near(derivatives(compiled, CALLS[name], torch.float16), eager, torch.float16, 1)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("sparse", [Tensor.to_sparse, Tensor.to_sparse_csr])
def test_a_sparse_operand_multiplies_like_a_dense_one(sparse):
    adjacency, x = torch.eye(3).roll(1, 0).half(), torch.randn(3, 2).half().requires_grad_()
    result = emulation.run(torch.mm, (sparse(adjacency), x), {})
    assert torch.equal(result, x.roll(1, 0))
    assert torch.equal(torch.autograd.grad(result, x, result)[0], x)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_function_transforms_pass_through():
    weight, x = torch.randn(3, 4).half().requires_grad_(), torch.randn(5, 4).half()

    def layer(x):
        return emulation.run(F.linear, (x, weight), {})

    assert torch.equal(torch.vmap(torch.func.jacrev(layer))(x), weight.expand(5, 3, 4))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        assert torch.equal(*torch.autograd.forward_ad.unpack_dual(layer(dual)))


@pytest.mark.parametrize(
    ("func", "shapes", "options", "words"),
    [
        (F.linear, [(2, 3), (4, 5)], {}, "cannot be multiplied"),
        (torch.gru_cell, [(2, 3), (1, 4), (12, 3), (12, 4)], {}, "batch size"),
        (torch.mm, [(2, 2, 2), (2, 2)], {}, "must be a matrix"),
        (F.conv2d, [(3, 3), (1, 1, 1, 1)], {}, r"Expected 3D \(unbatched\) or 4D"),
        (F.conv_transpose2d, [(3, 3), (1, 1, 1, 1)], {}, r"Expected 3D \(unbatched\) or 4D"),
        (F.conv1d, [(1, 1, 4), (1, 1, 3)], {"padding": "same", "stride": 2}, "strided"),
        (F.conv1d, [(1, 1, 4), (1, 1, 3)], {"padding": "full"}, "Invalid padding"),
    ],
)
def test_a_mistake_gets_torchs_own_error(func, shapes, options, words):
    operands = tuple(torch.ones(shape).half().requires_grad_() for shape in shapes)
    with pytest.raises(RuntimeError, match=words):
        emulation.run(func, operands, options)


def test_out_receives_the_result():
    x, out = torch.eye(2).half(), torch.zeros(2, 2).half()
    emulation.run(torch.mm, (x, x), {"out": out})
    assert torch.equal(out, x)
