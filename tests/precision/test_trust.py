"""Healthy calls come to run with no function mode, and nothing is lost by that."""

import copy
import itertools
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import emulation
from safetrain.compat import modes
from safetrain.precision.engine import Engine
from safetrain.precision.weights import WeightCopy
from tests.cases.doors import DOORS
from tests.cases.judge import flat_gradient
from tests.cases.more_models import Net
from tests.guard.rigs import BEYOND_HALF, relative_error

HEALTHY_STEPS = 40
RARE = threading.Event()  # Takes a branch that no attribute and no argument gives away.
NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_CUDA)])
def device(request):
    with emulation.forced(native=True):
        yield request.param


@pytest.fixture(params=DOORS)
def door(request):
    return DOORS[request.param]


class Run:
    """A model beside its fp32 twin. A negative gain sets `RARE`."""

    def __init__(self, door, device, function, **policy):
        torch.manual_seed(0)
        layers = {"first": nn.Linear(8, 8), "second": nn.Linear(8, 8), "last": nn.Linear(8, 8)}
        self.model = Net(function, scale=nn.Parameter(torch.ones(8)), **layers).to(device)
        self.twin, self.x = copy.deepcopy(self.model), torch.rand(32, 8, device=device)
        self.guard = door(self.model, **policy)

    def loss(self, model, gain=1.0, *args):
        RARE.set() if gain < 0 else RARE.clear()
        return model(abs(gain) * self.x, *args).float().square().mean()

    def train(self, gain=1.0, *args, steps=1):
        for _ in range(steps):
            self.model.zero_grad()
            self.guard.backward(lambda: self.loss(self.model, gain, *args))

    def evaluate(self, gain=1.0, *, steps=1):
        RARE.set() if gain < 0 else RARE.clear()
        for _ in range(steps):
            with torch.no_grad(), self.guard.autocast():
                output = self.model(abs(gain) * self.x)
        return output

    def error(self, gain=1.0, *args):
        self.twin.zero_grad()
        self.loss(self.twin, gain, *args).backward()
        return relative_error(flat_gradient(self.model), flat_gradient(self.twin))


class Modes:
    """Notes whether a function mode is on. A lock keeps it out of the model's state."""

    def __init__(self):
        self.lock, self.seen = threading.Lock(), []

    def note(self, x):
        self.seen.append(modes.innermost() is not None)
        return x


def test_only_the_module_that_needs_the_table_keeps_the_mode(door, device):
    outer, inner = Modes(), Modes()
    run = Run(door, device, lambda m, x: m.last(outer.note(m.square(m.first(x)).relu())))
    run.model.square = Net(lambda m, x: inner.note(x * x), unused=nn.Linear(1, 1)).to(device)
    run.train(steps=10)
    assert outer.seen[0] and not outer.seen[-1] and inner.seen[-1]
    run.evaluate(steps=6)
    assert not outer.seen[-1] and inner.seen[-1]


def test_a_layer_that_normalises_by_its_own_size_is_trusted(door, device):
    seen = Modes()

    def forward(m, x):
        hidden = seen.note(m.first(x).float())
        return m.last(hidden * torch.rsqrt(hidden.pow(2).mean(-1, keepdim=True) + 1e-6))

    run = Run(door, device, forward)
    run.train(steps=10)
    assert not seen.seen[-1]
    run.train(BEYOND_HALF)
    assert run.guard.promoted == ["first"] and run.error(BEYOND_HALF) < 0.01


def _transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
    return nn.Sequential(nn.Linear(8, 8), layer, nn.LayerNorm(8), nn.Linear(8, 8))


def _convolutions():
    layers = nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), nn.BatchNorm1d(4)
    return nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Conv1d(4, 4, 1), nn.AvgPool1d(2))


def _recurrent():
    def forward(m, x):
        state = torch.zeros_like(x[:, 0])
        for each in x.unbind(1):
            state = torch.sigmoid(m.gate(each)) * m.cell(state + each).tanh()
        return m.cell(state)

    return Net(forward, gate=nn.Linear(8, 8), cell=nn.Linear(8, 8))


