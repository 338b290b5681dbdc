import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import safetrain
from tests.inference.models import Angles, Loud, inputs, mlp, relative_error

aten = torch.ops.aten


class Attending(nn.Module):
    """torch's own layers, with a weight beyond fp16 that its parent reads for it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.mix, self.pool = nn.Linear(8, 8), nn.MultiheadAttention(8, 2, batch_first=True)
        self.pool.out_proj.weight.data *= 1e6

    def forward(self, x):
        x = self.mix(self.encoder(x.view(2, -1, 8)))
        return self.pool(x, x, x, need_weights=False)[0]


class Rotary(nn.Module):
    """Switches autocast off, as position codes do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.last = nn.Linear(8, 4)
        self.register_buffer("frequencies", 3000 * torch.rand(8, 8))

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            angles = x.float() @ self.frequencies
        return self.last(angles.sin())


class Summing(nn.Module):
    """Its running sum is too large for fp16 to add a small term to."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.term = nn.Linear(8, 4)

    def forward(self, x):
        term = self.term(x).abs()
        total = torch.full_like(term, 2048)
        for _ in range(4):
            total += term
        return total - 2048


class Breaking(Loud):
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.last(self.norm(self.loud(x)))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def compiled(module, **options):
    torch.compiler.reset()
    return torch.compile(module, backend="aot_eager", **options)


def exported(module, **options):
    return torch.export.export(module, (inputs(seed=2),), **options).module()


WAYS = {
    "eager": lambda module: module,
    "copied": copy.deepcopy,
    "pickled": lambda module: pickle.loads(pickle.dumps(module)),
    "exported": exported,
    "exported strictly": lambda module: exported(module, strict=True),
    "compiled": lambda module: compiled(module, fullgraph=True),
}
TRACED_BY_DYNAMO = ("exported strictly", "compiled")


@pytest.mark.parametrize("build", [Loud, Angles, Attending, Rotary, Summing])
@pytest.mark.parametrize(
    "way", [pytest.param(w, marks=[pytest.mark.slow] * (w in TRACED_BY_DYNAMO)) for w in WAYS]
)
def test_it_gives_fp32s_result_where_half_does_not(build, way):
    model, x = build().eval(), inputs()
    expected = model(x).detach()
    assert not safetrain.diagnose(model, [x]).half_error < 0.01
    result = WAYS[way](safetrain.to_half(model, [x]).unguarded())(x)
    assert result.dtype is torch.float32
    assert relative_error(result, expected) < 2e-3


def test_the_exported_graph_has_the_policys_dtypes_and_any_batch_size():
    model = Loud()
    plain = safetrain.to_half(model, [inputs()]).unguarded()
    program = torch.export.export(
        plain, (inputs(),), dynamic_shapes={"x": {0: torch.export.Dim("n")}}
    )
    layers = program.graph.find_nodes(op="call_function", target=aten.linear.default)
    dtypes = [node.meta["val"].dtype for node in layers]
    assert dtypes == [torch.float16, torch.float32, torch.float16]
    assert relative_error(program.module()(inputs()[:3]), model(inputs()[:3]).detach()) < 2e-3


@pytest.mark.slow
def test_a_graph_break_changes_nothing():
    half = safetrain.to_half(Breaking(), [inputs()])
    assert relative_error(compiled(half.unguarded())(inputs()), half(inputs())) < 1e-3


def test_it_never_reads_a_value():
    half = safetrain.to_half(Loud(), [inputs()])
    plain = half.unguarded()
    with Operators() as operators:
        plain(inputs())
    assert aten._local_scalar_dense.default not in operators.seen
    assert plain.to("meta")(inputs().to("meta")).shape == (16, 4)  # Which has none to read.
    assert half(inputs()).isfinite().all()


def test_an_overflow_is_not_repaired():
    half, x = safetrain.to_half(mlp(), [inputs()]), inputs(1e6)
    assert half(x).isfinite().all()
    assert not half.unguarded()(x).isfinite().all()


def test_it_has_the_originals_class_keys_and_parts():
    model = Loud()
    half = safetrain.to_half(model, [inputs()])
    plain = half.unguarded()
    assert type(plain) is Loud
    assert list(plain.state_dict()) == list(model.state_dict())
    assert torch.equal(plain(inputs()), half(inputs()))
    assert torch.equal(plain.loud(plain.first(inputs())), half.loud(half.first(inputs())))
    assert not torch.is_autocast_enabled("cpu")
    assert math.isfinite(safetrain.to_half(plain, [inputs()]).error)
