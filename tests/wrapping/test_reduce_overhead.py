"""``mode="reduce-overhead"`` needs Triton, so a backend here frees memory by the same rule.

A compiled call takes the memory of all earlier results, unless a backward pass is still to come.
"""

import copy
import math

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import safetrain
from safetrain.compat import dispatch
from tests.cases.judge import flat_gradient
from tests.guard.rigs import BEYOND_HALF, relative_error


class Pool:
    def __init__(self):
        self.results, self.awaits_backward, self.calls = [], False, 0
        forward, backward, inference = map(self.compiler, ("forward", "backward", "inference"))
        self.backend = aot_autograd(
            fw_compiler=forward, bw_compiler=backward, inference_compiler=inference
        )

    def compiler(self, kind):
        return lambda graph, inputs: make_boxed_func(lambda *args: self.run(kind, graph, args))

    def run(self, kind, graph, args):
        if kind != "backward" and not self.awaits_backward:
            while self.results:
                self.results.pop().fill_(math.nan)
        results = graph(*args)
        given = {each.untyped_storage() for each in args if isinstance(each, torch.Tensor)}
        floats = (x for x in results if isinstance(x, torch.Tensor) and x.is_floating_point())
        self.results += [each.data for each in floats if each.untyped_storage() not in given]
        self.awaits_backward = kind == "forward" or (self.awaits_backward and kind != "backward")
        self.calls += 1
        return results


@pytest.fixture
def pool(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(dispatch, "compiler_has_cuda_graphs", lambda: True)
    return Pool()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16))  # An fp32 output is not copied.


def test_the_pool_spoils_a_result_that_is_kept_for_too_long(pool):
    model, x = torch.compile(network(), backend=pool.backend), torch.randn(4, 8)
    (first := model(x)).sum().backward()
    model(x)
    assert first.isnan().all()


@pytest.mark.parametrize("calls", [1, 2])
@pytest.mark.parametrize("order", ["inside", "outside", "MixedPrecision"])
def test_audits_and_a_repair_leave_the_callers_tensors_alone(order, calls, pool):
    model = network()
    twin, precision = copy.deepcopy(model), None
    if order == "outside":
        model = torch.compile(safetrain.wrap(model), backend=pool.backend)
    else:
        model = torch.compile(model, backend=pool.backend)
        precision = safetrain.MixedPrecision(model) if order == "MixedPrecision" else None
    guard = precision or safetrain.guard_of(safetrain.wrap(model))
    for step in range(10):
        inputs, target, outputs = list(torch.randn(calls, 32, 8)), torch.randn(32, 16), []
        inputs[-1] = inputs[-1] * (BEYOND_HALF if step == 6 else 1)

        def loss(model):
            outputs[:] = map(model, inputs)
            return (sum(outputs) - target).square().mean()

        model.zero_grad(), twin.zero_grad()
        precision.backward(lambda: loss(model)) if precision else loss(model).backward()
        found = torch.stack(outputs)
        loss(twin).backward()
        assert relative_error(found, torch.stack(outputs)) < 0.01, step
        assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01, step
    assert guard.promoted == ["0"] and pool.calls >= 20 * calls
