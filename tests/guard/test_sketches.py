import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from safetrain import MixedPrecision
from safetrain.guard.audit import sketches
from tests.cases.doors import DOORS
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.guard.rigs import relative_error


def a_few_rows(rows, columns):
    return torch.zeros(rows, columns).index_copy(
        0, torch.randperm(rows)[:2], torch.randn(2, columns)
    )


# Each with the most that an estimate may be off, as a factor.
DIFFERENCES = {
    "noise": (torch.randn, 1.15),
    "rank one": (lambda rows, columns: torch.randn(rows, 1) * torch.randn(columns), 1.8),
    "constant": (torch.ones, 1.8),
    "a few rows": (a_few_rows, 1.8),
    "one element": (
        lambda r, c: F.one_hot(torch.randint(r * c, ()), r * c).view(r, c) * 1.0,
        1.001,
    ),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_sketch_keeps_the_distance_between_two_gradients(name):
    draw, factor = DIFFERENCES[name]
    torch.manual_seed(0)
    for rows, columns in [(64, 64), (256, 256), *torch.randint(2, 300, (60, 2)).tolist()]:
        gradient, difference = torch.randn(rows, columns), draw(rows, columns)
        # Two projections, as of two audits, and two layouts.
        one = sketches.Projection()(gradient.T.contiguous().T)
        other = sketches.Projection()(gradient + difference)
        assert 1 / factor < (one.values - other.values).norm() / difference.norm() < factor
        assert len(one.values) < 1100 + 2 * math.isqrt(rows * columns)
        torch.testing.assert_close(one.same_norm.norm(), gradient.norm())


def test_a_lost_gradient_is_wholly_wrong_whatever_the_estimate():
    assert sketches.distance(0.6, 0.0, 1.0) == sketches.distance(1.4, 0.0, 1.0) == 1


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("door", DOORS)
def test_an_error_in_two_rows_of_a_large_embedding_is_neither_missed_nor_invented(
    door, is_faulty, sparse
):
    def forward(m, tokens, time):
        return (
            m.head(m.rest(time / 3e4))
            + (m.table(tokens) * m.angle(time).sin()).sum(1, keepdim=True) / 100
        )

    torch.manual_seed(0)
    angle = nn.Linear(1, 8).requires_grad_(False)
    layers = {"table": nn.Embedding(5000, 8, sparse=sparse), "rest": nn.Linear(1, 64)}
    model = Net(forward, angle=angle, head=nn.Linear(64, 8), **layers)
    tokens, time = torch.tensor([1234, 4321]), torch.rand(2, 1) * (3e4 if is_faulty else 3)
    precision = DOORS[door](model)
    precision.backward(lambda: model(tokens, time).square().mean())
    assert precision.promoted == ["angle"] * is_faulty


def test_a_gradient_that_arrives_in_parts_is_compared_whole():
    def forward(m, x):
        for _ in range(3):
            x = checkpoint(m.shared, x, use_reentrant=True).tanh()
        return x.square().mean()

    torch.manual_seed(0)
    model, x = Net(forward, shared=nn.Linear(64, 64)), torch.randn(8, 64, requires_grad=True)
    precision = MixedPrecision(model)
    precision.backward(lambda: model(x))
    found = flat_gradient(model)
    model.zero_grad()
    model(x).backward()
    assert relative_error(found, flat_gradient(model)) < 0.01
    assert {event.kind for event in precision.events} <= {"rescaled"}
