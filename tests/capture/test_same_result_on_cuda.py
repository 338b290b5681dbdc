"""A captured step gives what ``backward`` gives, whatever happens between its batches."""

import collections
import dataclasses
import math
import random
import re
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain.compat import cuda_graphs
from tests.capture.twins import Run, assert_same, batch, both, network, on_cuda, squared_error
from tests.cases.device import waits

pytestmark = on_cuda


@pytest.fixture(autouse=True)
def says_nothing_of_graphs(caplog):
    yield
    assert not [r.message for r in caplog.get_records("call") if "without a CUDA" in r.message]


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_healthy_batches_come_from_the_graph_but_for_the_audited_ones(dtype):
    run = both(lambda run: run.train(20), dtype=dtype)
    assert run.precision.captured_batches == (17 if dtype == "fp32" else 14)


def test_a_healthy_step_runs_no_python_and_waits_once(monkeypatch):
    run = Run(squared_error, captured=True)
    run.train(5)
    x, y = batch(0)
    monkeypatch.setattr(F, "mse_loss", None)
    assert waits(lambda: run.loss(x, y)) == 1


def test_the_scale_moves_without_another_capture(monkeypatch):
    made, graph = [], torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(1) or graph())
    run = both(lambda run: run.train(60), loss_scale={"init": 256, "growth_interval": 3})
    assert len({seen[-1] for seen in run.seen}) > 5 and len(made) == 1
    assert any(event.kind == "rescaled" for event in run.precision.events)


def replace_weight(run):
    layer = run.model[4]
    layer.weight = nn.Parameter(torch.full_like(layer.weight, 0.1))


def replace_data(run):
    run.model[0].weight.data = run.model[0].weight.data * 2


def replace_buffer(run):
    run.model[1].running_mean = torch.ones(16, device="cuda")


def resume(run):
    saved = {name: value / 2 for name, value in run.model.state_dict().items()}
    run.model.load_state_dict(saved)
    state = run.precision.state_dict()
    state["losses"][0]["scale"]["value"] = 128.0
    run.precision.load_state_dict(state)


def other_mode(run):
    run.model.eval()
    run.train(2)
    run.model.train()


def evaluate(run):
    with torch.no_grad(), run.precision.autocast():
        run.note(run.model(batch(0)[0]))


SURPRISES = {
    "nan": lambda run: run.train(1, gain=math.nan),
    "overflow": lambda run: run.train(1, gain=1e6),
    "short_batch": lambda run: run.train(1, rows=5),
    "eval": lambda run: run.model.eval(),
    "eval_and_back": other_mode,
    "evaluation": evaluate,
    "replaced_weight": replace_weight,
    "replaced_data": replace_data,
    "replaced_buffer": replace_buffer,
    "replaced_module": lambda run: run.model.__setitem__(2, nn.Sigmoid()),
    "frozen": lambda run: run.model[0].requires_grad_(False),
    "dropout_rate": lambda run: setattr(run.model[3], "p", random.choice([0.1, 0.5])),
    "forward_hook": lambda run: run.model[2].register_forward_hook(lambda m, x, y: y / 2),
    "gradient_hook": lambda run: run.model[4].bias.register_hook(lambda g: g.clamp(-0.01, 0.01)),
    "resume": resume,
}


@pytest.mark.parametrize("name", SURPRISES)
def test_a_surprise_gives_the_eager_result_and_graphs_go_on(name):
    def script(run):
        random.seed(0)
        run.train(9)
        SURPRISES[name](run)
        run.train(8)
        run.before = run.precision.captured_batches
        run.train(3)

    run = both(script)
    assert run.precision.captured_batches == run.before + 3
    assert bool(run.precision.promoted) == (name == "overflow")


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_surprises_gives_the_eager_result(seed, caplog):
    def script(run):
        random.seed(seed)
        for name in random.choices(list(SURPRISES), k=6):
            run.train(random.randint(1, 8))
            SURPRISES[name](run)
        run.train(6)

    dtype = ["fp16", "bf16"][seed % 2]
    assert both(script, dtype=dtype, audit_every=16).precision.captured_batches


def test_gradients_accumulate_past_a_dropped_batch():
    def script(run):
        for index in range(18):
            run.note(run.loss(*batch(index, gain=math.nan if index == 10 else 1)))
            if index % 3 == 2:
                run.precision.step()
                run.optimizer.zero_grad(set_to_none=index % 2 == 0)

    assert both(script).precision.captured_batches == 11


def test_two_losses_in_a_step_have_a_graph_each():
    def script(run):
        def absolute(x, y, model=run.model):
            return 1e-3 * F.l1_loss(model(x), y)

        precision = run.precision
        second = precision.capture(absolute) if run.captured else None
        for index in range(12):
            x, y = batch(index)
            run.note(second(x, y) if second else precision.backward(lambda: absolute(x, y)))
            run.note(run.loss(x, y))
            precision.step()
            run.optimizer.zero_grad()

    assert both(script).precision.captured_batches == 2 * 7


def test_a_few_shapes_in_turn_have_a_graph_each():
    def script(run):
        for index in range(31):
            run.train(1, rows=8 + index % 3)

    assert both(script).precision.captured_batches == 31 - 9 - 1


@dataclasses.dataclass
class Record:
    x: torch.Tensor
    name: str


