import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from safetrain import MixedPrecision, emulation
from safetrain.precision import operators
from tests.cases.judge import flat_gradient
from tests.guard.rigs import relative_error

HALF, WIDE = torch.float16, torch.float32

# Of `h`, a 16-bit activation, and `x`, an fp32 input, both 4 x 8.
EXPRESSIONS = {
    HALF: [
        "x @ x.T", "F.linear(input=x, weight=x)", "torch.einsum('ab,cb->ac', [h, x])",
        "F.conv1d(x, x[..., None, None][:, :4, 0])", "h + h.flip(0)", "2 * h", "1 - h", "h / 3",
        "F.gelu(h)", "F.relu(h, inplace=True)", "F.max_pool3d(h[None, None], 1)", "h.view(-1)[1:]",
        "F.pad(h, (1, 1), mode='reflect')", "torch.cat([h, h])", "h.masked_fill(x > 0, -math.inf)",
        "F.batch_norm(h, x[0].clone(), x[1].abs(), x[2], x[3])", "torch.zeros_like(h) + h",
        "F.scaled_dot_product_attention(x, x, h, attn_mask=-1e9 * torch.ones(4, 4).triu(1))",
        "h.index_add_(0, torch.arange(4), x)", "torch.mm(x, x.T, out=h.new_empty(4, 4))",
    ],
    WIDE: [
        "h * h", "h + 1e-8", "h * 1e5", "h.clamp(min=1e-6)", "h.masked_fill(x > 0, -1e9)", "h + x",
        "h ** 2", "2 ** h", "1 / h", "h.exp()", "h.sum()", "h.mean(dim=0)", "h.var(0)", "h.norm()",
        "h.softmax(-1)", "F.log_softmax(h, -1)", "h.cumsum(0)", "F.normalize(h)", "F.softplus(h)",
        "F.layer_norm(h, (8,), x[0])", "F.group_norm(h, 2)", "F.avg_pool1d(h, 2)",
        "F.mse_loss(h, x)", "torch.fft.rfft(h).real", "torch.linalg.svdvals(h)",
        "F.logsigmoid(h)", "torch.cdist(h, h + 1)", "F.prelu(h, x[0])",
        "torch.special.erfc(h)", "F.interpolate(h[None, None], scale_factor=2.0, mode='bicubic')",
        "torch.cat([h, x])", "torch.lerp(h, x, 0.5)", "torch.where(x > 0, h, x)",
        "x.clone().index_add_(0, torch.arange(4), h)", "torch.exp(h, out=torch.empty(4, 8))",
        "torch.sparse.mm(x.to_sparse(), h.T)", "F.binary_cross_entropy(h.sigmoid(), x.sigmoid())",
    ],
    torch.float64: [
        "x.double() @ x.double().T", "h.sum(dtype=torch.float64)",
        "F.scaled_dot_product_attention(*3 * [x.double()], attn_mask=x[:, :4])",
    ],
}  # fmt: skip


def autocast(**policy):
    return MixedPrecision(nn.Identity(), **policy).autocast()


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize(
    ("dtype", "expression"),
    [(dtype, text) for dtype, texts in EXPRESSIONS.items() for text in texts],
)
def test_an_operator_gives_fp32s_values_in_the_dtype_of_its_class(dtype, expression, gradients):
    torch.manual_seed(0)
    x, h = torch.randn(4, 8), torch.randn(4, 8).half()
    expected = eval(expression, globals(), {"x": x, "h": h.float()})
    with torch.set_grad_enabled(gradients), autocast():
        actual = eval(expression, globals(), {"x": x, "h": h})
    assert actual.dtype is dtype
    torch.testing.assert_close(actual, expected, rtol=4e-3, atol=4e-3, check_dtype=False)


@pytest.mark.filterwarnings("ignore")  # Some of torch's functions are deprecated.
def test_every_name_in_the_table_exists_once_and_no_view_is_widened():
    names = [name for names in operators.TABLE.values() for name in names.split()]
    assert len(names) == len(set(names))
    optional = {"grouped_mm", "scaled_mm", "scaled_grouped_mm", "data", "grad"}
    assert {name for name in names if not operators.spellings(name)} <= optional
    x = torch.ones(2, 2)
    for function, rule in operators.classes().items():
        if rule == "wide" and getattr(torch.Tensor, function.__name__, None) is function:
            try:
                result = function(x)
            except (TypeError, RuntimeError):
                continue
            if isinstance(result, torch.Tensor) and result.layout is torch.strided:
                same = result.data_ptr() == x.data_ptr()
                assert not same or function.__name__ in ("conj_physical", "dequantize"), function


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.AdaptiveAvgPool2d((2, 2)), (1, 1, 256, 256)),
        (nn.AdaptiveAvgPool3d(2), (1, 1, 2, 256, 256)),
    ],
)
def test_average_pooling_of_large_windows_gives_the_right_mean(pool, shape, dtype):
    x = (torch.randn(shape) - 60).to(torch.float16 if dtype == "fp16" else torch.bfloat16)
    with autocast(dtype=dtype):
        pooled = pool(x)
    assert relative_error(pooled, pool(x.double())) < 1e-5


