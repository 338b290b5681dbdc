"""A model that runs in plain PyTorch runs under the guard, which leaves nothing behind."""

import copy
import gc
import random
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.utils import parametrizations, parametrize

from safetrain import MixedPrecision
from safetrain.compat import autograd, compiler, modes
from safetrain.guard.audit import audit
from safetrain.precision import operators, rules
from safetrain.precision.weights import WeightCopy
from tests.cases.doors import DOORS
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, Rig, relative_error


def trained(build, door):
    """Three batches, each with fp32's gradient. Returns the kinds of event."""
    model, twin = build(), build()
    twin.load_state_dict(model.state_dict())
    precision = DOORS[door](model)
    for x in torch.randn(3, 2, 2, 4, 8):
        model.zero_grad()
        twin.zero_grad()
        precision.backward(lambda x=x: model(x).square().mean())
        twin(x).square().mean().backward()
        assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.02
    return [event.kind for event in precision.events if event.kind != "rescaled"]


def around(function, **members):
    torch.manual_seed(0)
    return Net(lambda m, x: function(m.layer(x)), layer=nn.Linear(8, 8), **members)


class Label(tuple):
    def __len__(self):
        raise NotImplementedError


class Table(dict):
    def __len__(self):
        raise NotImplementedError


def attend(mask):
    return around(lambda h: F.scaled_dot_product_attention(h[:, :, 2:], h, h, mask))


UNUSUAL = {
    "tuple without a length": lambda: around(torch.tanh, label=Label((1, -1))),
    "traced part": lambda: nn.Sequential(
        torch.jit.trace(nn.Linear(8, 8), torch.ones(8)), nn.Linear(8, 8)
    ),
    "causal_lower_right": lambda: attend(causal_lower_right(2, 4)),
    "causal_upper_left": lambda: attend(causal_upper_left(2, 4)),
    "NumPy scalar": lambda: around(lambda h: h * np.float32(1e-9) * 1e9),
}


@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("door", DOORS)
def test_an_unusual_model_trains_in_16_bits(door, name):
    assert trained(UNUSUAL[name], door) == []


@pytest.mark.parametrize("door", DOORS)
def test_weights_that_parametrize_caches_are_made_again_for_a_replay(door):
    torch.manual_seed(0)
    model, x = parametrizations.weight_norm(nn.Linear(8, 8)), torch.randn(4, 8)
    twin, precision = copy.deepcopy(model), DOORS[door](model, loss_scale={"init": 2.0**30})
    with parametrize.cached():
        precision.backward(lambda: model(model(x)).square().mean())
    twin(twin(x)).square().mean().backward()
    assert relative_error(flat_gradient(model), flat_gradient(twin)) < 0.01
    assert {event.kind for event in precision.events} <= {"rescaled"}


def test_a_compiled_backward_can_be_retained_after_it_has_run_once_without():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8))
    compiled, precision = torch.compile(model, backend="aot_eager"), MixedPrecision(model)
    x, outside = torch.randn(4, 8), torch.ones(8, requires_grad=True) * 2
    precision.backward(lambda: compiled(x).square().mean())
    precision.backward(lambda: (compiled(x) * outside).square().mean())
    assert {event.kind for event in precision.events} <= {"rescaled"}, precision.events[-1].message


@pytest.mark.parametrize("door", DOORS)
def test_a_model_that_cannot_be_walked_runs_in_fp32(door):
    assert trained(lambda: around(torch.tanh, table=Table()), door) == ["fp32_model"]


@pytest.mark.parametrize("door", DOORS)
def test_an_error_in_a_rule_puts_the_model_in_fp32(door, monkeypatch):
    assert operators.classes()[torch.erf] == "wide"
    monkeypatch.setitem(rules.by_function(mixed=True), torch.erf, rules.attentions.attention)
    assert trained(lambda: around(torch.erf), door) == ["fp32_model"]


