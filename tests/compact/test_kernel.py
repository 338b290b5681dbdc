"""Adam's compiled kernel, and compact weights in a compiled model."""

import contextlib
import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.flop_counter import FlopCounterMode

import safetrain
from safetrain.compact import gradients as sums
from safetrain.compact import kernels
from safetrain.compat import flat_graphs
from tests.compact.rigs import DOORS, Run, batch, error, gradients, masters, network, pair


@pytest.fixture(autouse=True)
def _nothing_compiled(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(kernels, "_uncompiled", set())
    kernels._compiled.cache_clear()
    yield
    kernels._compiled.cache_clear()


def use(monkeypatch, backend):
    kernels._compiled.cache_clear()
    monkeypatch.setattr(flat_graphs, "backend", lambda: backend)


def trained(width=9):
    """At first a bias is as long as the kernel's list of numbers."""
    run = Run("wrap", network(width=width))
    for index in range(3):
        run.optimizer.param_groups[0].update(lr=1e-4 / (index + 1), betas=(0.9 - index / 10, 0.99))
        run.train([index])
    return masters(run.model) - masters(network(width=width))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_every_shape_rate_and_step(monkeypatch, backend):
    with torch.compiler.set_stance("force_eager"):
        expected = trained()
    use(monkeypatch, counter := CompileCounterWithBackend(backend))
    assert error(trained(), expected) < 2e-3
    trained(width=100)
    assert counter.frame_count == 1 and not kernels._uncompiled
    if backend == "inductor":
        assert torch.equal(trained(), trained())


def test_without_a_compiler_the_same_source_runs_eagerly(monkeypatch, caplog):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    with torch.compiler.set_stance("force_eager"):
        expected = trained()
    use(monkeypatch, broken)
    with caplog.at_level(logging.WARNING, "safetrain"):
        assert torch.equal(trained(), expected)
    assert caplog.text.count("runs uncompiled") == 1


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_compiled_step_of_the_optimizer_updates_the_masters(kind):
    kernels._uncompiled.add("cpu")
    compiled, eager = (Run("wrap", network(), kind) for _ in range(2))
    compiled.optimizer.step = torch.compile(compiled.optimizer.step, backend="eager")
    assert torch.equal(*(masters(run.train(range(3)).model) for run in (compiled, eager)))


def test_a_compiled_fp32_place_reads_and_edits_its_masters():
    class Odd(torch.nn.Linear):
        def forward(self, x):
            self.bias.data[:2].mul_(1.0001)
            return x @ self.weight.t() + self.bias

    found = []
    for door in (None, "MixedPrecision"):
        torch.manual_seed(0)
        run = Run(door, Odd(16, 4), lambda each: torch.optim.SGD(each, 0.0), fp32_modules=["Odd"])
        run.model = torch.compile(run.model, backend="aot_eager")
        found.append((masters(run.train(range(2)).model), gradients(run.model).bfloat16()))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("options", [{}, {"fp32_modules": ["3"]}, {"dtype": "fp16"}])
def test_a_compiled_model_gives_the_eager_gradient(door, options):
    eager, compiled = (Run(door, network(), torch.optim.SGD, **options) for _ in range(2))
    compiled.model = torch.compile(
        compiled.model, backend=(counter := CompileCounterWithBackend("aot_eager"))
    )
    for run in (eager, compiled):
        run.train(range(3))
    assert error(gradients(compiled.model), gradients(eager.model)) < 1e-6
    assert counter.frame_count == 1


def test_small_weights_share_a_call_and_get_the_same_update(monkeypatch):
    def moved():
        torch.manual_seed(0)
        model = torch.nn.ParameterList(map(torch.randn, [2**18, *range(40)]))
        optimizer = torch.optim.AdamW(safetrain.wrap(model, weights="compact").parameters())
        for _ in range(2):
            for each in model:
                each.grad = torch.randn(each.shape)
            optimizer.step()
        return masters(model)

    calls = []
    use(monkeypatch, lambda graph, _: lambda *inputs: calls.append(1) or graph(*inputs))
    found = moved()
    assert len(calls) == 2 * 2
    monkeypatch.setattr(kernels, "_LARGEST_JOINED", -1)
    assert torch.equal(moved(), found) and len(calls) == 2 * 2 + 2 * 39


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_sum_of_many_gradients_is_fp32s_to_within_its_last_rounding(monkeypatch, backend):
    use(monkeypatch, counter := CompileCounterWithBackend(backend))
    torch.manual_seed(0)
    bucket = torch.zeros(1000, dtype=torch.bfloat16)  # As DDP's, so that no view is aligned.
    for total in (bucket[3:300], bucket[301:901].view(20, 30).t()):
        parts = [torch.rand_like(total) for _ in range(500)]
        for each in parts:
            sums.add_(total, each)
        expected = torch.stack(parts).double().sum(0)
        assert ((total - expected).abs() <= expected * (2**-8 + 2**-12)).all()
    assert counter.frame_count == 1 and not kernels._uncompiled and not bucket[:3].any()


def test_a_compiled_function_takes_views_of_weights_and_results_of_them():
    compiled = torch.compile(lambda x: x.t() @ x, backend="aot_eager")
    found, expected = ([compiled(x) for x in (m[0].weight.data, 2 * m[0].weight)] for m in pair())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_sums_and_updates_run_under_a_dispatch_mode_or_in_a_compiled_step(monkeypatch, is_compiled):
    def step(run):
        for index in range(2):
            run.backward(*batch(index))
        run.optimizer.step()

    use(monkeypatch, lambda graph, _: graph)
    expected, found = (Run("wrap", network()) for _ in range(2))
    with contextlib.nullcontext() if is_compiled else FlopCounterMode(display=False):
        (torch.compile(step, backend="eager") if is_compiled else step)(found)
    step(expected)
    assert error(*(masters(x.model) - masters(network()) for x in (found, expected))) < 0.01