def test_writes_through_views_and_in_place_operators_reach_the_tensor():
    h = torch.zeros(2, 2, dtype=HALF)
    with autocast(fp32_modules=["_loss_"]):
        h[0] = torch.ones(2)
        h.T[0].add_(torch.ones(2))
        F.hardtanh(h, 0.5, 2, inplace=True)
    assert h.tolist() == [[2, 1], [1, 0.5]]


def test_a_promoted_module_that_edits_its_input_edits_the_original():
    relu, h = nn.ReLU(inplace=True), torch.tensor([-1.0, 1.0], dtype=HALF)
    with MixedPrecision(relu, fp32_modules=["ReLU"]).autocast():
        relu(h)
    assert h.tolist() == [0, 1]


def test_a_row_that_is_wholly_masked_by_a_constant_still_attends():
    x = torch.randn(1, 2, 4)
    with autocast():
        result = F.scaled_dot_product_attention(x, x, x, torch.full((2, 2), -1e9))
    assert result.isfinite().all() and result.abs().sum(-1).min() > 0


@pytest.mark.parametrize(
    "draw",
    [torch.randn_like, torch.rand_like, lambda x: torch.empty_like(x).normal_(), torch.bernoulli],
)
def test_random_numbers_do_not_depend_on_the_dtype(draw):
    x = torch.full((64,), 0.5)
    torch.manual_seed(0)
    expected = draw(x)
    torch.manual_seed(0)
    with autocast():
        assert relative_error(draw(x.half()), expected) < 1e-3


def test_a_nan_never_reaches_a_kernel_that_asserts_and_still_drops_the_batch():
    model = nn.Linear(2, 1)
    precision, x = MixedPrecision(model), torch.tensor([[1.0, 1.0], [math.nan, 1.0]])

    def loss():
        with torch.no_grad():
            choice = torch.multinomial(x, 1)
        return model(choice.expand(-1, 2).float()).mean()

    assert precision.backward(loss).isnan()
    with pytest.raises(RuntimeError, match="nan"), torch.no_grad(), precision.autocast():
        torch.multinomial(x, 1)  # Nothing would notice a made-up sample here.


def test_function_transforms_run_under_the_table():
    torch.manual_seed(0)
    model, x = nn.Linear(4, 2), torch.randn(3, 4)
    expected = torch.vmap(torch.func.jacrev(model))(x)
    with MixedPrecision(model).autocast():
        assert relative_error(torch.vmap(torch.func.jacrev(model))(x), expected) < 1e-3


def test_no_device_has_an_autocast_rule_for_what_is_called_with_autocast_on():
    def has_rule(name):
        keys = "AutocastCPU", "AutocastCUDA", "AutocastXPU", "AutocastMPS"
        overloads = (
            getattr(torch.ops.aten, name).overloads() if hasattr(torch.ops.aten, name) else []
        )
        names = {f"aten::{name}.{each}".removesuffix(".default") for each in overloads}
        registered = (torch._C._dispatch_get_registrations_for_dispatch_key(key) for key in keys)
        return any(names.intersection(each) for each in registered)

    assert has_rule("max_pool3d") and has_rule("softplus")
    classes = "activation", "dropout"
    assert not [
        name for each in classes for name in operators.TABLE[each].split() if has_rule(name)
    ]


def test_numpy_is_given_bf16_as_fp32():
    with autocast(dtype="bf16"):
        product = torch.eye(2) @ torch.eye(2)
        assert product.numpy().tolist() == np.asarray(product).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("seed", range(16))
def test_an_attention_layer_gives_the_same_bits_watched_or_not(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    flags = {
        name: rng.random() < 0.5 for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    }
    layer = nn.MultiheadAttention(8, 2, dropout=rng.choice([0, 0.2]), **flags)
    query, other = torch.randn(2, 3, 3, 8)
    key = rng.choice([query, other])
    mask = rng.choice([None, torch.eye(3).bool(), torch.full((3, 3), -1e9).triu()])
    precision = MixedPrecision(layer, audit_every=0, loss_scale={"init": 256})

    def loss():
        return layer(query, key, key, attn_mask=mask, need_weights=False)[0].square().mean()

    gradients = []
    with emulation.forced(native=True):
        for _ in range(19):  # The first batches are watched, to count their arithmetic.
            torch.manual_seed(seed)
            layer.zero_grad()
            precision.backward(loss)
            gradients.append(flat_gradient(layer))
    assert torch.equal(gradients[0], gradients[-1]) and not precision.events
