"""What only a real GPU shows: TF32, cuDNN's RNNs, flash attention and kernels that assert."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from safetrain import MixedPrecision
from tests.cases.device import is_simulated
from tests.guard.rigs import relative_error

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or is_simulated() or torch.cuda.get_device_capability() < (8, 0),
    reason="needs a real CUDA device with TF32",
)
LAYERS = {
    "convolution": (lambda: nn.Conv2d(64, 64, 3), (8, 64, 32, 32)),
    "transposed": (lambda: nn.ConvTranspose2d(64, 64, 3), (8, 64, 32, 32)),
    "linear": (lambda: nn.Linear(256, 256), (4, 64, 256)),
    "lstm": (lambda: nn.LSTM(256, 256), (4, 64, 256)),
}


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    unchanged = torch.backends.cudnn.allow_tf32 and torch.backends.cuda.matmul.allow_tf32
    torch.set_float32_matmul_precision("highest")
    assert unchanged


def results(model, x, precision=None):
    """The output, and the gradients of the input and of the first weight."""
    x, seen = x.clone().requires_grad_(), []

    def loss():
        y = model(x)
        seen.append(y[0] if isinstance(y, tuple) else y)
        return seen[-1].square().mean()

    model.zero_grad()
    precision.backward(loss) if precision else loss().backward()
    return seen[-1], x.grad, next(model.parameters()).grad


def errors(model, x, precision=None):
    exact = results(copy.deepcopy(model).double(), x.double())
    return [
        float(relative_error(*each))
        for each in zip(results(model, x, precision), exact, strict=True)
    ]


def kinds(precision):
    return {event.kind for event in precision.events}


@pytest.mark.parametrize("name", LAYERS)
def test_a_promoted_layer_is_true_fp32_and_other_code_keeps_tf32(name, tf32):
    torch.manual_seed(0)
    model, x = LAYERS[name][0]().cuda(), torch.randn(LAYERS[name][1], device="cuda")
    assert max(errors(model, x, MixedPrecision(model, fp32_modules=["*"], audit_every=0))) < 3e-5
    assert max(errors(model, x)) > 1e-4


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(16, 32, 2, bidirectional=True),
        lambda: nn.LSTM(16, 32, 2, proj_size=8),
        lambda: nn.GRU(16, 7, 3, bias=False),
        lambda: nn.RNN(16, 5),
    ],
)
def test_cudnn_finds_an_rnns_weights_flat(build, dtype):
    torch.manual_seed(0)
    model, x = build().cuda(), torch.randn(6, 4, 16, device="cuda")
    precision = MixedPrecision(model, dtype=dtype, audit_every=0)
    for _ in range(2):
        exact = results(model, x)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = results(model, x, precision)
        assert not [each for each in caught if "contiguous chunk" in str(each.message)]
        assert actual[0].dtype is not torch.float32
        assert max(map(relative_error, actual, exact)) < 0.05
        model.flatten_parameters()


def flash(query, key, value):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return F.scaled_dot_product_attention(query, key, value)


def flash_operator(query, key, value):
    return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]


@pytest.mark.parametrize("promoted", [False, True])
@pytest.mark.parametrize("kernel", [flash, flash_operator])
def test_flash_attention_gets_16_bits_and_is_audited(kernel, promoted):
    torch.manual_seed(0)
    model, x = nn.Linear(64, 64).cuda(), torch.randn(2, 4, 32, 64, device="cuda")

    def loss(kernel=kernel):
        query = F.layer_norm(model(x), (64,))
        key = model(x[:, :2]).repeat_interleave(2, 1)
        return kernel(query, key, key).square().mean()

    (expected,) = torch.autograd.grad(loss(F.scaled_dot_product_attention), model.weight)
    precision = MixedPrecision(model, fp32_modules=["_loss_"] * promoted)
    precision.backward(loss)
    assert relative_error(model.weight.grad, expected) < 0.02
    assert not precision.promoted and "audit_skipped" not in kinds(precision)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_grouped_matmul_takes_groups_of_any_size(dtype):
    torch.manual_seed(0)
    model, x = nn.ParameterList([torch.randn(3, 32, 16)]).cuda(), torch.randn(20, 16).cuda()
    offsets = torch.tensor([7, 9, 20], dtype=torch.int32).cuda()

    def loss():
        return F.grouped_mm(x, model[0].mT, offs=offsets).square().mean()

    (expected,) = torch.autograd.grad(loss(), model[0])
    precision = MixedPrecision(model, dtype=dtype)
    precision.backward(loss)
    assert relative_error(model[0].grad, expected) < 0.01
    assert precision.summary()["half_fraction"] == 1


# Last, as a failure here leaves the device unusable.
@pytest.mark.parametrize("gain", [1e6, math.nan])
@pytest.mark.parametrize(
    "head",
    [
        lambda y: y.gather(1, (y[:, :1].clamp(-1, 1) + 2).long() - 1),
        lambda y: y[:, torch.bucketize(y[0].clamp(-1, 1), torch.linspace(-2, 2, 5).cuda())],
        lambda y: F.cross_entropy(y, (y[:, 0].clamp(-1, 1) + 2).long()),
        lambda y: F.binary_cross_entropy(y.sigmoid(), y.detach().sigmoid().flip(0)),
        lambda y: y * torch.empty_like(y).bernoulli_(y.detach().sigmoid()),
        lambda y: y * torch.poisson(y.detach().exp()),
        lambda y: y.gather(1, y.softmax(1).multinomial(1)),
    ],
)
def test_a_nan_trips_no_assert(head, gain):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 5)).cuda()
    precision, x = MixedPrecision(model), gain * torch.randn(16, 4, device="cuda")
    precision.backward(lambda: head(model(x)).mean())
    torch.cuda.synchronize()
    assert precision.dropped == math.isnan(gain)