def test_arguments_may_be_nested_repeated_and_edited_in_place():
    def loss(model, record, *, more):
        record.x.mul_(0.5)
        return squared_error(model, record.x + more["same"][0], more["y"])

    def script(run):
        for index in range(7):
            x, y = batch(index)
            run.step(Record(x, "train"), more=collections.UserDict(y=y, same=[x]))
            run.note(x)

    assert both(script, loss).precision.captured_batches == 3


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


@dataclasses.dataclass
class Derived:
    half: torch.Tensor

    def __post_init__(self):
        self.x = 2 * self.half


@pytest.mark.parametrize(
    "holding",
    [Derived, lambda x: Attributes(x=x), lambda x: types.SimpleNamespace(x=x)],
    ids=["derived", "dict", "namespace"],
)
def test_a_tensor_in_an_attribute_is_part_of_the_batch(holding):
    def script(run):
        for index in range(7):
            x, y = batch(index)
            run.step(holding(x), y)

    run = both(script, lambda model, held, y: squared_error(model, held.x, y))
    assert run.precision.captured_batches == 3


@pytest.mark.skipif(not cuda_graphs.MOVES_HELD_NODES, reason="this torch does not capture then")
def test_a_graph_does_not_write_to_the_weights_of_an_earlier_loss():
    run = Run(squared_error, captured=True)
    with run.precision.autocast():
        earlier = run.model[4](torch.ones(1, 16, device="cuda", requires_grad=True))
    run.train(4)
    weight = earlier.grad_fn._saved_mat2.data.zero_()  # As if its memory had a new owner.
    run.train(2)
    assert run.precision.captured_batches == 2 and not weight.any()


def test_what_the_loss_writes_outside_the_model_is_written_once():
    def script(run):
        total, weight = torch.zeros(4, device="cuda"), torch.ones((), device="cuda")

        def loss(model, x, y):
            total.add_(x.mean(0))
            model[4].weight.data.clamp_(-0.2, 0.2)
            return weight * F.mse_loss(model(x), y)

        run.loss = run.stepper(loss)
        for gain in [1] * 6 + [math.nan, 1, 1, 1e6] + [1] * 5:
            weight.mul_(0.9)
            run.train(1, gain=gain)
            run.note(total.clone())

    assert both(script).precision.captured_batches >= 5


def with_mask():
    model = network()
    model.register_buffer("mask", torch.full((4,), -math.inf))
    return model


def penalised(model, x, y):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope.square().mean()


def test_a_gradient_penalty_is_captured():
    """Not bit for bit: in eager code the order of its sums depends on autograd's threads."""
    losses = []
    for captured in (False, True):
        run = Run(penalised, captured)
        run.train(7)
        losses.append(torch.stack([result for result, *_ in run.seen]))
    assert run.precision.captured_batches == 3
    torch.testing.assert_close(*losses, rtol=0.01, atol=0)


def recomputed(reentrant):
    def loss(model, x, y):
        hidden = checkpoint(model[1:3], model[0](x), use_reentrant=reentrant)
        return F.mse_loss(model[3:](hidden), y)

    return loss


@pytest.mark.parametrize(
    "options",
    [
        {"build": with_mask},
        {"loss": recomputed(True)},
        {"loss": recomputed(False)},
        {"fp32_modules": ["0"]},
        {"audit_every": 0},
    ],
    ids=["mask", "reentrant", "checkpoint", "fp32_modules", "no_audits"],
)
def test_other_passes_are_captured_too(options):
    assert both(lambda run: run.train(7), **options).precision.captured_batches >= 3


def test_a_compiled_model_is_captured():
    torch._dynamo.reset()
    run = both(lambda run: run.train(10), build=lambda: torch.compile(network()))
    assert run.precision.captured_batches == 5


def test_a_result_is_not_overwritten_by_the_next_call():
    run = Run(squared_error, captured=True)
    run.train(5)
    first = run.loss(*batch(0))
    kept = first[0].clone(), {**first[1], "output": first[1]["output"].clone()}
    run.loss(*batch(1))
    assert_same(first, kept)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def test_backward_code_gets_true_gradients_as_the_scale_moves():
    def loss(model, x, y):
        hidden = model[1:4](Clipped.apply(model[0](x)))
        hidden.register_hook(lambda gradient: gradient.clamp(-5e-3, 5e-3))
        return F.mse_loss(model[4](hidden), y)

    def halve(weight):
        weight.grad.div_(2)

    def script(run):
        run.model[4].weight.register_post_accumulate_grad_hook(halve)
        run.train(12)

    run = both(script, loss, loss_scale={"init": 16, "growth_interval": 2})
    assert run.precision.captured_batches >= 6


def test_the_manuals_examples_are_captured():
    page = (Path(__file__).parents[2] / "docs/cuda-graphs.md").read_text()
    run = Run(squared_error, captured=False)
    names = {"torch": torch, "safetrain": safetrain, "criterion": F.mse_loss, "device": "cuda"}
    names |= {"model": run.model, "optimizer": run.optimizer}
    names["loader"] = [batch(index, device="cpu") for index in range(12)]
    counts = []
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(snippet, names)
        counts.append(names["precision"].captured_batches)
    assert 0 < counts[0] < counts[1]
