"""What a healthy call spends on state grows with its work, counted in lines and in items read."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import safetrain
from safetrain.compat import cpython
from safetrain.runtime.listing import Listing
from tests.cases.doors import DOORS

STATE = "guard/state/", "runtime/listing", "precision/tree", "precision/storage", "/boundary"


class Stack(nn.Module):
    def __init__(self, depth, pictures=()):
        super().__init__()
        blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(depth))
        self.blocks, self.pictures = nn.ModuleList(blocks), pictures

    def encode(self, x):
        for block in self.blocks[:]:  # A slice is a new module, as in many language models.
            x = x + block(x)
        return x

    def forward(self, x):
        return self.encode(x)


@pytest.fixture
def cost(monkeypatch):
    """Of a step: the lines run where state is handled, and the items that were compared in C."""
    counts, ids = {}, cpython.ids

    def counted_ids(values):
        counts["items"] += len(values)
        return ids(values)

    def on_line(frame, event, value):
        counts["lines"] += event == "line"
        return on_line

    def on_call(frame, event, value):
        file = frame.f_code.co_filename
        # An observer of operators is called once for each of them.
        is_observer = frame.f_code.co_name.startswith("on_") or file.endswith("writes.py")
        return on_line if any(each in file for each in STATE) and not is_observer else None

    def measure(step):
        for _ in range(9):  # Until it is trusted.
            step()
        counts.update(lines=0, items=0)
        with monkeypatch.context() as patch:
            patch.setattr(cpython, "ids", counted_ids)
            outer = sys.gettrace()
            sys.settrace(on_call)
            try:
                step()
            finally:
                sys.settrace(outer)
        assert counts["lines"] and counts["items"]
        return dict(counts)

    return measure


def step_of(door, model, function):
    precision, x = DOORS[door](model, audit_every=0), torch.randn(8, 4)
    return lambda: precision.backward(lambda: function(x).square().mean())


@pytest.mark.parametrize("door", DOORS)
def test_ten_times_the_parts_behind_a_method_cost_ten_times_as_much(door, cost):
    small, large = (cost(step_of(door, each, each.encode)) for each in (Stack(3), Stack(30)))
    assert large["lines"] <= 11 * small["lines"]
    assert large["items"] <= 11 * small["items"]


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_call_of_a_part_costs_the_same_in_a_larger_model(has_grad, cost):
    x, models = torch.randn(8, 4), [safetrain.wrap(Stack(n), audit_every=0) for n in (2, 40)]
    with torch.set_grad_enabled(has_grad):
        small, large = (cost(lambda: each.blocks[1](x)) for each in models)
    assert large == small


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("zeros", [torch.zeros, np.zeros])
def test_no_loop_over_modules_or_held_pictures_runs_in_python(zeros, door, cost):
    pictures = [zeros((3, 32, 32)) for _ in range(1000)]
    models = Stack(2, pictures[:30]), Stack(2, pictures)
    models[1].unused = nn.Sequential(*(nn.Linear(1, 1) for _ in range(50)))
    small, large = (cost(step_of(door, each, each)) for each in models)
    assert large["lines"] == small["lines"]


@pytest.mark.parametrize("door", DOORS)
def test_counters_rebound_tensors_and_modes_need_no_new_walk(door, cost):
    class Noting(Stack):
        def forward(self, x):
            self.calls, self.latest = self.calls + 1, x.detach() + 1
            self.state, self.maps = (x.detach(), None), [x.detach()]
            self.average = 0.9 * self.average + 0.1 * x.detach().mean()
            return self.encode(x)

    def step_with(unused):
        model = Noting(2)
        model.register_buffer("average", torch.zeros(()))
        model.calls, model.unused = 0, nn.Sequential(*(nn.Linear(1, 1) for _ in range(unused)))
        step = step_of(door, model, model)
        return lambda: (model.train(not model.training), step())

    assert cost(step_with(50))["lines"] == cost(step_with(1))["lines"]


def test_a_step_of_generation_costs_the_same_however_long_the_cache_is(cost):
    class Decoder(Stack):
        def forward(self, x, cache):
            for block, layer in zip(self.blocks, cache, strict=True):
                layer["keys"] = torch.cat([layer["keys"], block(x)])
            return x

    model, x = safetrain.wrap(Decoder(3).eval(), audit_every=0), torch.randn(1, 4)
    cache = [{"keys": torch.empty(0, 4)} for _ in range(3)]
    with torch.no_grad():
        costs = [cost(lambda: model(x, cache)) for _ in range(5)]
    assert len(cache[0]["keys"]) == 50
    # The first of these calls is watched, since the length has just passed a power of two.
    assert costs[1:] == [costs[-1]] * 4


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("held", [lambda x: x, lambda x: (x,), lambda x: [x]])
def test_what_a_call_has_replaced_is_freed_at_once(held, door):
    class Noting(Stack):
        def forward(self, x):
            self.latest = held(tensor := x.detach() + 1)
            references.append(weakref.ref(tensor))
            return self.encode(x)

    model, references = Noting(1), []
    step = step_of(door, model, model)
    gc.disable()
    try:
        for _ in range(6):
            step()
    finally:
        gc.enable()
    assert [each() is None for each in references[-3:]] == [True, True, False]


@pytest.mark.parametrize("door", DOORS)
def test_a_cast_after_the_model_has_settled_is_undone_each_time(door):
    model = Stack(2)
    step = step_of(door, model, model.encode)
    for _ in range(3):
        step()
        assert {each.dtype for each in model.parameters()} == {torch.float32}
        model.blocks[1].half()


def test_a_new_part_is_guarded_once_another_part_has_been_called():
    model, x, dtypes = safetrain.wrap(Stack(2)), torch.randn(8, 4), []
    for _ in range(3):
        model.encode(x)
    model.blocks[1] = nn.Sequential(nn.Linear(4, 4))
    model.blocks[1][0].register_forward_hook(lambda *call: dtypes.append(call[2].dtype))
    model.encode(x)
    assert dtypes[-1] is torch.float16


@pytest.mark.parametrize(
    ("door", "has_grad", "expected"),
    [("wrap", True, 2), ("wrap", False, 1), ("MixedPrecision", True, 1)],
)
def test_a_healthy_call_reads_the_model_once_before_and_at_most_once_after(
    door, has_grad, expected, monkeypatch
):
    model, x, reads, read = Stack(2), torch.randn(8, 4), [], Listing.read_as_arranged
    step = step_of(door, model, model)
    step = step if has_grad else torch.no_grad()(lambda: model(x))
    for _ in range(9):
        step()
    monkeypatch.setattr(Listing, "read_as_arranged", lambda own: reads.append(own) or read(own))
    step()
    assert len(reads) == expected


def test_a_trusted_call_that_starts_to_store_a_tensor_is_noticed_by_the_next():
    class Noting(Stack):
        def forward(self, x):
            y = self.blocks[0][0](x)
            if x[0, 0] > 0:
                self.latest = y
            return y + 1

    model, x = safetrain.wrap(Noting(1)), torch.ones(8, 4)
    model.latest = torch.zeros(())
    with torch.no_grad():
        for sign in (*[-1] * 9, 1, 1):
            model(sign * x)
    assert model.latest.shape == x.shape and model.latest.dtype is torch.float32
