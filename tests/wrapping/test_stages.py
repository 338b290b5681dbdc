"""Backward in stages, under DDP with one rank. ``late_faults.py`` has the tests with two."""

import copy
import functools
import gc
import random
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from safetrain import guard_of, wrap
from safetrain.compat import autograd, replicas
from safetrain.guard import gradients
from safetrain.wrapping.cuts import cut
from safetrain.wrapping.stages import StagedBackward
from tests.cases.device import waits

WIDTH = 8
KINDS = "residual tied offset condition halves in_place hook checkpoint output free".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def handed(monkeypatch):
    """Gets an item for each stage that has handed its gradients over before backward's end."""
    found, advance = [], StagedBackward.advance

    def noting(self, stage):
        result = advance(self, stage)
        found.extend([] if result is None else [len(result)])
        return result

    monkeypatch.setattr(StagedBackward, "advance", noting)
    return found


def replicated(model, **options):
    return DistributedDataParallel(model, bucket_cap_mb=1e-4, **options)


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


class Network(nn.Module):
    def __init__(self, kinds):
        super().__init__()
        self.kinds, self.first, self.calls = kinds, nn.Linear(WIDTH, WIDTH), []
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in kinds)
        offsets = [torch.randn(16, WIDTH) for kind in kinds if kind == "offset"]
        self.offsets = nn.ParameterList(offsets)

    def forward(self, x, free=None):
        x = condition = self.first(x).float()
        outputs, offsets = [], iter(self.offsets)
        for kind, layer in zip(self.kinds, self.layers, strict=True):
            if kind == "checkpoint":
                x = checkpoint(self.recomputed, layer, x, use_reentrant=False)
                continue
            x = x + layer(x).tanh()
            if kind == "tied":
                x = x + F.linear(x, self.first.weight).tanh()
            elif kind == "offset":  # Its gradient and the stream's are one tensor.
                x = x + next(offsets)
            elif kind == "condition":
                x = x * condition.sigmoid()
            elif kind == "skip":
                x = x + condition
            elif kind == "halves":
                x = torch.cat(x.chunk(2, -1)[::-1], -1)
            elif kind == "in_place":
                x[:, :2] *= 0.5
            elif kind == "hook":
                x.register_hook(lambda each: each / 2)
            elif kind == "output":
                outputs.append(x)
            elif kind == "free":
                x = x + free.sin()
        return x, *outputs

    def recomputed(self, layer, x):
        self.calls.append(None)
        x = x.sin()  # But for the checkpoint, this would be the place for a cut.
        return x + layer(x).tanh()


def step(model, seed=0, **options):
    model.zero_grad()
    generator = torch.Generator().manual_seed(seed)
    x, free = (torch.randn(16, WIDTH, generator=generator).requires_grad_() for _ in range(2))
    device = next(model.parameters()).device
    outputs = model(x.to(device), free.to(device))
    sum(each.square().mean() for each in outputs).backward(**options)
    return torch.cat(
        [gradient(model), *(each.grad.flatten() for each in (x, free) if each.grad is not None)]
    )


