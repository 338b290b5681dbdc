"""Writes: sums that must keep growing, masks, ``out=``, running statistics and complex views."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from safetrain import MixedPrecision
from tests.guard.rigs import relative_error

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
both = pytest.mark.parametrize("dtype", DTYPES)


def autocast(**policy):
    return MixedPrecision(nn.Identity(), **policy).autocast()


def one_at_a_time(total, index, ones):
    for one in ones[::10]:
        total += one
    return total.mul_(10)


def one_edge_at_a_time(total, index, ones):
    for _ in range(300):
        total.index_add_(0, index[:1], ones[:1])
    return total


def by_products(total, index, ones):
    for _ in range(300):
        total.addmv_(torch.ones(2, 1), ones[:1])
    return total


def into_a_slice(total, index, ones):
    for one in ones[::10]:
        total[:1] += one
        total[1:] -= one
    return total.mul_(10)


@both
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "gather",
    [
        lambda total, index, ones: total.index_add_(0, index, ones),
        lambda total, index, ones: total.scatter_add_(0, index, ones),
        lambda total, index, ones: total.scatter_reduce_(0, index, ones, "sum"),
        lambda total, index, ones: total.index_put_((index,), ones, accumulate=True),
        lambda total, index, ones: total.index_put_((index,), ones, True),
        lambda total, index, ones: total.index_put((index,), ones, accumulate=True),
        lambda total, index, ones: total.put_(index, ones, accumulate=True),
        one_edge_at_a_time,
        by_products,
        one_at_a_time,
        into_a_slice,
    ],
)
def test_a_sum_in_place_keeps_growing(gather, context, dtype):
    index, ones, start = torch.zeros(3000, dtype=torch.long), torch.ones(3000), torch.ones(2) * 4096
    expected = gather(start.clone(), index, ones)
    with context(), autocast(dtype=dtype):
        actual = gather(start.to(DTYPES[dtype]), index, ones.to(DTYPES[dtype]))
    assert relative_error(actual, expected) < 1.5 * torch.finfo(DTYPES[dtype]).eps


@both
@pytest.mark.parametrize("seed", range(4))
def test_a_running_sum_follows_fp32_whatever_else_writes_to_it(seed, dtype):
    def run(kind):
        rng, step = random.Random(seed), torch.full((6,), 0.25, requires_grad=True)
        total = torch.full((6,), 600.0, dtype=kind)
        for _ in range(150):
            total += step.to(kind)
            if (draw := rng.random()) < 0.02:
                total[rng.randrange(6)] = 0
            elif draw < 0.04:
                total.data[rng.randrange(6)] = 512
        return total, *torch.autograd.grad(total.sum(), step)

    expected = run(torch.float32)
    with autocast(dtype=dtype):
        actual = run(DTYPES[dtype])
    eps = torch.finfo(DTYPES[dtype]).eps
    torch.testing.assert_close(actual, expected, rtol=eps, atol=0, check_dtype=False)


@both
def test_a_hubs_degree_is_counted_with_no_audit(dtype):
    torch.manual_seed(0)
    model, x = nn.Linear(4, 8), torch.randn(6010, 4) + 1
    receiver = torch.tensor([0] * 6000 + [1] * 10)

    def loss():
        message = model(x).relu()
        total = message.new_zeros(2, 8).index_add_(0, receiver, message)
        degree = message.new_zeros(2).index_add_(0, receiver, message.new_ones(len(x)))
        return (total / degree[:, None]).square().mean()

    (expected,) = torch.autograd.grad(loss(), model.weight)
    precision = MixedPrecision(model, dtype=dtype, audit_every=0)
    precision.backward(loss)
    assert relative_error(model.weight.grad, expected) < 0.02 and not precision.promoted


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("converted", [False, True])
def test_a_large_mask_hides_scores_as_in_fp32_and_promotes_nothing(converted, compiled):
    torch.manual_seed(0)
    model, x = nn.Linear(16, 16), torch.randn(8, 16)
    shown = torch.ones(8, 8).tril().bool()
    shown[-1] = False

    def loss():
        hidden, mask = model(x), torch.where(shown, 0.0, -1e10)
        scores = hidden @ hidden.T
        scores[:, 3] = -math.inf
        scores += mask.type(scores.dtype) if converted else mask
        return (scores.softmax(-1) @ hidden).square().mean()

    (expected,) = torch.autograd.grad(loss(), model.weight)
    precision = MixedPrecision(model, audit_every=0, loss_scale={"init": 256})
    precision.backward(
        torch.compile(loss, backend="aot_eager", fullgraph=True) if compiled else loss
    )
    assert relative_error(model.weight.grad, expected) < 5e-3 and not precision.events


def test_a_large_value_that_is_no_mask_is_still_an_overflow():
    model = nn.Linear(2, 2)
    precision = MixedPrecision(model, audit_every=0)
    loss = precision.backward(lambda: model(torch.ones(2)).add_(torch.full((2,), -1e5)).mean())
    assert loss.item() == pytest.approx(-1e5, abs=2)


def test_out_rounds_the_result_and_not_the_sources():
    x, out = torch.tensor([70000.0, 2049.0]), torch.empty(0, dtype=torch.float16)
    largest = torch.empty((), dtype=torch.float16), torch.empty((), dtype=torch.long)
    with autocast():
        assert torch.remainder(x, 16, out=out) is out
        found = torch.max(torch.tensor([2048.0, 2049.0]), 0, out=largest)
    assert out.tolist() == [0, 1] and found.indices is largest[1] and largest[1] == 1


@pytest.mark.parametrize("norm", [nn.InstanceNorm1d, nn.BatchNorm1d])
def test_running_statistics_are_written_once_through_a_replay(norm):
    torch.manual_seed(0)
    x, model = 1e5 * torch.randn(2, 3, 4), nn.Linear(4, 4)
    function = F.instance_norm if norm is nn.InstanceNorm1d else F.batch_norm
    expected, actual = torch.zeros(2, 3), torch.zeros(2, 3, dtype=torch.bfloat16)
    function(model(x), *expected, None, None, True)
    precision = MixedPrecision(model, audit_every=0)
    precision.backward(lambda: function(model(x), *actual, None, None, True)[..., 0].mean())
    assert precision.promoted and relative_error(actual[0], expected[0]) < 0.01


@both
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_writes_pass_both_ways_through_a_complex_view(context, dtype):
    def run(kind):
        pairs = torch.tensor([[1.0, 2.0], [3.0, 4.0]], dtype=kind)
        torch.view_as_complex(pairs)[0].mul_(1j)
        row = torch.view_as_complex(pairs)[1]
        pairs[1, 0] = 7
        return pairs.tolist(), row.item()

    with context(), autocast(dtype=dtype):
        assert run(DTYPES[dtype]) == run(torch.float32) == ([[-2, 1], [7, 4]], 7 + 4j)
