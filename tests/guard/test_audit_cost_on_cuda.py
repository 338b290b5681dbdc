"""What an audit costs, in the counts of the simulated device, and its recomputation."""

import copy
import gc
import itertools
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import cuda, nn

from safetrain import MixedPrecision
from safetrain.guard.audit import audit, recomputation
from tests.cases.device import is_simulated, reset_peak, stack, waits
from tests.cases.doors import DOORS
from tests.cases.more_models import Net

pytestmark = pytest.mark.skipif(not cuda.is_available(), reason="needs a CUDA device")


def residual_network():
    def block():
        units = [m for _ in range(2) for m in (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))]
        body = nn.Sequential(*units[:2], nn.ReLU(inplace=True), *units[2:])
        return Net(lambda m, x: m.body(x).add_(x).relu_(), body=body)

    blocks = nn.Conv2d(3, 4, 1), *(block() for _ in range(10))
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1)), torch.randn(16, 3, 16, 16)


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 64, 0.1, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(*(copy.deepcopy(layer) for _ in range(6))), torch.randn(32, 16, 16)


MODELS = {
    "activations": lambda: (stack(32, 24), torch.randn(1024, 32)),
    "weights": lambda: (stack(256, 8), torch.randn(4, 256)),
    "residual network": residual_network,
    "transformer": transformer,
}


def peak_of(name, door, *, compiled=False):
    """In two steps of Adam, both of which are audited."""
    torch.manual_seed(0)
    reset_peak()
    idle = cuda.memory_allocated()
    model, x = (each.cuda() for each in MODELS[name]())
    optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
    precision = door and DOORS[door](model, optimizer)
    forward = torch.compile(model) if compiled else model
    for _ in range(2):
        optimizer.zero_grad()
        if precision:
            precision.backward(lambda: (forward(x) - 1).square().mean() / 8)
        else:
            (
                torch.autocast("cuda", torch.float16)(forward)(x).float() - 1
            ).square().mean().backward()
        optimizer.step()
    assert not precision or {event.kind for event in precision.events} <= {"rescaled"}
    return cuda.max_memory_allocated() - idle


@pytest.mark.parametrize("name", MODELS)
def test_an_audit_needs_little_more_memory_than_torch_amp(name):
    if not is_simulated():
        pytest.skip("a real allocator's blocks would outweigh these models")
    limit = 1.15 * peak_of(name, None)
    assert all(peak_of(name, door) <= limit for door in DOORS)


@pytest.mark.slow
@pytest.mark.parametrize("door", DOORS)
def test_so_does_that_of_a_compiled_model(door):
    if not is_simulated():
        pytest.skip("a real allocator's blocks would outweigh this model")
    ours, amps = (peak_of("activations", each, compiled=True) for each in (door, None))
    assert ours <= 1.15 * amps


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("name", ["weights", "residual network"])
def test_an_audit_waits_a_few_times_however_many_layers_there_are(name, door, trains):
    torch.manual_seed(0)
    model, x = (each.cuda() for each in MODELS[name]())
    precision, x = DOORS[door](model, audit_every=1), x[:4]

    def step():
        precision.backward(lambda: (model(x) - 1).square().mean() / 8)

    def evaluate():
        with torch.no_grad(), precision.autocast():
            model(x)

    counts = [waits(step if trains else evaluate) for _ in range(2)]
    assert 2 <= counts[1] <= 12


class Doubled(torch.autograd.Function):
    """Edits its input where no function mode sees it, as an extension's kernel may."""

    @staticmethod
    def forward(ctx, x):
        with torch._C.DisableTorchFunction():
            x.mul_(2)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def through_data(m, x, earlier):
    y = x * 1.5
    y.data.clamp_(-1, 1)
    return y


def through_a_view(m, x, earlier):
    y = x + earlier
    y[:, :4].mul_(0.5)
    y[0] = earlier[1]
    return y


def edited_after_use(m, x, earlier):
    y = (x + m.table).sin()
    m.table.add_(1)
    return y


def with_a_slope(m, x, earlier):
    (slope,) = torch.autograd.grad(m.layer(x).tanh().sum(), x, create_graph=True)
    return x + slope


def with_a_cache(m, x, earlier):
    m.cache.append(x)
    return torch.stack(m.cache).mean(0)


def in_fp32(m, x, earlier):
    with torch.autocast("cuda", enabled=False):
        return m.layer(x.float())


