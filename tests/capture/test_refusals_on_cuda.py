"""What a graph cannot hold runs eagerly, to the same result, after one line that says where."""

import argparse
import collections
import logging
import random
import time
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import cuda, nn
from torch.utils.checkpoint import checkpoint

from safetrain.compat import cuda_graphs
from tests.capture.twins import Run, batch, both, network, on_cuda, squared_error
from tests.cases.device import memory_limit, reset_peak, stack

pytestmark = on_cuda


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "safetrain")
    return lambda: [each.message for each in caplog.records if "CUDA graph" in each.message]


def reads(model, x, y):
    loss = F.mse_loss(model(x), y)
    return loss / 2 if loss.item() > 0.3 else loss


def selects(model, x, y):
    error = (model(x) - y).abs()
    return error[error > 0.1].mean()


def uploads(model, x, y):
    loss = F.mse_loss(model(x), y)
    return loss * torch.tensor([2.0]).cuda().sum()


def synchronises(model, x, y):
    loss = F.mse_loss(model(x), y)
    return cuda.synchronize() or loss


def validates(model, x, y):
    mean = model(x)
    return -torch.distributions.Normal(mean, torch.ones_like(mean)).log_prob(y).mean()


def differentiates(model, x, y):
    loss = F.mse_loss(model(x), y)
    return model(x).mean().backward() or loss


def in_backward(model, x, y):
    output = model(x)
    output.register_hook(lambda gradient: gradient * (gradient.sum().item() != 0))
    return F.mse_loss(output, y)


@pytest.mark.parametrize(
    "loss", [reads, selects, uploads, synchronises, validates, differentiates, in_backward]
)
def test_a_line_that_cannot_be_captured_is_named(loss, lines):
    assert not both(lambda run: run.train(6), loss).precision.captured_batches
    (line,) = lines()
    assert line.startswith(f"{__file__}:{loss.__code__.co_firstlineno + 2}: ")


