"""Hugging Face models, tiny and randomly initialised, that overflow fp16."""

import torch
import transformers


def llama(*, overflows=True, layers=2):
    """Its first block writes about 1e5 to the residual stream, as large real models do."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 50}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=4, tie_word_embeddings=True, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    if overflows:
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight.data *= 3e3
        mlp.down_proj.weight.data *= 2e4
    return model


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "vocab_size": 50}
    config = transformers.T5Config(num_layers=2, num_heads=4, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    feed_forward = model.encoder.block[1].layer[1].DenseReluDense
    feed_forward.wi.weight.data *= 300
    feed_forward.wo.weight.data *= 300
    return model
