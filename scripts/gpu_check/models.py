"""The models whose single steps are timed, with random weights. Each imports its own library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from networks import Supervised, Workload
from torch import Tensor, nn


class WithLabels(nn.Module):
    """A model of transformers, which computes its own loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, words: Tensor, labels: Tensor) -> Tensor:
        return self.model(input_ids=words, labels=labels).loss


class ByKeys(nn.Module):
    """Dreamer's agent, which takes a dict and gives its loss and metrics."""

    def __init__(self, agent: nn.Module, keys: list[str]) -> None:
        super().__init__()
        self.agent, self.keys = agent, keys

    def forward(self, *values: Tensor) -> Tensor:
        return self.agent(dict(zip(self.keys, values, strict=True)))[0]


def edsr(tiny: bool) -> Workload:
    from safetrain.recipes.super_resolution.models.edsr import EDSR

    network, side = (EDSR(blocks=2, width=8), 8) if tiny else (EDSR(), 48)
    large = torch.rand(16, 3, 2 * side, 2 * side)
    return Workload(Supervised(network, F.l1_loss), (F.avg_pool2d(large, 2), large))


def dreamer(tiny: bool) -> Workload:
    import dreamer_loops

    full = "model=size12m replay.length=64 agent.horizon=15 agent.imagine_last=64"
    keys = "model.blocks=2 replay.length=3 agent.horizon=2 env.prefill=64" if tiny else full
    with torch.device("cpu"):  # Its first batch comes from play.
        loop = dreamer_loops.Plain(["trainer.device=cpu", *keys.split()])
        batch = loop.next_batch()
    return Workload(ByKeys(loop.agent, list(batch)), tuple(batch.values())).to("cuda")


def policy(tiny: bool) -> Workload:
    layers = nn.Linear(17, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 6)
    batch = torch.randn(256, 17), torch.randn(256, 6)
    return Workload(Supervised(nn.Sequential(*layers), F.mse_loss), batch)


def gpt2(tiny: bool) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 24, "n_layer": 2, "vocab_size": 64} if tiny else {"vocab_size": 50304}
    text = torch.randint(sizes["vocab_size"], (2, 16) if tiny else (8, 1024))
    return Workload(WithLabels(GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes))), (text, text))


def bert(tiny: bool) -> Workload:
    from transformers import BertConfig, BertForSequenceClassification

    small = {"hidden_size": 24, "num_hidden_layers": 2, "intermediate_size": 32, "vocab_size": 1000}
    model = BertForSequenceClassification(BertConfig(**small if tiny else {}))
    text = torch.randint(1000, (4, 8) if tiny else (32, 128))
    return Workload(WithLabels(model), (text, torch.randint(2, text.shape[:1])))


def _timm(name: str, images: int, side: int, **options: Any) -> Workload:
    import timm

    network = timm.create_model(name, **options).to(memory_format=torch.channels_last)
    pixels = torch.randn(images, 3, side, side).contiguous(memory_format=torch.channels_last)
    return Workload(Supervised(network, F.cross_entropy), (pixels, torch.randint(1000, (images,))))


def resnet50(tiny: bool) -> Workload:
    return _timm("test_resnet", 8, 64) if tiny else _timm("resnet50", 128, 224)


def vit(tiny: bool) -> Workload:
    return _timm("test_vit", 4, 32, img_size=32) if tiny else _timm("vit_base_patch16_224", 64, 224)


def _llama(width: int, inner: int, layers: int, heads: int, words: int, *shape: int) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        vocab_size=words,
        use_cache=False,
    )
    text = torch.randint(words, shape)
    return Workload(WithLabels(LlamaForCausalLM(config)), (text, text))


def llama(tiny: bool) -> Workload:
    return _llama(32, 64, 2, 4, 64, 2, 16) if tiny else _llama(2048, 8192, 16, 32, 32000, 4, 1024)


def wide(tiny: bool) -> Workload:
    """Four layers of Llama-8B's width."""
    return _llama(64, 64, 1, 4, 64, 2, 16) if tiny else _llama(4096, 14336, 4, 32, 8192, 4, 2048)


class Model(NamedTuple):
    builder: Callable[[bool], Workload]
    dtype: str = "fp16"

    def build(self, size: str) -> Workload:
        """The same weights and batch at every call."""
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.builder(size == "tiny")


MODELS = {
    **{each.__name__: Model(each) for each in (edsr, dreamer, policy, gpt2, resnet50, bert, vit)},
    **{each.__name__: Model(each, "bf16") for each in (llama, wide)},
}