def _checkpointed(reentrant):
    def forward(m, x):
        return m.last(checkpoint(m.block, m.first(x), use_reentrant=reentrant))

    return lambda: Net(forward, first=nn.Linear(8, 8), block=_transformer(), last=nn.Linear(8, 8))


def _stochastic_depth():
    def forward(m, x):
        for block in m.blocks:
            x = x + block(x) if random.random() < 0.7 else x
        return m.last(x)

    blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(3))
    return Net(forward, blocks=blocks, last=nn.Linear(8, 8))


def _constrained():
    def forward(m, x):
        m.first.weight.data.clamp_(-0.2, 0.2)
        return m.last(m.first(x))

    return Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))


def _gaussian():
    def forward(m, x):
        return torch.distributions.Normal(m.mean(x), F.softplus(m.spread(x)) + 0.5).log_prob(x)

    return Net(forward, mean=nn.Linear(8, 8), spread=nn.Linear(8, 8))


def _with_a_block():
    def forward(m, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return m.last(m.first(x))

    return Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))


def _tied():
    def forward(m, x):
        words = x.argmax(-1)
        return m.head(m.first(x + m.words(words)) + m.words(7 - words))

    model = Net(forward, words=nn.Embedding(8, 8), first=nn.Linear(8, 8), head=nn.Linear(8, 8))
    model.head.weight = model.words.weight
    return model


def _mean_teacher(is_first):
    def forward(m, x):
        def teacher():
            with torch.no_grad():
                return torch.func.functional_call(m.student, dict(m.teacher.named_parameters()), x)

        return -teacher() + m.student(x) if is_first else m.student(x) - teacher()

    return lambda: Net(forward, student=nn.Linear(8, 8), teacher=nn.Linear(8, 8))


def _edited_later():
    def forward(m, x):
        if m.calls.add_(1) > 20:
            m.first.weight.data.mul_(0.9)
            m.last.weight.data = m.last.weight.data.flip(0)
        return m.last(m.first(x))

    model = Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))
    model.register_buffer("calls", torch.tensor(0))
    return model


def _edited_at_random():
    def forward(m, x):
        if random.random() < 0.3 and m.training:
            m.first.weight.data.neg_()
        return m.last(m.first(x))

    return Net(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 8))


def _fixed_point():
    def forward(m, x):
        state = x
        with torch.no_grad():
            for _ in range(3):
                state = m.cell(state + x).tanh()
        return m.last(m.last(m.cell(state + x)))

    return Net(forward, cell=nn.Linear(8, 8), last=nn.Linear(8, 8))


def _once_in_fp32():
    def forward(m, x):
        hidden = m.cell(x)
        with torch.autocast(x.device.type, enabled=False):
            return m.cell(hidden.float())

    return Net(forward, cell=nn.Linear(8, 8))