@pytest.mark.parametrize("door", DOORS)
def test_an_error_in_the_audit_puts_the_model_in_fp32(door, monkeypatch):
    monkeypatch.setattr(audit, "Comparison", None)
    assert trained(lambda: around(torch.tanh), door) == ["fp32_model"]


def test_an_rnns_copies_stay_flat_when_it_is_flattened_again_beside_a_live_graph():
    masters, copies = list(nn.GRU(4, 4).parameters()), WeightCopy(torch.float16)
    copies.track({id(each): each for each in masters})
    alive = []
    for _ in range(3):
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(masters).detach(), masters)
        copies.invalidate()
        copies.lay_out_alike(masters)
        alive.append(list(map(copies.read, masters)))
        assert len(set(map(autograd.storage_id, alive[-1]))) == 1
        assert all(map(torch.equal, alive[-1], (each.half() for each in masters)))


def test_a_line_search_runs_in_fp32_also_if_it_comes_later():
    rig = Rig()
    rig.step()
    search = torch.optim.LBFGS(rig.model.parameters(), max_iter=2, line_search_fn="strong_wolfe")
    assert rig.precision.step(search, closure=rig.backward)
    rig.backward()
    assert rig.gradient_error() == 0 and len(rig.events("fp32_model")) == 1


def in_a_block(precision, loss):
    with precision.autocast():
        value = loss()
    precision.backward(value)


def evaluating(precision, loss):
    with torch.no_grad(), precision.autocast():
        loss()


LOOPS = {"function": MixedPrecision.backward, "block": in_a_block, "evaluation": evaluating}


@pytest.mark.parametrize("kind", [RuntimeError, KeyError, torch.OutOfMemoryError])
@pytest.mark.parametrize("loop", LOOPS)
def test_memory_is_freed_with_no_garbage_collection(loop, kind):
    def forward(m, x):
        hidden = m.net(x)
        if len(x) > 4:
            raise kind("too large")
        return hidden.square().mean()

    def step(model, precision, x):
        LOOPS[loop](precision, lambda: model(x))

    model = Net(forward, net=nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)))
    precision, x = MixedPrecision(model), torch.randn(8, 8)
    references = weakref.ref(x), weakref.ref(model.net[0].weight)
    gc.disable()
    try:
        for gain in (1, BEYOND_HALF, 1):
            step(model, precision, gain * x[:4])
        try:
            step(model, precision, x)
        except kind:
            del x
        assert references[0]() is None
        del model, precision
        assert references[1]() is None
    finally:
        gc.enable()


def interrupted(run, at):
    """Raise KeyboardInterrupt before that line of safetrain's. Returns how many have run."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("safetrain."):
            return None
        # Python itself cannot protect the first line of a context manager's exit.
        if event == "line" and frame.f_code.co_qualname != "Autocast.__exit__":
            count += 1
            if count == at:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        run()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return count


def thread_state(model):
    return (
        modes.stack(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
        torch.is_autocast_cache_enabled(),
        torch.is_grad_enabled(),
        autograd.saved_tensor_hooks(),
        getattr(compiler.stance(), "stance", "default"),
        ["forward" in vars(each) for each in model.modules()],
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("loop", LOOPS)
def test_after_ctrl_c_at_any_line_all_goes_on_as_in_plain_pytorch(loop, tries=60):
    def step(at):
        rig = Rig(fp32_modules=["2"])
        before = thread_state(rig.model)
        count = interrupted(lambda: LOOPS[loop](rig.precision, rig.loss), at)
        assert thread_state(rig.model) == before, at
        assert torch.equal(rig.model(rig.x), rig.twin(rig.x)), at
        rig.backward()
        assert rig.gradient_error() < 0.01 and not rig.precision.promoted, at
        assert thread_state(rig.model) == before, at
        return count

    step(0)  # It fills caches.
    lines = step(0)
    for at in random.Random(0).sample(range(1, lines), min(tries, lines - 1)):
        step(at)