DRAWS = {
    "python": lambda own: random.random(),
    "numpy": lambda own: np.random.rand(),
    "torch": lambda own: torch.rand(()),
    "own_python": lambda own: own.python.random(),
    "own_numpy": lambda own: own.numpy.random(),
    "own_cuda": lambda own: torch.rand((), device="cuda", generator=own.cuda),
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_numbers_that_a_graph_would_repeat_are_drawn_anew(name, lines):
    def script(run):
        random.seed(0), np.random.seed(0)
        own = types.SimpleNamespace(python=random.Random(0), numpy=np.random.default_rng(0))
        own.cuda, draw = torch.Generator("cuda").manual_seed(0), DRAWS[name]
        run.loss = run.stepper(lambda model, x, y: draw(own) * F.mse_loss(model(x), y))
        run.train(12)

    assert not both(script).precision.captured_batches and len(lines()) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_that_draws_is_refused_however_seldom_its_masks_differ(reentrant, lines):
    def loss(model, x, y):
        def block(hidden):
            return model[4](hidden) * (torch.rand((), device="cuda") > 0.1)

        return F.mse_loss(checkpoint(block, model[0](x), use_reentrant=reentrant), y)

    assert not both(lambda run: run.train(6), loss).precision.captured_batches
    assert "as a checkpoint around dropout" in lines()[0]


def test_a_read_that_a_library_leaves_out_of_a_capture_is_no_obstacle(lines):
    def loss(model, x, y):
        assert cuda.is_current_stream_capturing() or x.isfinite().all()
        return F.mse_loss(model(x), y)

    assert both(lambda run: run.train(7), loss).precision.captured_batches == 3


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Rebinding(nn.Linear):
    def forward(self, x):
        self.register_buffer("mean", 0.9 * getattr(self, "mean", 0) + 0.1 * x.mean(0))
        return super().forward(x - self.mean)


@pytest.mark.parametrize(("kind", "name"), [(Counting, "model.calls"), (Rebinding, "model.mean")])
def test_state_that_a_pass_keeps_in_python_goes_on_changing(kind, name, lines):
    assert not both(lambda run: run.train(12), build=lambda: kind(4, 1)).precision.captured_batches
    (line,) = lines()
    assert name in line and "twins.py:" in line


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_list_that_the_caller_empties_is_filled_in_each_step(as_argument, lines):
    def script(run):
        log = []

        def loss(model, x, y, given):
            result = F.mse_loss(model(x), y)
            given.append(result.detach())
            return result

        run.loss = run.stepper(loss if as_argument else lambda m, x, y, _: loss(m, x, y, log))
        for index in range(6):
            run.step(*batch(index), log if as_argument else None)
            run.note(log.pop())

    both(script)
    assert "a graph runs no Python" in lines()[0]


class Settings:
    weight = 1.0

    def __init__(self):
        self.step, self.table, self.on_host = 0, {"weight": 1.0}, torch.ones(())
        self.array, self.mapping = np.ones(1), collections.UserDict(weight=1.0)
        self.options, self.tagged = argparse.Namespace(w_1=1.0), torch.ones((), device="cuda")
        self.tagged.weight = 1.0


WEIGHTS = {
    "attribute": (lambda s: 1 / (1 + s.step), lambda s, n: setattr(s, "step", n)),
    "class": (lambda s: s.weight, lambda s, n: setattr(type(s), "weight", 1 / (1 + n))),
    "shadowed": (lambda s: s.weight, lambda s, n: n and setattr(s, "weight", 1 / (1 + n))),
    "added": (lambda s: getattr(s, "late", 1), lambda s, n: n and setattr(s, "late", 1 / n)),
    "item": (lambda s: s.table["weight"], lambda s, n: s.table.update(weight=1 / (1 + n))),
    "cpu_tensor": (lambda s: s.on_host, lambda s, n: s.on_host.fill_(1 / (1 + n))),
    "mapping": (
        lambda s: s.mapping.get("weight"),
        lambda s, n: s.mapping.update(weight=1 / (1 + n)),
    ),
    "options": (
        lambda s: sum(vars(s.options).values()),
        lambda s, n: setattr(s.options, "w_1", n + 1),
    ),
    "tagged": (lambda s: s.tagged.weight, lambda s, n: setattr(s.tagged, "weight", 1 / (1 + n))),
    "array": (lambda s: float(s.array[0]), lambda s, n: s.array.fill(1 / (1 + n))),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_python_number_that_changes_is_followed_at_once(name):
    read, write = WEIGHTS[name]

    def script(run):
        settings = type("Own", (Settings,), {"weight": 1.0})()
        run.loss = run.stepper(lambda model, x, y: read(settings) * F.mse_loss(model(x), y))
        for index in range(15):
            write(settings, index // 10)
            run.train(1)

    assert both(script).precision.captured_batches == 5 + 2


def test_a_schedule_runs_eagerly_and_is_captured_once_it_is_over(lines):
    def script(run):
        schedule = torch.optim.lr_scheduler.LinearLR(run.optimizer, total_iters=20)

        def loss(model, x, y):
            return schedule.get_last_lr()[0] * F.mse_loss(model(x), y)

        run.loss = run.stepper(loss)
        for index in range(80):
            run.train(1)
            if index < 20:
                schedule.step()

    assert both(script, loss_scale={"init": 1024}).precision.captured_batches == 80 - 9 - 64 - 3
    (line,) = lines()
    assert "keeps changing: schedule." in line


def test_a_counter_that_the_loss_does_not_read_costs_nothing(lines):
    def script(run):
        settings = Settings()
        run.loss = run.stepper(lambda model, x, y: settings.weight * F.mse_loss(model(x), y))
        for settings.step in range(7):
            run.train(1)

    assert both(script).precision.captured_batches == 3 and not lines()


@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
def test_an_audit_finds_a_number_that_nothing_watches(dtype, lines, monkeypatch):
    def loss(model, x, y):
        return time.hidden_weight * F.mse_loss(model(x), y)

    monkeypatch.setattr(time, "hidden_weight", 1.0, raising=False)
    run = Run(loss, captured=True, dtype=dtype, audit_every=8)
    run.train(9)
    time.hidden_weight = 0.0
    run.train(12)
    (line,) = lines()
    assert "does not give what eager code gives" in line
    assert all(result == 0 for result, *_ in run.seen[15 if dtype == "fp16" else 11 :])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda n: batch(n, rows=4 + n), "shapes keep changing"),
        (lambda n: (*batch(n), 1 / (1 + n)), "an argument keeps changing"),
        (lambda n: batch(n, device="cpu"), "another Tensor"),
        (lambda n: (batch(n)[0].requires_grad_(), batch(n)[1]), "another Tensor"),
    ],
)
def test_batches_that_no_one_graph_serves_run_eagerly(arguments, reason, lines):
    def script(run):
        for index in range(12):
            run.step(*arguments(index))

    both(script, lambda model, x, y, w=1: w * F.mse_loss(model(x.cuda()), y.cuda()))
    (line,) = lines()
    assert reason in line


