"""The user's models, tensors and errors stay as plain PyTorch would leave them."""

import copy
import gc
import math
import queue
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

from safetrain import guard_of, unwrap, wrap
from safetrain.errors import ConfigError
from safetrain.precision.engine import Engine
from safetrain.wrapping import boundary
from safetrain.wrapping.backward import Backward
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, relative_error
from tests.wrapping.test_wrap import batch, dtypes_in, net


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def _no_collector():
    gc.disable()
    yield
    gc.enable()


def keeps_its_features(m, x):
    m.body.features = m.body(x)
    return m.head(m.body.features)


MODELS = {
    "plain": net,
    "keeps a graph": lambda: Net(keeps_its_features, body=net(4), head=net()),
    "recurrent": lambda: Net(lambda m, x: m.rnn(m.body(x))[0], body=net(4), rnn=nn.GRU(4, 4)),
}


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("last", ["trained", "called", "evaluated", "repaired", "bad"])
@pytest.mark.parametrize("kind", MODELS)
def test_a_dropped_model_is_freed_at_once(kind, last):
    model = wrap(MODELS[kind]())
    for _ in range(4):
        model(batch()).mean().backward()
    with torch.set_grad_enabled(last != "evaluated"):
        loss = model(batch({"repaired": BEYOND_HALF, "bad": math.nan}.get(last, 1))).mean()
    if last not in ("called", "evaluated"):
        loss.backward()
    references = list(map(weakref.ref, [*model.modules(), *model.parameters()]))
    del model, loss
    assert not any(each() is not None for each in references)


@pytest.mark.usefixtures("_no_collector")
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("kind", [RuntimeError, KeyError, torch.OutOfMemoryError])
def test_a_call_that_raises_keeps_nothing_alive(kind, trains):
    found = queue.SimpleQueue()  # A list would be put back as it was.

    def forward(m, x):
        hidden = m.net(x)
        seen(hidden)
        raise kind("too large")

    seen = lambda each: found.put(weakref.ref(each))  # noqa: E731
    model, x = wrap(Net(forward, net=net(8))), batch()
    seen(x)
    try:
        with torch.set_grad_enabled(trains):
            model(x)
    except kind:
        del x
    references = [found.get() for _ in range(found.qsize())]
    assert len(references) > 1 and not any(each() is not None for each in references)


def test_a_part_that_outlives_its_model_keeps_its_settings():
    model = wrap(nn.Sequential(net(4), net()), dtype="fp16", fp32_modules=["0.3", "1.0"])
    model(batch(BEYOND_HALF)).sum().backward()
    parts = [copy.deepcopy(model[0]), model[0]]
    del model
    for part in parts:
        part(batch()).sum().backward()
        guard = guard_of(part)
        assert (guard.promoted, list(guard.policy.fp32_modules)) == (["0"], ["3"])


def test_forward_alone_keeps_its_model_alive():
    model, x = net(), batch()
    expected, forward = model(x), wrap(copy.deepcopy(model)).forward
    assert 0 < relative_error(forward(x).detach(), expected.detach()) < 0.01


def test_a_model_that_an_earlier_release_has_pickled_opens():
    saved = torch.load(Path(__file__).parent / "fixtures/wrapped-d013172.pt", weights_only=False)
    model = saved["model"]
    with torch.no_grad():
        torch.testing.assert_close(model(saved["x"]), saved["y"], rtol=0, atol=2e-3)
    guard_of(model).load_state_dict(saved["guard"])
    model.load_state_dict(saved["weights"])
    model(batch(BEYOND_HALF)).sum().backward()
    assert guard_of(model).promoted == ["0"] and flat_gradient(model).isfinite().all()


VIEWS = {
    "a part": lambda y: (y, y[:, :2]),
    "two parts that overlap": lambda y: (y[:, :2], y[:, 1:3]),
    "a transpose": lambda y: (y.T, y[1]),
    "a detached one": lambda y: (y.detach(), y),
}


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("views", VIEWS)
def test_outputs_that_share_memory_still_do(views, grad_mode):
    model, x, results = Net(lambda m, x: VIEWS[views](m.net(x)), net=net(4)), batch(), []
    for each in (copy.deepcopy(model), wrap(model)):
        with grad_mode():
            first, second = each(x)
            second *= -3
            if second.requires_grad:
                (first.square().mean() + second.mean()).backward()
            results.append((first.detach(), second.detach(), flat_gradient(each) + 1e-9))
    assert all(relative_error(*pair) < 0.01 for pair in zip(*results, strict=True))


