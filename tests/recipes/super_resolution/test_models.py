import itertools

import pytest
import torch
import torch.nn.functional as F

import safetrain
from safetrain.errors import ConfigError
from safetrain.recipes.super_resolution.config import ModelConfig
from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.data.images import to_tensor
from safetrain.recipes.super_resolution.models import swinir
from safetrain.recipes.super_resolution.models.swinir import WindowAttention
from safetrain.recipes.super_resolution.trainer import SuperResolutionTrainer
from tests.recipes.super_resolution.samples import photo, tiny

ARCHITECTURES = ["edsr", "rcan", "swinir"]


@pytest.mark.parametrize(
    ("recipe", "model", "counts"),
    [
        ("edsr", "edsr_baseline", [1_369_859, 1_554_499, 1_517_571]),
        ("edsr", "edsr", [40_729_603, 43_680_003, 43_089_923]),
        ("rcan", "rcan", [15_444_643, 15_629_283, 15_592_355]),
        ("swinir", "swinir_light", [910_152, 918_267, 929_628]),
    ],
)
def test_published_models_have_the_published_parameter_counts(recipe, model, counts):
    trainer = SuperResolutionTrainer(safetrain.load_config(f"recipe={recipe}", f"model={model}"))
    for scale, count in zip((2, 3, 4), counts, strict=True):
        trainer.config.model.scale = scale
        with torch.device("meta"):
            assert sum(p.numel() for p in trainer.build_model().parameters()) == count


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("scale", [1, 2, 3, 4, 8])
def test_a_new_network_interpolates(architecture, scale):
    model = ModelConfig(architecture, scale, width=18, blocks=1).build()
    low = bicubic.downscale(photo(96, 96), scale)
    error = model(to_tensor(low)[None])[0] - to_tensor(bicubic.upscale(low, scale))
    assert error[:, 8:-8, 8:-8].abs().mean() < 3 / 255


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("size", [(1, 1), (3, 17), (8, 8), (13, 9)])
def test_any_size_is_enlarged(architecture, size):
    result = tiny(architecture, scale=3)(torch.rand(2, 3, *size))
    assert result.shape == (2, 3, 3 * size[0], 3 * size[1])


@pytest.mark.parametrize("shift", [0, 2])
def test_window_attention_matches_its_definition(shift):
    torch.manual_seed(0)
    window, heads, height, width = 4, 2, 8, 12
    attention = WindowAttention(6, heads, window, shift)
    torch.nn.init.normal_(attention.relative_position_bias_table)
    table = attention.relative_position_bias_table.view(7, 7, heads)
    x = torch.randn(2, height, width, 6)
    query, key, value = attention.qkv(x).unflatten(-1, (3, heads, 3)).unbind(-3)
    pixels = list(itertools.product(range(height), range(width)))
    cell = {(r, c): ((r - shift) // window, (c - shift) // window) for r, c in pixels}
    expected = torch.empty_like(x)
    for r, c in pixels:
        rows, columns = torch.tensor([p for p in pixels if cell[p] == cell[r, c]]).T
        scores = (query[:, r, c, None] * key[:, rows, columns]).sum(-1) / 3**0.5
        weights = (scores + table[r - rows + 3, c - columns + 3]).softmax(dim=1)
        mixed = (weights[..., None] * value[:, rows, columns]).sum(dim=1)
        expected[:, r, c] = attention.proj(mixed.flatten(1))
    torch.testing.assert_close(attention(x), expected)


@pytest.mark.parametrize("shift", [0, 4])
def test_window_attention_meets_the_terms_of_cudas_fused_kernel(shift, monkeypatch):
    """As in ``can_use_mem_efficient_attention``: aligned heads, and unit strides at the end."""
    attend, calls = F.scaled_dot_product_attention, []

    def noted(*operands, **options):
        calls.append(operands)
        return attend(*operands, **options)

    def output_and_gradients():
        output = attention(x)
        return output, torch.autograd.grad(output.square().mean(), list(attention.parameters()))

    torch.manual_seed(0)
    attention, x = WindowAttention(60, 6, 8, shift), torch.randn(2, 16, 24, 60)
    expected = output_and_gradients()
    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)
    monkeypatch.setitem(swinir._HEAD_MULTIPLE, "cpu", swinir._HEAD_MULTIPLE["cuda"])
    torch.testing.assert_close(output_and_gradients(), expected, rtol=1e-4, atol=1e-6)
    [(*heads, bias)] = calls
    assert [(each.ndim, each.stride(-1)) for each in (*heads, bias)] == [(4, 1)] * 4
    assert [(each.shape[-1] % 8, each.storage_offset() % 8) for each in heads] == [(0, 0)] * 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"scale": 5}, "model.scale is 5"),
        ({"blocks": 0}, "model.blocks is 0"),
        ({"heads": 2}, "model.heads does not apply to edsr"),
        ({"architecture": "swinir", "width": 30, "heads": 4}, "must divide model.width"),
        ({"architecture": "swinir", "width": 32}, "must divide model.width"),
        ({"architecture": "rcan", "width": 8}, "model.width is 8"),
    ],
)
def test_an_impossible_model_is_refused_by_key(keys, message):
    with pytest.raises(ConfigError, match=message):
        ModelConfig(**keys)
