"""A model that is loaded in 16 bits or fewer, with no option given."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import safetrain
from safetrain.precision.policy import DTYPES
from tests.compact.rigs import DOORS, batch, error, loss_of, network

peft = pytest.importorskip("peft")
from tests.integrations.models import llama  # noqa: E402

TOKENS = torch.randint(4, 50, (2, 6), generator=torch.Generator().manual_seed(0))


def differentiate(door, model, loss):
    """Returns the guard."""
    if door == "wrap":
        safetrain.wrap(model)
        loss().backward()
        return safetrain.guard_of(model)
    precision = safetrain.MixedPrecision(model)
    precision.backward(loss)
    return precision


def trained_gradients(model):
    return torch.cat([p.grad.float().flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_computes_in_its_dtype_and_one_line_says_what_grows(door, dtype, caplog):
    model, seen = network().to(dtype), set()
    model[0].requires_grad_(False)
    model[3].register_forward_hook(lambda module, args, output: seen.add(output.dtype))
    with caplog.at_level(logging.WARNING, "safetrain"):
        guard = differentiate(door, model, lambda: loss_of(model, *batch(0)))
        seen.clear()
        with torch.no_grad(), torch.no_grad() if door == "wrap" else guard.autocast():
            for _ in range(3):
                seen.clear()
                model(batch(0)[0])
    assert seen == {dtype} and DTYPES[guard.policy.dtype] is dtype
    assert (model[0].weight.dtype, model[3].weight.dtype) == (dtype, torch.float32)
    (line,) = caplog.messages
    remedy = 'weights="compact"'
    assert "from 2,504 bytes to 5,008" in line and remedy in line


def test_a_dtype_that_is_asked_for_comes_first():
    assert safetrain.MixedPrecision(network().bfloat16(), dtype="fp16").summary()["dtype"] == "fp16"
    model = safetrain.wrap(network().bfloat16())
    with torch.autocast("cpu", torch.float16):
        model(batch(0)[0])
    assert safetrain.guard_of(model).summary()["dtype"] == "fp16"


@pytest.mark.parametrize("weights", ["fp32", "compact"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_keeps_a_16_bit_cache_and_16_bit_weights(weights, cache):
    model = llama(overflows=False).bfloat16().eval()
    options = {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    options |= {"cache_implementation": cache, "disable_compile": True}
    expected = model.generate(TOKENS, **options)
    found = safetrain.wrap(model, weights=weights).generate(TOKENS, **options)
    layers = found.past_key_values.layers
    assert {x.dtype for each in layers for x in (each.keys, each.values)} == {torch.bfloat16}
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert error(found.logits[0], expected.logits[0]) < 0.02


def test_a_cache_in_a_buffer_stays_16_bit():
    class Cached(nn.Linear):
        def forward(self, x):
            self.keys[: len(x)] = super().forward(x)
            return self.keys.sum(0)

    model = Cached(16, 4)
    model.register_buffer("keys", torch.zeros(64, 4))
    with torch.no_grad():
        assert safetrain.wrap(model.bfloat16())(batch(0)[0]).dtype is torch.float32
    assert model.keys.dtype is torch.bfloat16 and model.keys.any()


class Scaled(nn.Linear):
    """Weight-only quantisation, with the scales in a buffer."""

    def forward(self, x):
        return F.linear(x, self.weight.to(x.dtype)) * self.scales


def by_hand(dtype):
    def quantise(model):
        for layer in model.model.layers.modules():
            if isinstance(layer, nn.Linear):
                scales = layer.weight.detach().abs().amax(1) / 127
                codes = (layer.weight.detach() / scales[:, None]).round().to(dtype)
                layer.__class__, layer.weight = Scaled, nn.Parameter(codes, requires_grad=False)
                layer.register_buffer("scales", scales)

    return quantise


def by_torchao(name):
    def quantise(model):
        library = pytest.importorskip("torchao.quantization")
        library.quantize_(model.model.layers, getattr(library, name)())

    return quantise


def stored_in_float8(model):
    """As diffusers' layerwise casting, and the trainers of image models, keep a base."""
    for layer in model.model.layers.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = layer.weight.data.to(torch.float8_e4m3fn)


BASES = {
    "16-bit": lambda model: None,
    "int8": by_hand(torch.int8),
    "scaled float8": by_hand(torch.float8_e4m3fn),
    "float8": stored_in_float8,
    **{name: by_torchao(name) for name in ("Int8WeightOnlyConfig", "Float8WeightOnlyConfig")},
    "IntxWeightOnlyConfig": by_torchao("IntxWeightOnlyConfig"),
}


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x)) / 10


def dtypes_of(tensor):
    inner = getattr(tensor, "__tensor_flatten__", lambda: [()])()[0]
    return tensor.dtype, [dtypes_of(getattr(tensor, name)) for name in inner]


def frozen_dtypes(model):
    layers = model.model.layers
    return [dtypes_of(x) for x in (*layers.parameters(), *layers.buffers()) if not x.requires_grad]


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_lora_trains_on_a_frozen_base_that_stays_as_it_is(door, base, dtype):
    models = [llama(overflows=False, layers=1).to(dtype).requires_grad_(False) for _ in range(2)]
    BASES[base](models[0])
    for name, layer in models[0].model.layers.named_modules():
        if isinstance(layer, nn.Linear):
            weight = layer.weight.dequantize() if "Config" in base else layer.weight.float()
            scales = getattr(layer, "scales", torch.ones(1))[:, None]
            models[1].model.layers.get_submodule(name).weight.data = weight.float() * scales
    for model in models:
        torch.manual_seed(0)
        attention = model.model.layers[0].self_attn
        attention.q_proj, attention.v_proj = Adapted(attention.q_proj), Adapted(attention.v_proj)
    model, reference = models[0], models[1].float()
    before = frozen_dtypes(model)
    guard = differentiate(door, model, lambda: model(TOKENS, labels=TOKENS).loss)
    reference(TOKENS, labels=TOKENS).loss.backward()
    assert error(trained_gradients(model), trained_gradients(reference)) < 0.04
    assert frozen_dtypes(model) == before and not guard.events
    assert guard.summary()["half_fraction"] > 0.9


@pytest.mark.parametrize("base", ["float8", "Int8WeightOnlyConfig", "Float8WeightOnlyConfig"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_quantised_layer_is_repaired_and_a_bad_batch_dropped(base, compiled):
    holder = nn.Module()
    holder.model = nn.Module()
    holder.model.layers = model = network().requires_grad_(False)
    BASES[base](holder)
    model[5] = Adapted(model[5])
    precision, (x, y) = safetrain.MixedPrecision(model), batch(0)
    called = torch.compile(model, backend="eager") if compiled else model
    for gain in (1, 1e6, torch.nan):
        precision.backward(lambda: loss_of(called, gain * x, y))
    assert precision.promoted == ["0"] and precision.summary()["dropped_steps"] == 1


@pytest.mark.parametrize("weights", ["fp32", "compact"])
def test_pefts_lora_trains_on_a_base_that_torchao_has_quantised(weights):
    model = llama(overflows=False, layers=1).bfloat16()
    by_torchao("Int8WeightOnlyConfig")(model)
    settings = peft.LoraConfig(
        r=2, target_modules=["lm_head", "embed_tokens"], init_lora_weights=False
    )
    model = peft.get_peft_model(model, settings)
    reference = copy.deepcopy(model)
    for each in (safetrain.wrap(model, weights=weights), reference):
        each(TOKENS, labels=TOKENS).loss.backward()
    assert error(trained_gradients(model), trained_gradients(reference)) < 0.04
    assert not safetrain.guard_of(model).events
