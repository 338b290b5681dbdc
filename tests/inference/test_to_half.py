import collections
import copy
import io
import json
import math
import random
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import safetrain
from safetrain.errors import ConfigError
from tests.inference.models import (
    Angles,
    Lambda,
    Loud,
    Tempered,
    around,
    assert_untouched_by,
    inputs,
    mlp,
    relative_error,
)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def fp32_parameters(half):
    return {name for name, each in half.module.named_parameters() if each.dtype is torch.float32}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
        self.head.weight = self.embed.weight
        self.temperature = 1.0

    def forward(self, tokens):
        return {"logits": self.score(self.embed(tokens))}

    def score(self, features):
        return features @ self.head.weight.T / self.temperature


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1)
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            self.last = nn.utils.weight_norm(nn.Linear(8, 4))

    def forward(self, x, padding=None):
        return self.last(self.encoder(self.lstm(x)[0], src_key_padding_mask=padding))


# ---- What is stored in fp16


def test_a_healthy_model_is_all_fp16_and_its_error_is_measured():
    model, x = mlp(), inputs()
    half = safetrain.to_half(model, [x])
    assert half.fp32_modules == []
    assert {each.dtype for each in half.parameters()} == {torch.float16}
    assert half.error == pytest.approx(relative_error(half(x), model(x)))
    assert 1e-5 < half.error < 2e-3
    assert half(x).dtype is half(x.half()).dtype is torch.float32


@pytest.mark.parametrize(("peak", "promoted"), [(1e4, []), (3e4, ["loud"]), (3e5, ["loud"])])
def test_only_a_place_without_headroom_stays_in_fp32(peak, promoted):
    model = Loud(peak)
    half = safetrain.to_half(model, [inputs()])
    assert half.fp32_modules == promoted
    assert fp32_parameters(half) == ({"loud.weight", "loud.bias"} if promoted else set())
    assert relative_error(half(inputs(seed=2)), model(inputs(seed=2))) < 2e-3


def test_an_error_that_stays_finite_is_cured_in_the_fewest_places():
    model, x = Angles(), inputs(seed=2)
    half = safetrain.to_half(model, [inputs()])
    assert half.fp32_modules == ["angles"]
    assert relative_error(half(x), model(x)) < 2e-3
    loose = safetrain.to_half(model, [inputs()], tolerance=1.0)
    assert loose.fp32_modules == []
    assert loose.error > 0.05


@pytest.mark.parametrize("factor", [1e7, 1e-8])
def test_weights_outside_the_range_stay_in_fp32(factor):
    model, x = around(lambda x: x), inputs(1 / factor)
    model[0].weight *= factor
    half = safetrain.to_half(model, [x])
    assert fp32_parameters(half) == {"0.weight"}
    assert relative_error(half(x), model(x)) < 2e-3


def test_tied_weights_stay_tied_in_either_dtype():
    for named, dtype in [((), torch.float16), (["head"], torch.float32)]:
        half = safetrain.to_half(Tied(), [torch.arange(10)], fp32_modules=named)
        assert half.head.weight is half.embed.weight
        assert half.head.weight.dtype is dtype


def test_the_original_is_untouched_and_noise_is_no_error():
    half = assert_untouched_by(safetrain.to_half)
    assert half.fp32_modules == []
    assert half.calls == 0
    assert not any(each.training for each in half.modules())


def test_examples_take_each_form_on_layers_with_fused_kernels():
    model, x = Sequence().eval(), inputs().view(4, 4, 8)
    padding = torch.arange(4).expand(4, 4) > 2
    half = safetrain.to_half(model, iter([x, (x, padding), {"x": x.half(), "padding": None}]))
    assert half.fp32_modules == []
    assert relative_error(half(x), model(x)) < 3e-3


def test_a_halved_or_converted_model_converts():
    model, x = Loud(), inputs()
    for source in (Loud().half(), safetrain.to_half(model, [inputs(0.01)])):
        half = safetrain.to_half(source, x.half())
        assert half.fp32_modules == ["loud"]
        assert relative_error(half(x), model(x)) < 2e-3