def test_the_stages_of_any_graph_run_each_node_once_and_give_its_gradients():
    count = 0
    for seed in range(200):
        draws, ran = random.Random(seed), []
        leaves = [torch.tensor(draws.random(), dtype=torch.float64).requires_grad_()]
        values = [leaves[0].sin()]
        for _ in range(30):
            leaves.append(torch.ones_like(leaves[0]).requires_grad_())
            older = draws.choice(draws.choice([values, leaves]))
            other = draws.choices([leaves[-1], older.cos(), older], [8, 3, 1])[0]
            values.append(values[-1] * other)
        roots = [values[-1], draws.choice(values)]
        graph = gradients.survey(roots)
        expected = torch.autograd.grad(roots, graph.leaves, retain_graph=True)
        for node in graph.nodes:
            node.register_prehook(
                functools.partial(lambda ran, key, _: ran.append(key), ran, id(node))
            )
        sizes = {id(each): 1 for each in graph.leaves if draws.random() < 0.9}
        stages, found = cut(graph.nodes, sizes, 2), {}
        pending = [(get_gradient_edge(each), torch.ones_like(each)) for each in roots]
        for nodes, wanted, edges in (*stages, (set(graph.nodes), graph.leaves, [])):
            due = [pair for pair in pending if pair[0].node in nodes]
            pending = [pair for pair in pending if pair[0].node not in nodes]
            new = autograd.capture(*zip(*due, strict=True), [*wanted, *edges], retain=False)
            pairs = [
                pair for pair in zip([*wanted, *edges], new, strict=True) if pair[1] is not None
            ]
            found |= {id(key): x for key, x in pairs if isinstance(key, torch.Tensor)}
            pending += [pair for pair in pairs if not isinstance(pair[0], torch.Tensor)]
        torch.testing.assert_close([found[id(each)] for each in graph.leaves], list(expected))
        assert sorted(ran) == sorted(map(id, graph.nodes))
        count += len(stages)
    assert count > 400


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_random_graphs_get_the_gradients_of_an_uncut_call(dtype, handed):
    for seed in range(12):
        torch.manual_seed(seed)
        plain = Network(random.Random(seed).choices(KINDS, k=10))
        whole, model = (wrap(copy.deepcopy(plain), dtype=dtype, audit_every=0) for _ in range(2))
        parallel = replicated(model, gradient_as_bucket_view=bool(seed % 2))
        for batch in range(6):
            handed.clear()
            found, expected = step(parallel, batch), step(whole, batch)
            error = (found - expected).norm() / expected.norm()  # Sums may go in another order.
            assert error < (1e-4 if dtype == "fp16" else 1e-3), (plain.kinds, batch)
        assert len(handed) >= 3, plain.kinds
        assert (found - step(plain, batch)).norm() < 0.03 * found.norm()
        assert len(model.calls) == len(whole.calls)  # No checkpoint is recomputed twice.


@pytest.mark.parametrize("kind", ["residual", "skip"])
def test_buckets_are_reduced_while_backward_runs(kind):
    """A graph with skip connections has no cuts, so its blocks are called one by one."""
    model, order = wrap(Network([kind] * 12)), []
    parallel = replicated(model)
    parallel.register_comm_hook(
        None, lambda _, bucket: order.append("reduce") or allreduce_hook(None, bucket)
    )
    model.layers[0].register_forward_hook(
        lambda module, args, output: output.register_hook(lambda _: order.append("first")) and None
    )
    for _ in range(3):
        order.clear()
        step(parallel)
    assert order.count("first") == 1 and order.index("first") > order.count("reduce") / 2, order


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def test_stages_that_overflow_get_their_gradients_late(device, handed):
    plain = Network(["residual"] * 6).to(device)
    model = wrap(copy.deepcopy(plain))
    parallel, x = replicated(model), torch.randn(16, WIDTH, device=device)
    for each in (parallel, plain):
        for step in range(4):
            each.zero_grad()
            handed.clear() if each is parallel else None
            # All of this gradient lies in one element, which overflows fp16 once it is scaled.
            (each(x)[0].mean() if step < 3 else each(x)[0][0, 0]).backward()
    assert handed and [each.kind for each in guard_of(model).events] == ["rescaled"]
    assert (gradient(parallel) - gradient(plain)).norm() < 0.01 * gradient(plain).norm()