def test_a_result_that_cannot_be_copied_is_not_captured(lines):
    def loss(model, x, y):
        output = model(x)
        return F.mse_loss(output, y), types.SimpleNamespace(output=output.detach())

    run = Run(loss, captured=True)
    run.train(7)
    assert len({result[1].output.data_ptr() for result, *_ in run.seen}) == 7
    assert "returns a SimpleNamespace" in lines()[0]


def test_a_busy_device_is_left_to_eager_code(lines, monkeypatch):
    monkeypatch.setattr(cuda, "synchronize", lambda device=None: time.sleep(0.4))
    assert not both(lambda run: run.train(6)).precision.captured_batches
    assert "would gain nothing" in lines()[0]


def test_an_older_torch_does_not_capture_weights_that_another_graph_holds(lines, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOVES_HELD_NODES", False)
    free, held = Run(squared_error, captured=True), Run(squared_error, captured=True)
    earlier = held.model[0].bias.sum()
    free.train(5), held.train(5)
    assert (free.precision.captured_batches, held.precision.captured_batches) == (1, 0)
    assert earlier.grad_fn and "holds the weights" in lines()[0]


@pytest.mark.parametrize("room", [1.2, 1.5, 2.5, 4])
def test_a_run_that_fits_eagerly_fits_with_the_same_audits(room):
    def script(run):
        for index in range(9):
            x, y = batch(index, rows=4096)
            run.optimizer.zero_grad()
            run.seen.append(run.loss(x, y)[0].item())
            run.precision.step()
        with torch.no_grad(), run.precision.autocast():
            run.seen.append(run.model(x.repeat(2, 1)).sum().item())

    def build():
        return nn.Sequential(nn.Linear(4, 64), stack(64, 4), nn.Linear(64, 1))

    reset_peak()
    idle = cuda.memory_allocated()
    script(Run(squared_error, captured=False, build=build))
    needed = cuda.max_memory_reserved() - idle
    with memory_limit(idle + room * needed):
        both(script, build=build)


def test_dropping_a_step_frees_its_graph():
    run = Run(squared_error, captured=True, build=network)
    run.train(3, rows=4096)
    run.seen.clear()
    reset_peak()
    before = cuda.memory_allocated()
    run.train(2, rows=4096)
    run.seen.clear()
    assert cuda.memory_allocated() > 2 * before
    del run.loss
    assert cuda.memory_allocated() < 1.1 * before


def test_an_allocator_without_statistics_is_no_obstacle(monkeypatch):
    def unsupported(device=None):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(cuda, "max_memory_allocated", unsupported)
    assert both(lambda run: run.train(7)).precision.captured_batches == 3