STATEMENTS = [
    *(through_data, through_a_view, edited_after_use, with_a_slope, with_a_cache, in_fp32),
    lambda m, x, earlier: m.layer(x),
    lambda m, x, earlier: m.layer(x).relu_(),
    lambda m, x, earlier: m.norm(x).add_(earlier),
    lambda m, x, earlier: F.dropout(x, 0.3).tanh(),
    lambda m, x, earlier: F.rrelu(x, training=True),
    lambda m, x, earlier: F.scaled_dot_product_attention(
        x[None], x[None], earlier[None], None, 0.2
    )[0],
    lambda m, x, earlier: x * earlier.sigmoid(),
    lambda m, x, earlier: torch.cat(x.chunk(2, 1)[::-1], 1).T.contiguous().T.cos(),
    lambda m, x, earlier: (x * random.random()).unsqueeze_(0).softmax(-1)[0],
    lambda m, x, earlier: Doubled.apply(x + 1).sin(),
    lambda m, x, earlier: m.attention(x, x, earlier)[0],
    lambda m, x, earlier: torch.utils.checkpoint.checkpoint(m.layer, x, use_reentrant=False),
]


def assert_recomputed_exactly(model, loss, monkeypatch):
    """In 16 bits and in fp32, with no memory to spare."""
    if not is_simulated():
        pytest.skip("real kernels add in any order")

    def compare(batch, history, result):
        for plan in (batch.engine.plan, batch.all_fp32()):
            plain = batch.trial(plan, scale=1.0)
            buffers, passes = [each.clone() for each in model.buffers()], batch.passes
            found = recomputation.trial(batch, 0, plan, scale=1.0)
            assert found.ok and batch.passes == passes + 1
            for key, (_, gradient) in plain.gradients.items():
                same.append(torch.equal(found.gradients[key][1], gradient))
            same.extend(map(torch.equal, model.buffers(), buffers))
        return audit.Outcome(0.0, 0.0, False)

    same, repeats, repeat = [], [], recomputation._Segment.repeat
    monkeypatch.setattr(audit, "audit", compare)
    monkeypatch.setattr(recomputation._Segment, "repeat", lambda s: repeats.append(repeat(s)))
    MixedPrecision(model, dtype="bf16").backward(loss)
    assert same and all(same) and len(repeats) > 4


@pytest.mark.parametrize("seed", range(12))
def test_recomputation_gives_the_same_bits_and_leaves_nothing(seed, monkeypatch):
    draw = random.Random(seed)
    program = [(draw.choice(STATEMENTS), draw.randrange(-4, 0)) for _ in range(40)]

    def forward(m, x):
        m.cache, results = [], [m.layer(x)] * 4
        for statement, back in program:
            results.append(statement(m, results[-1], results[back]))
        m.cache = []
        references.extend(weakref.ref(each.untyped_storage()) for each in results)
        return results[-1].square().mean()

    torch.manual_seed(seed)
    layers = {"norm": nn.BatchNorm1d(8), "attention": nn.MultiheadAttention(8, 2, dropout=0.2)}
    model, references = Net(forward, layer=nn.Linear(8, 8), **layers), []
    model.register_buffer("table", torch.randn(16, 8))
    model, x = model.cuda(), torch.randn(16, 8).cuda()
    gc.disable()
    try:
        assert_recomputed_exactly(model, lambda: model(x), monkeypatch)
        assert all(each() is None for each in references)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
def test_so_it_does_in_transformers_with_dropout_and_a_cache(kind, monkeypatch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 16}
    config = transformers.AutoConfig.for_model(kind, **sizes, num_hidden_layers=4)
    config.attention_dropout = 0.1
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).cuda().train()
    words = torch.randint(16, (2, 4)).cuda()
    assert_recomputed_exactly(model, lambda: model(words, labels=words).loss, monkeypatch)


_calls = itertools.count()


@torch.library.custom_op("cases::mask_by_a_counter", mutates_args=())
def mask_by_a_counter(x: torch.Tensor) -> torch.Tensor:
    """As a kernel with a generator of its own, which the model seeds in each call."""
    return x * (next(_calls) % 3)


mask_by_a_counter.register_autograd(lambda context, gradient: gradient)


@pytest.mark.parametrize("door", DOORS)
def test_a_kernel_that_cannot_be_repeated_raises_no_alarm(door, monkeypatch):
    def forward(m, x):
        globals()["_calls"] = itertools.count(1)
        for layer in m.layers:
            x = x + layer(mask_by_a_counter(x)).tanh()
        return x

    torch.manual_seed(0)
    model = Net(forward, layers=nn.ModuleList(nn.Linear(8, 8) for _ in range(10))).cuda()
    monkeypatch.setattr(recomputation, "_statistic", lambda name, device: 0)
    precision, x = DOORS[door](model), torch.randn(64, 8).cuda()
    precision.backward(lambda: model(x).square().mean() / 64)
    assert {event.kind for event in precision.events} <= {"rescaled"}