@pytest.mark.parametrize("is_inside", [False, True])
def test_a_compiled_model_is_cut_between_its_graphs(is_inside, handed):
    """The compiler makes a graph for each bucket, if those have a megabyte."""
    plain = nn.Sequential(*(each for _ in range(5) for each in (nn.Linear(512, 512), nn.Tanh())))
    model, x = wrap(copy.deepcopy(plain), audit_every=0), torch.randn(4, 512)
    compiled = functools.partial(torch.compile, backend="aot_eager")
    parallel = DistributedDataParallel(compiled(model) if is_inside else model, bucket_cap_mb=1)
    for each in (plain, *[parallel if is_inside else compiled(parallel)] * 4):
        each.zero_grad()
        handed.clear()
        each(x).square().mean().backward()
    assert len(handed) >= 3 and not guard_of(model).events
    assert (gradient(model) - gradient(plain)).norm() < 0.01 * gradient(plain).norm()


def test_other_backward_passes_are_not_cut():
    plain = Network(["residual"] * 6)
    model = wrap(copy.deepcopy(plain))
    parallel, x, found = replicated(model), torch.randn(16, WIDTH), []
    for each, inner in (parallel, model), (plain, plain):
        step(each), step(each)
        each.zero_grad()
        loss = each(x)[0].square().mean()
        (last,) = torch.autograd.grad(loss, inner.layers[-1].weight, retain_graph=True)
        (first,) = torch.autograd.grad(loss, inner.first.weight, create_graph=True)
        (loss + first.square().sum()).backward()
        found.append(torch.cat([last.flatten(), gradient(each)]))
    assert (found[0] - found[1]).norm() < 0.01 * found[1].norm()


def test_a_retained_graph_is_cut_again(handed):
    plain = Network(["residual"] * 6)
    parallel, x = replicated(wrap(copy.deepcopy(plain))), torch.randn(16, WIDTH)
    for each in (parallel, plain):
        step(each), step(each)
        each.zero_grad()
        handed.clear() if each is parallel else None
        loss = each(x)[0].square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
    assert len(handed) >= 6
    assert (gradient(parallel) - gradient(plain)).norm() < 0.01 * gradient(plain).norm()


def test_an_error_in_a_stage_reaches_the_caller():
    model, fails = wrap(Network(["residual"] * 6)), []

    def hook(gradient):
        if fails:
            raise KeyError("mine")

    model.layers[-1].register_forward_hook(lambda *call: call[2].register_hook(hook) and None)
    parallel = replicated(model)
    step(parallel), step(parallel)
    fails.append(True)
    with pytest.raises(KeyError, match="mine"):
        step(parallel)


def test_a_dropped_model_is_freed():
    parallel = replicated(wrap(Network(["residual"] * 6)))
    for _ in range(3):
        step(parallel)
    weight = weakref.ref(parallel.module.first.weight)
    del parallel
    gc.collect()
    assert weight() is None


def test_torch_shows_each_reduction_and_when_it_has_finished():
    parallel, finished = replicated(Network(["residual"] * 2)), []
    times = [replicas.ready_times(parallel.reducer)]
    parallel.module.first.weight.register_hook(
        lambda _: finished.append(replicas.has_finished(parallel.reducer))
    )
    for _ in range(15):  # DDP's other statistics are sampled after the tenth.
        step(parallel)
        times.append(replicas.ready_times(parallel.reducer))
        assert times[-1] != times[-2] and replicas.has_finished(parallel.reducer)
    assert not any(finished)
    with parallel.no_sync():
        step(parallel)
    assert replicas.ready_times(parallel.reducer) == times[-1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_healthy_step_of_twelve_blocks_waits_twice_on_cuda(dtype, handed):
    model = wrap(Network(["residual"] * 12).cuda(), dtype=dtype)
    plain = replicated(Network(["residual"] * 12).cuda())
    counts, x = [], torch.randn(16, WIDTH, device="cuda")
    for each in (plain, replicated(model)):  # gloo itself waits for each bucket.
        for _ in range(6):
            each.zero_grad()
            handed.clear()
            counts.append(waits(lambda each=each: each(x)[0].square().mean().backward()))
    assert len(handed) >= 5 and not guard_of(model).events
    assert counts[-1] - counts[5] == 2
