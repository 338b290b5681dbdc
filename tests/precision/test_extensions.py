"""Operators that the table does not know, custom functions, and grouped matmuls."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.amp import custom_bwd, custom_fwd

from safetrain import MixedPrecision
from tests.guard.rigs import relative_error

library = torch.library.Library("safetrain_tests", "DEF")
library.define("product(Tensor x, Tensor weight) -> Tensor")
library.define("half_only(Tensor x, Tensor y, Tensor gain) -> Tensor")
library.define("half_only_into(Tensor x, Tensor(a!) total) -> ()")
ops = torch.ops.safetrain_tests


def product(x, weight):
    if x.dtype is not weight.dtype:
        raise RuntimeError("no")
    with torch.autocast("cpu", enabled=False):
        return x @ weight.T


def half_only(x, y, gain):
    if x.dtype is torch.float32 or y.dtype is not x.dtype or gain.dtype is not torch.float32:
        raise ValueError("no")
    return (x + y * gain).to(x.dtype)


def half_only_into(x, total):
    total += 1
    if torch.float32 in (x.dtype, total.dtype):
        raise RuntimeError("no")
    total += x


for function in (product, half_only, half_only_into):
    library.impl(function.__name__, function, "CompositeImplicitAutograd")


def gradient_and_precision(model, loss, reference=None, **policy):
    weight = next(model.parameters())
    (expected,) = torch.autograd.grad((reference or loss)(), weight)
    precision = MixedPrecision(model, **policy)
    precision.backward(loss)
    return relative_error(weight.grad, expected), precision


def test_an_operator_that_refuses_a_mixture_runs_and_is_not_counted_as_16_bit():
    torch.manual_seed(0)
    model, x = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 24)]), torch.randn(16, 8)
    error, precision = gradient_and_precision(
        model, lambda: ops.product(model[0](x), model[1].weight).square().mean()
    )
    assert error < 2e-3 and not precision.promoted
    assert precision.summary()["half_fraction"] == 0.25


def test_matmuls_with_autocast_off_are_not_counted_as_16_bit():
    model, x = nn.Linear(8, 8), torch.randn(16, 8)
    precision = MixedPrecision(model)
    precision.backward(lambda: product(model(x).float(), model.weight).square().mean())
    assert precision.summary()["half_fraction"] == 0.5


@pytest.mark.parametrize("policy", [{}, {"dtype": "bf16"}, {"fp32_modules": ["*"]}])
def test_a_kernel_that_refuses_fp32_gets_16_bits_and_is_audited(policy):
    torch.manual_seed(0)
    model, x, gain = nn.Linear(8, 8), torch.randn(16, 8), torch.rand(8)

    def loss(kernel=ops.half_only):
        return kernel(model(x), F.normalize(model(x)), gain).square().mean()

    error, precision = gradient_and_precision(
        model, loss, lambda: loss(lambda x, y, gain: x + y * gain), **policy
    )
    assert error < 0.01 and not precision.promoted
    assert "audit_skipped" not in {event.kind for event in precision.events}


def test_a_kernel_that_writes_does_so_once_and_to_the_callers_tensor():
    total = torch.zeros(2)
    with MixedPrecision(nn.Identity()).autocast():
        for _ in range(2):
            ops.half_only_into(torch.tensor([1.0, 2.0]), total)
    assert total.tolist() == [4, 6]


def test_an_error_that_no_dtype_cures_is_raised_as_it_came():
    with MixedPrecision(nn.Identity()).autocast(), pytest.raises(RuntimeError, match="shapes"):
        ops.product(torch.ones(2, 3), torch.ones(2, 4))


@pytest.mark.parametrize("promoted", [False, True])
def test_a_custom_backward_runs_in_the_dtype_of_its_forward(promoted):
    seen = []

    class Product(torch.autograd.Function):
        @staticmethod
        @custom_fwd(device_type="cpu")
        def forward(ctx, x, weight):
            ctx.save_for_backward(x)
            return x @ weight.T

        @staticmethod
        @custom_bwd(device_type="cpu")
        def backward(ctx, gradient):
            seen.append(gradient.T @ ctx.saved_tensors[0])
            return None, seen[-1]

    class Layer(nn.Linear):
        def forward(self, x):
            return Product.apply(x, self.weight)

    model, x = nn.Sequential(Layer(4, 4)), torch.randn(8, 4)
    error, _ = gradient_and_precision(
        model, lambda: model(x).square().mean(), audit_every=0, fp32_modules=["0"] * promoted
    )
    assert seen[-1].dtype is (torch.float32 if promoted else torch.float16)
    assert error < (1e-6 if promoted else 2e-3)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize(("width", "fraction"), [(16, 1), (12, 0)])
def test_a_grouped_matmul_runs_in_16_bits_where_its_kernel_can(width, fraction, dtype):
    torch.manual_seed(0)
    model, x = nn.ParameterList([torch.randn(3, 32, width)]), torch.randn(20, width)
    offsets = torch.tensor([7, 7, 20], dtype=torch.int32)
    error, precision = gradient_and_precision(
        model, lambda: F.grouped_mm(x, model[0].mT, offs=offsets).square().mean(), dtype=dtype
    )
    assert (1e-5 < error < 0.01) if fraction else error < 1e-6
    assert precision.summary()["half_fraction"] == fraction and not precision.promoted