def _with_a_slope():
    def forward(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            energy = m.cell(m.cell(x).tanh()).float().square().sum()
            (slope,) = torch.autograd.grad(energy, x, create_graph=m.training)
        return m.last(slope)

    return Net(forward, cell=nn.Linear(8, 8), last=nn.Linear(8, 8))


MODELS = {
    "fixed point": _fixed_point,
    "once in fp32": _once_in_fp32,
    "with a slope": _with_a_slope,
    "edited at random": _edited_at_random,
    "teacher first": _mean_teacher(True),
    "teacher last": _mean_teacher(False),
    "edited later": _edited_later,
    "tied": _tied,
    "own autocast block": _with_a_block,
    "transformer": _transformer,
    "convolutions": _convolutions,
    "recurrent": _recurrent,
    "checkpointed": _checkpointed(False),
    "reentrant": _checkpointed(True),
    "stochastic depth": _stochastic_depth,
    "constrained": _constrained,
    "gaussian": _gaussian,
}


@pytest.mark.parametrize("name", MODELS)
def test_trusted_steps_have_the_bits_of_watched_ones(name, door, device, monkeypatch):
    def trained():
        torch.manual_seed(0)
        random.seed(0)
        model = MODELS[name]().to(device)
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        guard, outputs = door(model, optimizer, audit_every=0), []
        for x in torch.randn(14, 2, 4, 8, device=device):
            optimizer.zero_grad()
            guard.backward(lambda: model(x).float().square().mean())
            guard.step()
            with torch.no_grad(), guard.autocast():
                outputs.append(model.eval()(x))
            model.train()
        return outputs, model.state_dict(), [each.kind for each in guard.events]

    *found, events = trained()
    monkeypatch.setattr(Engine, "can_trust", lambda self: False)
    *expected, expected_events = trained()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert events == expected_events


def test_a_models_own_block_changes_no_dtype(door, device):
    seen = Modes()

    def forward(m, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            seen.seen.append((hidden := m.first(x)).dtype)
        return hidden

    Run(door, device, forward, audit_every=0).train(steps=8)
    assert set(seen.seen) == {torch.float16}


def _late(fault):
    return lambda m, x: m.last(fault(m.first(x)) if RARE.is_set() else m.first(x))


def _hooked(hidden):
    hidden.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return hidden


def _counted(hidden):
    rows = torch.zeros(4096, dtype=torch.long, device=hidden.device)
    total = torch.zeros_like(hidden[:1]).index_add_(0, rows, hidden.abs().repeat(133, 1)[:4096] + 1)
    return hidden * total / 4096


LATE_BRANCHES = {
    "a tiny factor": lambda hidden: hidden * 1e-9 * 1e9,
    "a square": lambda hidden: (scaled := 3000 * hidden) * scaled / 9e6,
    "a mask": lambda hidden: hidden.masked_fill(hidden < -0.5, -1e9).softmax(-1),
    "a long sum": _counted,
    "a hook": _hooked,
}


@pytest.mark.parametrize("name", LATE_BRANCHES)
def test_a_new_branch_gets_the_table_at_once(name, door, device):
    run = Run(door, device, _late(LATE_BRANCHES[name]))
    run.train(steps=HEALTHY_STEPS)
    for _ in range(8):
        run.train(-1.0)
        assert run.error(-1.0) < 0.01
    assert not run.guard.promoted and not run.guard.summary()["dropped_steps"]


@pytest.mark.parametrize("source", ["attribute", "argument"])
def test_a_number_that_leaves_fp16s_range_gets_the_table_at_once(source, door, device):
    def forward(m, x, given):
        factor = m.factor if source == "attribute" else given
        return m.last(m.first(x) * factor / factor)

    run = Run(door, device, forward)
    for factor, steps in ((0.5, HEALTHY_STEPS), (1e-9, 1)):
        run.model.factor = run.twin.factor = factor
        run.train(1.0, factor if source == "argument" else 1.0, steps=steps)
    assert run.error(1.0, 1e-9) < 0.01


@pytest.mark.parametrize("gain", [-1.0, -BEYOND_HALF])
def test_a_first_edit_in_place_is_never_made_twice(gain, door, device):
    def forward(m, x):
        if RARE.is_set():
            with torch.no_grad():
                m.scale.mul_(2)
        return m.last(m.first(x) * m.scale)

    run = Run(door, device, forward)
    run.train(steps=HEALTHY_STEPS)
    run.train(gain)
    assert run.model.scale.tolist() == [2] * 8
    assert run.guard.summary()["dropped_steps"] == (gain < -1)
    run.train(-BEYOND_HALF / 1e3)
    assert run.model.scale.tolist() == [4] * 8


def test_a_first_edit_of_a_layer_counts_in_its_own_call(door, device):
    def forward(m, x):
        if RARE.is_set():
            with torch.no_grad():
                m.last.weight.neg_()
        return m.last(m.first(x))

    run = Run(door, device, forward)
    run.train(steps=HEALTHY_STEPS)
    run.evaluate(steps=HEALTHY_STEPS)
    run.train(-1.0)
    assert run.error(-1.0) < 0.01
    run.evaluate(steps=HEALTHY_STEPS)
    assert relative_error(run.evaluate(-1.0), run.twin(run.x).detach()) < 0.01


def test_a_layer_in_a_loop_needs_no_mode_and_has_one_copy(door, device, monkeypatch):
    def forward(m, x):
        steps = list(itertools.accumulate(range(5), lambda x, _: m.first(x), initial=x))[1:]
        copies.seen.append(len({each.grad_fn._saved_mat2.data_ptr() for each in steps[1:]}))
        return steps[-1]

    copies = Modes()
    run = Run(door, device, forward, audit_every=0)
    run.train(steps=10)
    monkeypatch.setattr(WeightCopy, "_keep", None)  # Only the mode makes its copies there.
    run.train()
    assert set(copies.seen) == {1} and run.error() < 0.01 and not run.guard.events


HIDING = {
    "a division": lambda m, x: m.last(x / m.first(x).abs().amax()),
    "a tanh after a small factor": lambda m, x: m.last((m.first(x) * (m.scale * 1e-6)).tanh()),
    "a floor": lambda m, x: F.linear(x, m.last.weight.abs() / -1e4, 999 * m.scale).relu(),
    "a maximum's index": lambda m, x: m.first(x).max(-1).indices,
    "a comparison": lambda m, x: (hidden := m.first(x).abs()) > hidden.roll(1, -1),
    "a softmax after a small factor": lambda m, x: (m.first(x).float().abs() * -1e-5).softmax(-1),
    "a choice": lambda m, x: m.first(x).argmax(-1),
    "a lowest score": lambda m, x: -m.first(x).abs(),
}


@pytest.mark.parametrize("name", HIDING)
def test_an_evaluation_finds_an_overflow_that_its_code_hides(name, door, device):
    run = Run(door, device, HIDING[name])
    run.evaluate(steps=HEALTHY_STEPS)
    found, expected = run.evaluate(BEYOND_HALF), run.twin(BEYOND_HALF * run.x).detach()
    assert run.guard.promoted and relative_error(found, expected) < 0.01


def test_a_decay_that_is_masked_with_infinity_is_not_replayed(door, device):
    calls = Modes()

    def forward(m, x):
        sums = calls.note(m.first(x)).float().cumsum(-1)
        return m.last(sums.masked_fill(x > 0.5, -torch.inf).exp()).tanh()

    run = Run(door, device, forward, audit_every=0)
    run.evaluate(steps=12)
    assert len(calls.seen) == 12


def test_code_that_branches_on_a_value_keeps_the_table_without_gradients(door, device):
    def forward(m, x):
        hidden = m.first(x)
        return m.last(hidden * 1e-9 * 1e9 if x.amax() > 1 else hidden)

    run = Run(door, device, forward)
    run.evaluate(steps=HEALTHY_STEPS)
    assert relative_error(run.evaluate(2.0), run.twin(2 * run.x).detach()) < 0.01


def _beyond(length):
    def forward(m, batch, task=0):
        hidden = m.first(batch["x"])
        return hidden * 1e-9 * 1e9 if len(hidden) > length or task == 3 else hidden

    return forward


@pytest.mark.parametrize(
    ("length", "earlier", "rows", "task"),
    [(20, [20], 21, 1), (16, range(2, 17), 17, 1), (32, [20], 20, 3)],
    ids=["a new shape", "past a power of two", "a new integer"],
)
def test_a_branch_on_a_size_gets_the_table_without_gradients(
    length, earlier, rows, task, door, device
):
    run = Run(door, device, _beyond(length))
    with torch.no_grad():
        for size, given in [*((size, 1) for size in earlier for _ in range(10)), (rows, task)]:
            with run.guard.autocast():
                found = run.model({"x": run.x[:size]}, given)
        assert relative_error(found, run.twin({"x": run.x[:rows]}, task)) < 0.01


def test_lengths_that_keep_changing_are_trusted(door, device):
    seen = Modes()
    run = Run(door, device, lambda m, x: seen.note(m.first(x)), audit_every=0)
    for rows in range(2, 90):
        run.x = torch.rand(rows, 8, device=device)
        run.train()
    assert sum(seen.seen) <= 20


def test_a_model_whose_path_keeps_changing_is_seldom_replayed(door, device):
    calls = Modes()

    def forward(m, x):
        hidden = calls.note(m.first(x))
        for _ in range(random.randrange(97)):
            hidden = hidden + 0
        return m.last(hidden)

    run = Run(door, device, forward, audit_every=0)
    random.seed(0)
    run.train(steps=100)
    assert len(calls.seen) <= 110


def test_a_replaced_forward_is_never_passed_over(door, device):
    run = Run(door, device, lambda m, x: m.last(m.first(x)))
    run.train(steps=HEALTHY_STEPS)
    for model in run.model, run.twin:
        model.first.forward = lambda x, layer=model.first: F.linear(x, layer.weight, layer.bias) * 2
    run.train()
    assert run.error() < 0.01


def test_an_audit_gives_its_batch_the_table(door, device):
    """Nothing else shows a number that follows from hidden state."""

    def forward(m, x):
        factor = 1e-9 if RARE.is_set() else 0.5
        return m.last(m.first(x) * factor * m.scale / factor)

    run = Run(door, device, forward, audit_every=HEALTHY_STEPS + 1)
    run.train(steps=HEALTHY_STEPS)
    for _ in range(2):
        run.train(-1.0)
        assert run.error(-1.0) < 0.01 and not run.guard.promoted


def test_many_small_weights_get_their_own_gradients(door, device):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(200, 200, bias=bool(i % 2)) for i in range(7))).to(device)
    guard, x, found = door(model, audit_every=0), torch.randn(200, device=device), []
    for _ in range(8):
        model.zero_grad()
        guard.backward(lambda: model(x).float().square().sum() / 100)
        found.append(flat_gradient(model))
    assert torch.equal(found[2], found[-1])


