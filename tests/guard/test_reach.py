"""Whatever a call can reach is as after one pass, or as before it if the batch is dropped."""

import collections
import copy
import dataclasses
import math
import pathlib
import random
import types

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn

from tests.cases.doors import DOORS
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Hidden(Slotted):
    """A property hides the slot, and makes a new object each time that it is read."""

    __slots__ = ()
    count = property(lambda self: [Slotted.count.__get__(self)])

    def __init__(self, count=0):
        Slotted.count.__set__(self, count)


def bump(holder):
    holder.count += 1


def numpy_draws(generator):
    return generator.bit_generator.state["state"]["state"]


ONE = torch.ones(1)
# By name: how to make the state, to edit it, and to read it.
KINDS = {
    "metric": (torchmetrics.SumMetric, lambda m: m.update(ONE), lambda m: (m.sum_value.item(),)),
    "metric of lists": (torchmetrics.CatMetric, lambda m: m(ONE), lambda m: len(m.value)),
    "NumPy generator": (lambda: np.random.default_rng(0), lambda g: g.random(), numpy_draws),
    "RandomState": (
        lambda: np.random.RandomState(0),
        lambda g: g.rand(),
        lambda g: g.get_state()[2],
    ),
    "Random": (lambda: random.Random(0), lambda g: g.random(), lambda g: g.getstate()),
    "array": (lambda: np.zeros(3), lambda a: a.__iadd__(1), lambda a: a.tolist()),
    "view": (lambda: torch.zeros(3, 4), lambda t: t.T[1, ::2].add_(1), lambda t: t.tolist()),
    "out=": (lambda: torch.zeros(2), lambda t: torch.add(t, 1, out=t), lambda t: t.tolist()),
    "data": (lambda: torch.zeros(2), lambda t: t.data.add_(1), lambda t: t.tolist()),
    "shape": (lambda: torch.zeros(2), lambda t: t.unsqueeze_(0), lambda t: t.shape),
    "nested": (lambda: {"a": ([],)}, lambda d: d["a"][0].append(1), lambda d: len(d["a"][0])),
    "deque": (lambda: collections.deque([1, 2, 3]), lambda d: d.rotate(), list),
    "counter": (collections.Counter, lambda c: c.update("a"), dict),
    "set": (set, lambda s: s.add(len(s)), set),
    "object": (lambda: types.SimpleNamespace(count=0), bump, lambda o: o.count),
    "class": (lambda: type("Settings", (), {"count": 0}), bump, lambda o: o.count),
    "array of a tensor": (lambda: torch.zeros(2), lambda t: t.numpy().__iadd__(1), torch.sum),
    "many lists": (lambda: [[] for _ in range(1000)], lambda b: b[7].append(1), lambda b: b[7]),
    "many arrays": (
        lambda: [np.zeros(100) for _ in range(1000)],
        lambda b: b[7].__iadd__(1),
        lambda b: b[7][0],
    ),
    "slots": (Slotted, bump, lambda o: o.count),
    "hidden slot": (Hidden, lambda o: o.__init__(o.count[0] + 1), lambda o: o.count),
    "path": (lambda: pathlib.Path("runs", "a"), str, str),
}


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("held", ["attribute", "argument"])
@pytest.mark.parametrize("kind", KINDS)
def test_state_moves_once_for_a_repaired_batch_and_not_for_a_bad_one(kind, held, door):
    make, edit, read = KINDS[kind]

    def forward(m, x, given):
        edit(m.state if given is None else given)
        return m.head(m.norm(m.first(x))).square().mean()

    torch.manual_seed(0)
    model = Net(forward, first=nn.Linear(4, 8), norm=nn.LayerNorm(8), head=nn.Linear(8, 1))
    state, expected, x = make(), make(), torch.randn(8, 4)
    model.state, given = (state, None) if held == "attribute" else (None, state)
    precision = DOORS[door](model)
    for gain in (1, BEYOND_HALF, math.nan, 1):
        precision.backward(lambda: model(gain * x, given))
        if not math.isnan(gain):
            edit(expected)
        assert read(state) == read(expected), f"after the batch of size {gain}"
    assert precision.promoted == ["first"] and precision.summary()["dropped_steps"] == 1