# ---- Inputs unlike the examples


def scale_a_view(x):
    x[:, :4].mul_(1000)
    return x


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    ("function", "scale"),
    [
        (torch.relu, 1e6),
        (lambda x: x.mul_(1000), 1e3),
        (lambda x: x * 1000 / (x * 1000).abs().amax(), 1e3),
        (scale_a_view, 1e3),
        (lambda x: x / x.norm(dim=-1, keepdim=True), 1e-10),
    ],
)
@pytest.mark.parametrize("healthy_calls", [0, 40])
def test_an_input_beyond_the_examples_is_repaired(function, scale, context, healthy_calls):
    model = around(function)
    half = safetrain.to_half(model, [inputs()])
    before = half(inputs())
    with context():
        for _ in range(healthy_calls):
            assert torch.equal(half(inputs()), before)
        found = half(inputs(scale))
    assert half.fp32_modules == []
    assert relative_error(found, model(inputs(scale))) < 3e-3
    assert torch.equal(half(inputs()), before)


@pytest.mark.parametrize("seed", range(10))
def test_random_networks_follow_fp32_at_any_input_scale(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [nn.GELU, nn.Identity, lambda: nn.LayerNorm(8), lambda: nn.BatchNorm1d(8), nn.PReLU]
    model = nn.Sequential()
    for _ in range(choose.randint(2, 5)):
        model.extend([nn.Linear(8, 8), choose.choice(kinds)()])
        model[-2].weight *= 10 ** choose.uniform(0, 3)
    half = safetrain.to_half(model.eval(), [inputs()])
    for scale in (1, 1e2, 1e4, 1e6):
        assert relative_error(half(inputs(scale, 2)), model(inputs(scale, 2))) < 0.01


def linear_and_tanh(*sizes):
    return nn.Sequential(nn.Linear(*sizes), nn.Tanh())


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.LSTMCell, nn.RNNCell, linear_and_tanh])
@pytest.mark.parametrize("healthy_calls", [0, 40])
def test_a_gate_does_not_hide_an_input_beyond_the_range(layer, healthy_calls):
    torch.manual_seed(0)
    model, x = layer(8, 8), inputs()
    half = safetrain.to_half(model, [x])
    for _ in range(healthy_calls):
        half(x)
    x[:, 0], x[:, 1] = 1e5, 6e4
    assert relative_error(half(x)[0], model(x)[0]) < 0.01


def test_it_stays_guarded_under_autocast_and_compile():
    model, x = Loud(), inputs(100)
    with torch.autocast("cpu"), torch.inference_mode():
        half = safetrain.to_half(torch.compile(model, backend="eager"), [inputs()])
        found = half(x)
    assert half.fp32_modules == ["loud"]
    assert relative_error(found, model(x)) < 2e-3
    assert torch.equal(torch.compile(half, backend="eager")(x), found)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_is_judged_by_its_output():
    model = nn.Sequential(mlp()[:3], nn.Linear(32, 8), torch.jit.script(Loud()))
    with torch.enable_grad():
        half = safetrain.to_half(model, [inputs(100)])
    assert relative_error(half(inputs(1e4)), model(inputs(1e4))) < 0.01
    assert half[1].weight.dtype is torch.float16


def test_a_repair_is_logged_once(caplog):
    half = safetrain.to_half(Loud(1e4), [inputs()])
    half(inputs(30)), half(inputs(30))
    assert [record.message.split(" left")[0] for record in caplog.records] == ["loud (linear)"]


def test_a_call_that_edits_its_input_is_not_repeated(caplog):
    half = safetrain.to_half(Lambda(lambda x: x.add_(1).log()), [torch.ones(1)])
    x = torch.tensor([-5.0])
    assert half(x).isnan()
    assert x == -4
    assert "not finite" in caplog.text