def test_a_half_model_comes_to_be_trusted(device):
    seen = Modes()
    layers = {"first": nn.Linear(8, 64), "last": nn.Linear(64, 8)}
    model = Net(lambda m, x: m.last(seen.note(m.first(x).relu())), **layers).to(device)
    half = safetrain.to_half(model, [x := torch.rand(4, 8, device=device)])
    outputs = [half(x) for _ in range(8)]
    calls = len(seen.seen)
    assert torch.equal(half(x), outputs[0]) and seen.seen[calls:] == [False]


def test_the_hooks_of_an_unused_head_are_not_called(door, device):
    run = Run(door, device, lambda m, x: (m.first(x), m.second(x)), audit_every=0)
    calls = Modes()
    for each in run.model.second.parameters():
        each.register_hook(calls.note)
        each.register_post_accumulate_grad_hook(calls.note)
    for _ in range(8):
        run.guard.backward(lambda: run.model(run.x)[0].float().square().mean())
    assert not calls.seen and run.model.second.weight.grad is None


def test_a_dropped_batch_gives_no_hook_a_missing_gradient(door, device):
    run = Run(door, device, lambda m, x: m.first(x))
    run.model.first.weight.register_hook(lambda gradient: gradient.clamp(-1, 1))
    run.train(torch.nan)
    assert run.guard.summary()["dropped_steps"] == 1


@NO_CUDA
def test_what_was_learnt_on_cuda_is_not_trusted_on_the_cpu(door):
    seen = Modes()
    run = Run(door, "cuda", lambda m, x: seen.note(m.first(x).softmax(-1)), audit_every=0)
    run.train(steps=8)
    run.model.cpu()
    run.x = run.x.cpu()
    run.train()
    assert seen.seen[-2:] == [False, True]
