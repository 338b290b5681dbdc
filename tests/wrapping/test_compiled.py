import copy

import pytest
import torch
from torch import nn

from safetrain import guard_of, wrap
from tests.cases.judge import flat_gradient
from tests.guard.rigs import BEYOND_HALF, relative_error


class Backend:
    """Counts the graphs that are compiled, and the runs of them."""

    def __init__(self):
        self.graphs, self.runs = 0, []

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *inputs: self.runs.append(1) or compiled(*inputs)


def inside(model, backend):
    return wrap(torch.compile(model, backend=backend, fullgraph=True))


def outside(model, backend):
    return torch.compile(wrap(model), backend=backend, fullgraph=True)


def in_place(model, backend):
    wrap(model).compile(backend=backend)
    return model


def compiled_and_wrapped_again(model, backend):
    return wrap(torch.compile(wrap(model), backend=backend, fullgraph=True))


def in_a_compiled_function(model, backend):
    wrap(model)
    return torch.compile(lambda x: model(x), backend=backend)


@pytest.mark.parametrize(
    "prepare", [inside, outside, in_place, compiled_and_wrapped_again, in_a_compiled_function]
)
def test_a_healthy_step_stays_compiled_and_a_repair_compiles_once(prepare):
    torch.compiler.reset()
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)
    model, backend, graphs = nn.Sequential(*layers), Backend(), []
    twin, call = copy.deepcopy(model), prepare(model, backend)
    for gain in (1, 1, 1, 1, BEYOND_HALF, 1, 1):
        x = gain * torch.randn(16, 4)
        backend.runs.clear()
        for each, function in ((model, call), (twin, twin)):
            each.zero_grad()
            function(x).square().mean().backward()
        assert 1e-5 < relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01
        graphs.append(backend.graphs)
    assert graphs == [1, 1, 1, 1, 2, 2, 2] and len(backend.runs) == 1
    assert guard_of(model).promoted == ["0"] and guard_of(model).summary()["half_fraction"] == 0.9
    with torch.no_grad():
        backend.runs.clear()
        assert 1e-5 < relative_error(call(x), twin(x)) < 0.01 and len(backend.runs) == 1


def test_fullgraph_around_a_whole_step_names_the_remedy():
    torch.compiler.reset()
    model = wrap(nn.Linear(4, 1))
    step = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="compile the model"):
        step(torch.ones(4))