def test_methods_submodules_and_attributes_are_the_originals_and_guarded():
    model, features = Tied(), inputs(1e5)
    half = safetrain.to_half(model, [torch.arange(10)])
    assert relative_error(half.head(features), model.head(features)) < 2e-3
    half.temperature = 2.0
    assert relative_error(half.score(features), model.score(features) / 2) < 2e-3
    assert not hasattr(half, "absent")


def test_a_part_stays_guarded_inside_another_model_whose_modules_have_the_same_names():
    inner = safetrain.to_half(around(torch.relu), [inputs()])
    outer = nn.Sequential(nn.Identity(), nn.Identity())
    outer[1].forward = lambda x: inner[0](x)
    outer = safetrain.to_half(outer, [inputs()])
    for _ in range(40):
        outer(inputs())
    assert relative_error(outer(inputs(1e6)), around(torch.relu)[0](inputs(1e6))) < 3e-3


def test_threads_share_a_model():
    half = safetrain.to_half(Loud(), [inputs()])
    batches = [inputs(10.0**power) for power in range(-2, 6)] * 4
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(half, batches))
    assert all(map(torch.equal, found, map(half, batches)))


# ---- Copies and files


def pickled(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_independent_and_guarded(duplicate):
    half, x = safetrain.to_half(Loud(), [inputs()]), inputs(1e4)
    expected = half(x)
    twin = duplicate(half).to("cpu").half()
    half.last.weight.zero_()
    assert torch.equal(twin(x), expected)
    assert fp32_parameters(twin) == {"loud.weight", "loud.bias"}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_moves_to_a_gpu_after_use():
    half, x = safetrain.to_half(Loud(), [inputs()]), inputs(1e4)
    expected = half(x)
    assert relative_error(half.to("cuda")(x.cuda()).cpu(), expected) < 2e-3


@pytest.mark.parametrize(
    ("build", "x"), [(Loud, inputs()), (Tied, torch.arange(10)), (Sequence, inputs().view(4, 4, 8))]
)
def test_a_saved_model_loads_back_exactly(build, x, tmp_path):
    half, blank = safetrain.to_half(build(), [x]), build()
    half.save(tmp_path / "half.safetensors")
    for parameter in blank.parameters():
        parameter.zero_()
    loaded = safetrain.load_half(blank, tmp_path / "half.safetensors")
    torch.testing.assert_close(loaded.state_dict(), half.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(loaded(x), half(x), rtol=0, atol=0)
    assert (loaded.error, loaded.fp32_modules) == (half.error, half.fp32_modules)
    assert len(list(loaded.parameters())) == len(list(blank.parameters()))
    assert not any(parameter.any() for parameter in blank.parameters())


def test_a_wrong_file_is_refused_by_name(tmp_path):
    path, tensors = tmp_path / "half.safetensors", mlp().state_dict()
    with pytest.raises(ConfigError, match=r"cannot read .*half\.safetensors"):
        safetrain.load_half(mlp(), path)
    safetrain.to_half(mlp(), [inputs()]).save(path)
    with pytest.raises(ConfigError, match=r"4\.bias is of shape \(4,\) in .* but absent"):
        safetrain.load_half(mlp()[:4], path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ConfigError, match="cannot read"):
        safetrain.load_half(mlp(), path)
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(ConfigError, match="no fp16 policy"):
        safetrain.load_half(mlp(), path)
    newer = {"safetrain.half": json.dumps({"format_version": 2})}
    safetensors.torch.save_file(tensors, path, newer)
    with pytest.raises(ConfigError, match="format version 2"):
        safetrain.load_half(mlp(), path)


@pytest.mark.parametrize(
    "keep",
    [
        lambda y: y,
        lambda y: [y, y * 2],
        lambda y: {"levels": (collections.deque([y]),)},
        lambda y: types.SimpleNamespace(pyramid=[y]),
        lambda y: torch.distributions.Normal(y, 1),
    ],
    ids=["attribute", "list", "nested", "object", "distribution"],
)
def test_what_a_forward_pass_left_behind_does_not_stop_a_copy(keep, tmp_path):
    class Keeps(Loud):
        def forward(self, x, state):
            self.kept = keep(self.first(x))
            return super().forward(x)

    model = Keeps()
    with torch.enable_grad():
        example = inputs(), types.SimpleNamespace(last=model.first(inputs()))
        expected = model(*example).detach()
    kept = model.kept
    assert safetrain.diagnose(model, [example]).first_overflow.module == "loud"
    safetrain.to_half(model, [example]).save(tmp_path / "half.safetensors")
    half = safetrain.load_half(model, tmp_path / "half.safetensors")
    assert model.kept is kept
    assert relative_error(half(*example), expected) < 2e-3
    assert relative_error(half.unguarded()(*example), expected) < 2e-3


@pytest.mark.parametrize(
    ("model", "examples", "options", "message"),
    [
        (mlp(), [], {}, "examples is empty"),
        (mlp(), None, {}, "must be a list"),
        (mlp(), [inputs(), (inputs(), inputs())], {}, "fails on example 1"),
        (mlp(), [inputs(math.nan)], {}, "NaN on example 0 in fp32 too"),
        (mlp(), [inputs()], {"tolerance": 0}, "tolerance is 0"),
        (mlp(), [inputs()], {"fp32_modules": ["Linaer"]}, "matches no module"),
        (mlp().state_dict(), [inputs()], {}, "must be an nn.Module"),
        (nn.LazyLinear(4), [inputs()], {}, "no values yet"),
        (Lambda(str), [inputs()], {}, "returns no tensor"),
    ],
)
def test_bad_arguments_are_refused(model, examples, options, message):
    with pytest.raises(ConfigError, match=message):
        safetrain.to_half(model, examples, **options)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_saved_model_has_its_extra_state_and_sparse_buffers(tmp_path, layout):
    path = tmp_path / "half.safetensors"
    model = nn.Sequential(nn.Linear(8, 8), Tempered(temperature=4.0, gain=3.0, layout=layout))
    safetrain.to_half(model, [inputs()]).save(path)
    loaded = safetrain.load_half(nn.Sequential(nn.Linear(8, 8), Tempered(layout=layout)), path)
    assert relative_error(loaded(inputs()), model(inputs())) < 2e-3


@pytest.mark.parametrize("state", [4, None, torch.arange(3.0), np.arange(2), ("a", b"b")], ids=repr)
def test_extra_state_may_be_any_plain_data_and_no_object(tmp_path, state):
    class Keeper(nn.Linear):
        kept = torch.zeros(1)

        def get_extra_state(self):
            return self.kept

        def set_extra_state(self, state):
            self.kept = state

    half, path = safetrain.to_half(Keeper(8, 8), [inputs()]), tmp_path / "half.safetensors"
    half.kept = state
    half.save(path)
    assert repr(safetrain.load_half(Keeper(8, 8), path).kept) == repr(state)
    half.kept = types.SimpleNamespace()
    with pytest.raises(ConfigError, match="_extra_state, of type SimpleNamespace"):
        half.save(path)


@pytest.mark.parametrize(
    "convert",
    [
        lambda half: half.to("cpu", torch.float16),
        lambda half: half.to(torch.bfloat16),
        lambda half: half.float().half(),
        lambda half: half.type(torch.float16),
        lambda half: nn.Sequential(half).half(),
    ],
)
def test_a_dtype_given_to_a_half_model_converts_nothing(convert):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    model[0].weight.data *= 1e6
    half = safetrain.to_half(model, [inputs()])
    expected = half(inputs())
    assert half.fp32_modules and expected.isfinite().all()
    assert torch.equal(convert(half)(inputs()), expected)
    moved = half.to("meta", torch.float16)[0].weight
    assert (moved.device.type, moved.dtype) == ("meta", torch.float32)
