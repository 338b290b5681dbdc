"""Pretrained ResNet-18, ViT and distilgpt2 train at fp32's loss, with nothing promoted.

    pip install transformers
    python scripts/examples/healthy_models.py [resnet18] [vit] [distilgpt2]

It downloads 750 MB, and exits with an error if a model does otherwise.
"""

import argparse
import copy
import re
import sys
from collections.abc import Callable, Mapping

import safetensors.torch
import skimage.data
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import safetrain

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 4
TOLERANCE = 0.01  # As a share of the first loss.
TEXT = "Half precision has five bits of exponent, so its largest number is 65,504. Past that, a "
TEXT += "sum becomes infinite, and the next subtraction turns it into something that is no number."
# From timm's names for ResNet-18's weights to those of transformers.
RESNET_NAMES = {
    r"layer(\d)\.(\d)\.(conv|bn)(\d)": lambda m: f"layer{m[1]}.{m[2]}.layer.{int(m[4]) - 1}.{m[3]}",
    r"^(conv|bn)1": r"resnet.embedder.embedder.\1",
    r"^layer(\d)": lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers",
    r"downsample\.(\d)": lambda m: f"shortcut.{('conv', 'bn')[int(m[1])]}",
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
    r"^fc": "classifier.1",
}

Task = tuple[nn.Module, Mapping[str, Tensor]]


def photos() -> dict[str, Tensor]:
    """Two photographs, with labels that the models have yet to learn."""
    arrays = (skimage.data.astronaut(), skimage.data.chelsea())
    pictures = (torch.from_numpy(each).permute(2, 0, 1)[None] / 127.5 - 1 for each in arrays)
    pixels = torch.cat([F.interpolate(each, (224, 224), mode="area") for each in pictures])
    return {"pixel_values": pixels, "labels": torch.tensor([1, 2])}


def resnet18() -> Task:
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4)
    config.hidden_sizes, config.num_labels = [64, 128, 256, 512], 1000
    weights = safetensors.torch.load_file(
        hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    )
    for pattern, new in RESNET_NAMES.items():
        weights = {re.sub(pattern, new, name): each for name, each in weights.items()}  # type: ignore[call-overload]
    model = transformers.ResNetForImageClassification(config)
    model.load_state_dict(weights)
    return model, photos()


def vit() -> Task:
    name = "google/vit-base-patch16-224"
    return transformers.AutoModelForImageClassification.from_pretrained(name), photos()


def distilgpt2() -> Task:
    name = "distilbert/distilgpt2"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    # Dropout's masks on a GPU depend on the dtype, and two runs could not be compared.
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, **no_dropout)
    return model, {"input_ids": tokens, "labels": tokens}


TASKS: dict[str, Callable[[], Task]] = {each.__name__: each for each in (resnet18, vit, distilgpt2)}


def follows_fp32(name: str) -> bool:
    model, inputs = TASKS[name]()
    batch = {key: value.to(DEVICE) for key, value in inputs.items()}
    plain = copy.deepcopy(model.to(DEVICE).train())
    plain_optimizer, optimizer = (torch.optim.AdamW(m.parameters(), 2e-5) for m in (plain, model))
    precision = safetrain.MixedPrecision(model, optimizer)
    losses = []
    for step in range(1, STEPS + 1):
        plain_optimizer.zero_grad()
        plain_loss = plain(**batch).loss
        plain_loss.backward()
        plain_optimizer.step()

        optimizer.zero_grad()
        loss = precision.backward(lambda: model(**batch).loss)
        precision.step()

        losses.append((plain_loss.item(), loss.item()))
        print(f"{name} step {step}: fp32 {plain_loss.item():.4f}, safetrain {loss.item():.4f}")
    print(f"{name}: {precision.summary()}")
    close = all(abs(expected - found) <= TOLERANCE * losses[0][0] for expected, found in losses)
    return close and not precision.promoted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help=f"of {', '.join(TASKS)}; by default all")
    names = parser.parse_args().models or list(TASKS)
    if unknown := [name for name in names if name not in TASKS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(TASKS)}")
    if failed := [name for name in names if not follows_fp32(name)]:
        sys.exit(f"did not follow fp32 with nothing promoted: {', '.join(failed)}")


if __name__ == "__main__":
    main()