@pytest.mark.parametrize("door", DOORS)
def test_state_that_is_added_to_a_settled_model_is_covered(door):
    settings = types.ModuleType("settings")
    settings.calls = 0

    def forward(m, x):
        settings.calls += 1
        for each in m.boxes[0]:
            each.append(1)
        return m.head(m.norm(m.first(x))).square().mean()

    layers = {"first": nn.Linear(4, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 1)}
    model, x, late = Net(forward, boxes=([],), **layers), torch.randn(8, 4), []
    precision = DOORS[door](model)
    for _ in range(4):
        precision.backward(lambda: model(x))
    assert settings.calls == 4
    model.boxes[0].append(late)
    precision.backward(lambda: model(math.nan * x))
    assert (late, settings.calls) == ([], 4)


def rebind_buffer(m):
    m.total = m.total + 1


def rebind_tuple(m):
    m.pair = (m.pair[0] + 1,)


def fill_and_add(m):
    m.calls, m.held = m.calls + 1, m.held + 1
    m.empty.append(1)
    setattr(m.first, f"note{m.calls}", m.calls)


def in_place(m):
    m.total.add_(1), m.held.add_(1)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("seed", range(4))
def test_a_kept_walk_follows_any_mix_of_edits_by_the_call_and_its_caller(seed, door):
    def forward(m, x, edit):
        edit(m)
        return m.head(m.norm(m.first(x))).square().mean()

    def build():
        layers = {"first": nn.Linear(4, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 1)}
        state = {"calls": 0, "empty": [], "held": torch.zeros(()), "pair": (torch.zeros(()),)}
        model = Net(forward, **state, **layers)
        model.register_buffer("total", torch.zeros(()))
        return model

    def read(m):
        notes = [name for name in vars(m.first) if name.startswith("note")]
        return m.total.item(), m.held.item(), m.pair[0].item(), m.calls, m.empty, notes

    rng, model, twin, x = random.Random(seed), build(), build(), torch.randn(8, 4)
    precision = DOORS[door](model)
    edits = [rebind_buffer] * 4 + [id] * 4 + [rebind_tuple, fill_and_add]
    for step in range(40):
        between, within = rng.choice([*edits, in_place]), rng.choice(edits)
        between(model), between(twin)
        gain = math.nan if step % 5 == 4 else 1
        precision.backward(lambda: model(gain * x, within))
        if gain == 1:
            within(twin)
        assert read(model) == read(twin), f"at step {step}"


@pytest.mark.parametrize("door", DOORS)
def test_collections_that_each_call_replaces_keep_their_gradients_and_are_put_back(door):
    def forward(m, x):
        h = torch.tanh(m.first(x) + m.state[0])
        m.kept.append(h.detach())
        m.state, m.kept = (h,), m.kept[-2:]
        m.terms = {"size": h.square().mean()}
        return m.head(h).square().mean()

    torch.manual_seed(0)
    layers = {"first": nn.Linear(4, 8), "head": nn.Linear(8, 1)}
    model, x = Net(forward, state=(torch.zeros(8),), kept=[], **layers), torch.randn(8, 4)
    twin, precision = copy.deepcopy(model), DOORS[door](model)

    def loss(m):
        return m(x) + m.terms["size"] + m(x) + m.terms["size"]

    for _ in range(8):
        precision.backward(lambda: loss(model))
        loss(twin).backward()
        for each in (model, twin):
            each.state = (each.state[0].detach(),)
    torch.testing.assert_close(model.first.weight.grad, twin.first.weight.grad, rtol=0, atol=0.02)
    kept, before = model.kept, list(map(id, model.kept))
    precision.backward(lambda: model(math.nan * x))
    assert precision.dropped and model.kept is kept and list(map(id, kept)) == before


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("replay", ["repair", "audit"])
@pytest.mark.parametrize("editor", ["nobody", "the call", "its caller"])
def test_a_late_edit_of_a_data_set_is_never_made_twice(editor, replay, door):
    def forward(m, x):
        if editor == "the call" and x[0, 0] > 0:
            m.pictures[7] += 1
        return m.head(m.norm(m.first(x))).square().mean()

    torch.manual_seed(0)
    layers = {"first": nn.Linear(4, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 1)}
    model = Net(forward, pictures=[np.zeros(100) for _ in range(1000)], **layers)
    precision, x = DOORS[door](model, audit_every=20 if replay == "audit" else 0), torch.rand(8, 4)
    for _ in range(15):
        precision.backward(lambda: model(-x))
    for step in range(1, 31):
        if editor == "its caller":
            model.pictures[7] += 1
        gain = BEYOND_HALF if replay == "repair" else 1
        precision.backward(lambda: model(gain * x))
        assert model.pictures[7][0] == (0 if editor == "nobody" else step)
    assert precision.summary()["dropped_steps"] == (replay == "repair" and editor != "nobody")
    assert precision.promoted == (["first"] if replay == "repair" else [])