def test_unwrap_gives_buffers_their_dtypes_unless_all_weights_have_become_fp32():
    quantised, halved = net(), nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).half()
    quantised.register_buffer("scales", scales := torch.rand(8).bfloat16())
    for model in (quantised, halved):
        wrap(model)(batch()).sum().backward()
        unwrap(model)(batch())
    assert quantised.scales.dtype is torch.bfloat16 and torch.equal(quantised.scales, scales)
    assert halved[1].running_var.dtype is halved[1].weight.dtype is torch.float32


def test_an_error_leaves_what_the_call_had_collected():
    """As when a quantiser catches a layer's inputs, and leaves the rest of the model out."""

    def catch(module, args):
        caught.append(args[0])
        raise ValueError("caught")

    model, caught, x = wrap(net()), [], batch()
    model[3].register_forward_pre_hook(catch)
    with pytest.raises(ValueError, match="caught"):
        model(x)
    assert len(caught) == 1 and not guard_of(model).events
    torch.testing.assert_close(caught[0], unwrap(model)[:3](x))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "where", [(boundary.Outputs, "hand_over"), (boundary.Outputs, "__init__"), (Engine, "passing")]
)
def test_a_fault_of_our_own_makes_the_model_fp32_with_one_line(monkeypatch, where, trains):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    twin, x, found = copy.deepcopy(model), batch(), []
    seen = dtypes_in(wrap(model))
    monkeypatch.setattr(*where, lambda *args: {}["a bug"])
    for each in (model, twin):
        torch.manual_seed(1)
        for _ in range(2):
            with torch.set_grad_enabled(trains):
                loss = each(x).square().mean()
            loss.backward() if trains else None
        found.append([loss, flat_gradient(each), each.state_dict()])
    torch.testing.assert_close(*found, rtol=0, atol=0)
    (event,) = guard_of(model).events
    assert event.kind == "fp32_model" and "a bug" in event.message and seen[-1] is torch.float32


def test_a_fault_of_our_own_in_backward_costs_one_batch_and_the_models_own_is_raised(monkeypatch):
    model, x = net(), batch()
    twin = copy.deepcopy(model)
    edited = wrap(Net(lambda m, x: m.net(x).exp().mul_(2), net=net()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        edited(x).sum().backward()
    monkeypatch.setattr(Backward, "_measure", lambda *args: {}["a bug"])
    wrap(model)(x).sum().backward()
    for each in (model, twin):
        each(x).sum().backward()
    assert torch.equal(flat_gradient(model), flat_gradient(twin))
    assert [each.kind for each in guard_of(model).events] == ["fp32_model", "dropped"]


def jagged(y):
    return torch.nested.nested_tensor_from_jagged(y, torch.tensor([0, 5, 16]))


# How a model may return its result, and how a caller gets at the numbers.
ODD_OUTPUTS = {
    "nested": (jagged, lambda y: y.values()),
    "sparse": (lambda y: y.relu().to_sparse(), lambda y: y.to_dense()),
    "float64": (lambda y: y.double(), lambda y: y),
    "expanded": (lambda y: y[:1].expand(9, -1), lambda y: y),
    "beside an empty one": (lambda y: (y[:0] * 2, y), lambda y: y[1] + y[0].sum()),
    "twice": (lambda y: (y, y.float()), lambda y: y[0] * y[1]),
    "a subclass": (lambda y: y.as_subclass(type("Tagged", (torch.Tensor,), {})), lambda y: y),
}


@pytest.mark.parametrize("kind", ODD_OUTPUTS)
def test_an_odd_output_trains_with_no_alarm(kind):
    (made, read), x, found = ODD_OUTPUTS[kind], batch(), []
    model = Net(lambda m, x: made(m.net(x)), net=net(4))
    for each in (copy.deepcopy(model), wrap(model)):
        for _ in range(3):
            read(each(x)).square().mean().backward()
        found.append(flat_gradient(each))
    assert relative_error(*found) < 0.01
    assert {each.kind for each in guard_of(model).events} <= {"rescaled"}


def test_a_replica_for_data_parallel_is_refused_in_training():
    replica, x = wrap(nn.Linear(4, 1))._replicate_for_data_parallel(), batch()
    replica.weight, replica.bias = torch.ones(1, 4), torch.zeros(1)
    with pytest.raises(ConfigError, match="DistributedDataParallel"):
        replica(x)
    with torch.no_grad():
        torch.testing.assert_close(replica(x), x.sum(1, keepdim=True))


def test_a_model_that_is_first_called_inside_a_line_search_runs_in_fp32():
    """Nor is it among what the optimizer moves, as in style transfer."""
    model, x = copy.deepcopy(wrap(net().requires_grad_(False))), batch().requires_grad_()
    seen, optimizer = dtypes_in(model), torch.optim.LBFGS([x], max_iter=2)
    optimizer.step(lambda: (loss := model(x).square().mean()).backward() or loss.detach())
    assert set(seen) == {torch.float32}
    assert [each.kind for each in guard_of(model).events] == ["fp32_model"]
