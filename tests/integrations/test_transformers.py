"""Hugging Face models through MixedPrecision and to_half."""

import copy

import peft
import pytest
import torch

import safetrain
from tests.inference.models import relative_error
from tests.integrations.models import llama, t5

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")

TOKENS = torch.randint(2, 50, (2, 10), generator=torch.Generator().manual_seed(0))
PADDING = (torch.arange(10) >= torch.tensor([[0], [3]])).long()
BATCH = {"input_ids": TOKENS, "attention_mask": PADDING, "labels": TOKENS}


def gradient(model):
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


def fp32_gradient(model):
    twin = copy.deepcopy(model).float()
    torch.manual_seed(1)
    twin(**BATCH).loss.backward()
    return gradient(twin)


def mixed_gradient(model):
    precision = safetrain.MixedPrecision(model)
    torch.manual_seed(1)
    precision.backward(lambda: model(**BATCH).loss)
    return gradient(model), precision


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("build", "place"),
    [
        (lambda: llama(overflows=True), "model.layers.0.mlp.down_proj"),
        (t5, "encoder.block.1.layer.1.DenseReluDense.wo"),
    ],
)
def test_a_place_is_promoted_inside_a_checkpointed_block(build, place, reentrant):
    model = build().train()
    expected = fp32_gradient(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, precision = mixed_gradient(model)
    assert precision.promoted == [place]
    assert relative_error(found, expected) < 0.03


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("overflows", [False, True])
def test_lora_trains_on_a_frozen_base_that_stays_fp16(overflows, reentrant):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(overflows=overflows).half(), config).train()
    expected = fp32_gradient(model)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, precision = mixed_gradient(model)
    assert relative_error(found, expected) < 0.01
    assert bool(precision.promoted) == overflows
    assert {(each.requires_grad, each.dtype) for each in model.parameters()} == {
        (False, torch.float16),
        (True, torch.float32),
    }


@pytest.mark.parametrize("build", [lambda: llama(overflows=True), t5])
def test_generation_gives_fp32s_scores_even_past_an_overflow_that_is_new(build):
    def scores(model):
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 4}
        return torch.stack(model.generate(TOKENS, attention_mask=PADDING, **options).logits)

    model = build().eval()
    expected = scores(model)
    with torch.no_grad(), safetrain.MixedPrecision(model).autocast():
        assert relative_error(scores(model), expected) < 0.01
    half = safetrain.to_half(model, [BATCH])
    assert len(half.fp32_modules) == 1
    assert half.lm_head.weight is half.get_input_embeddings().weight
    assert relative_error(scores(half), expected) < 0.01
    unprepared = safetrain.HalfModel(copy.deepcopy(model).half().requires_grad_(False), [], 0.0)
    assert relative_error(scores(unprepared), expected) < 0.01
