"""Healthy pretrained models train at fp32's loss, with nearly all their arithmetic in 16 bits.

    pip install transformers
    python scripts/examples/healthy_models.py [MODEL ...] [--dtypes fp16] [--steps 20] [--wrap]

All the models are 2.2 GB to download. It exits with an error if one gives up 16 bits, or strays
from fp32 much further than the rounding of its weights explains and is not told so.
"""

import argparse
import contextlib
import copy
import functools
import itertools
import logging
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import safetensors.torch
import skimage.data
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import safetrain

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LEAST_HALF_FRACTION = 0.95
MOST_FIRST_PASSES = 16  # Five, and an audit's controls and its search for a local cause.
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"fp16": 0.01, "bf16": 0.08}  # As a share of the first loss. bf16 has 3 bits fewer.
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
TEXT = " ".join(topics["execmodel"].split())  # English that comes with Python.
# From timm's names for a ResNet's weights to those of transformers.
RESNET_NAMES = {
    r"layer(\d)\.(\d)\.(conv|bn)(\d)": lambda m: f"layer{m[1]}.{m[2]}.layer.{int(m[4]) - 1}.{m[3]}",
    r"^(conv|bn)1": r"resnet.embedder.embedder.\1",
    r"^layer(\d)": lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers",
    r"downsample\.(\d)": lambda m: f"shortcut.{('conv', 'bn')[int(m[1])]}",
    r"\.conv\.": ".convolution.",
    r"\.bn\.": ".normalization.",
    r"^fc": "classifier.1",
}

Task = tuple[nn.Module, Callable[[], dict[str, Any]]]  # A model, and what draws a batch for it.


@functools.cache
def photograph(name: str) -> Tensor:
    pixels = torch.from_numpy(getattr(skimage.data, name)()) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / 0.226).permute(2, 0, 1)


def photos(side: int = 224, count: int = 2) -> dict[str, Any]:
    """Crops of photographs, with labels that the models have yet to learn."""
    crops = []
    for whole in map(photograph, itertools.islice(itertools.cycle(PHOTOS), count)):
        top, left = (int(torch.randint(size - 256, ())) for size in whole.shape[1:])
        crops.append(whole[:, top : top + 256, left : left + 256])
    pixels = F.interpolate(torch.stack(crops), side, mode="area")
    return {"pixel_values": pixels, "labels": torch.arange(count) % len(PHOTOS)}


def passages(name: str) -> Callable[[], Tensor]:
    """Draws two runs of 24 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    runs = torch.tensor(tokenizer(TEXT, verbose=False).input_ids).unfold(0, 24, 24)
    return lambda: runs[torch.randint(len(runs), (2,))]


def renamed(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    for pattern, new in RESNET_NAMES.items():
        weights = {re.sub(pattern, new, name): each for name, each in weights.items()}  # type: ignore[call-overload]
    return weights


def downloaded(name: str) -> dict[str, Tensor]:
    return safetensors.torch.load_file(hf_hub_download(name, "model.safetensors"))


def resnet18() -> Task:
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4)
    config.hidden_sizes, config.num_labels = [64, 128, 256, 512], 1000
    model = transformers.ResNetForImageClassification(config)
    model.load_state_dict(renamed(downloaded("timm/resnet18.a1_in1k")))
    return model, functools.partial(photos, 96, 8)


def resnet50(name: str = "microsoft/resnet-50") -> Task:
    """Eight small pictures, since BatchNorm's statistics over only two are ill-conditioned."""
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, functools.partial(photos, 96, 8)


def vit(name: str = "google/vit-base-patch16-224") -> Task:
    """At half its usual side, which is a quarter of the work."""
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    return model, lambda: photos(112) | {"interpolate_pos_encoding": True}


def language_model(name: str) -> Task:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    draw = passages(name)
    return model, lambda: dict.fromkeys(("input_ids", "labels"), draw())


def bert(name: str = "google-bert/bert-base-uncased") -> Task:
    draw, mask = passages(name), transformers.AutoTokenizer.from_pretrained(name).mask_token_id

    def batch() -> dict[str, Any]:
        text, hidden = draw(), torch.arange(24) % 6 == 3
        return {"input_ids": text.where(~hidden, mask), "labels": text.where(hidden, -100)}

    return transformers.AutoModelForMaskedLM.from_pretrained(name), batch


def whisper(name: str = "openai/whisper-tiny") -> Task:
    draw, features = passages(name), transformers.AutoFeatureExtractor.from_pretrained(name)

    def batch() -> dict[str, Any]:
        """Four seconds of random tones, for want of a recording."""
        pitches = (100 + 900 * torch.rand(32)).repeat_interleave(2000)
        sound = 0.1 * (2 * torch.pi * pitches / 16000).cumsum(0).sin() + 0.01 * torch.randn(64000)
        heard = features(sound.numpy(), sampling_rate=16000, return_tensors="pt")
        return {"input_features": heard.input_features[..., :400], "labels": draw()[:1]}

    # The encoder is cut to those seconds, or it would spend most of its time on padding.
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    encoder, model.config.max_source_positions = model.model.encoder, 200
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:200])
    return model, batch


def detr(name: str = "facebook/detr-resnet-50") -> Task:
    """Its backbone is moved to the ResNet of transformers, since timm's needs torchvision."""
    config, prefix = (
        transformers.AutoConfig.from_pretrained(name),
        "model.backbone.conv_encoder.model.",
    )
    config.backbone_config = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection.from_pretrained(name, config=config)
    weights = {
        k.removeprefix(prefix): v for k, v in downloaded(name).items() if k.startswith(prefix)
    }
    weights = {k.removeprefix("resnet."): v for k, v in renamed(weights).items()}
    model.model.backbone.model.load_state_dict(weights)
    # Off the centre, which DETR predicts to four digits: on L1's kink, any rounding turns the sign.
    box = torch.tensor([[0.42, 0.57, 0.7, 0.8]], device=DEVICE)
    person_and_cat = torch.tensor([[1], [17]], device=DEVICE)
    labels = [{"class_labels": each, "boxes": box} for each in person_and_cat]
    return model, lambda: photos() | {"labels": labels}


TASKS: dict[str, Callable[[], Task]] = {
    "gpt2": functools.partial(language_model, "openai-community/gpt2"),
    "bert": bert,
    "vit": vit,
    "resnet50": resnet50,
    "whisper": whisper,
    "smollm2": functools.partial(language_model, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "detr": detr,
    "resnet18": resnet18,
    "distilgpt2": functools.partial(language_model, "distilbert/distilgpt2"),
}


@dataclass
class Run:
    losses: Tensor
    first_gradient: Tensor
    first_passes: int
    summaries: list[dict[str, Any]]  # After each step.


@contextlib.contextmanager
def matrices_rounded(model: nn.Module, dtype: str) -> Iterator[None]:
    masters = [(each, each.data) for each in model.parameters() if each.ndim > 1]
    for parameter, master in masters:
        parameter.data = master.to(DTYPES[dtype]).float()
    yield
    for parameter, master in masters:
        parameter.data = master


def train(task: Task, dtype: str, options: argparse.Namespace, *, rounded: str = "fp32") -> Run:
    """On the CPU, every run draws the same batches and dropout masks."""
    model = copy.deepcopy(task[0]).to(DEVICE).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    guard: Any = None
    if dtype != "fp32" and options.wrap:
        guard = safetrain.guard_of(safetrain.wrap(model, dtype=dtype))
    elif dtype != "fp32":
        guard = safetrain.MixedPrecision(model, optimizer, dtype=dtype)
    losses, summaries, passes = [], [], itertools.count()

    def count_pass(*_: Any) -> None:
        next(passes)

    last_layer = [each for each in model.modules() if isinstance(each, nn.Linear)][-1]
    last_layer.register_forward_pre_hook(count_pass)
    for step in range(options.steps):
        torch.manual_seed(step)
        batch = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in task[1]().items()}
        optimizer.zero_grad()
        if isinstance(guard, safetrain.MixedPrecision):
            loss = guard.backward(lambda: model(**batch).loss)
        else:
            with matrices_rounded(model, rounded):
                (loss := model(**batch).loss).backward()
        if step == 0:
            first = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
            first_passes = next(passes)
        optimizer.step()
        losses.append(loss.item())
        summaries += [guard.summary()] if guard else []
    return Run(torch.tensor(losses), first, first_passes, summaries)


def cosine_of(first: Tensor, second: Tensor) -> float:
    pieces = zip(first.split(2**20), second.split(2**20), strict=True)
    pairs = (torch.stack(each).double() for each in pieces)
    products = torch.stack([pair @ pair.T for pair in pairs]).sum(0)
    return float(products[0, 1] / products.diagonal().prod().sqrt())


def gap_of(run: Run, plain: Run) -> float:
    return float((run.losses - plain.losses).abs().max() / plain.losses[0])


def follows_fp32(name: str, options: argparse.Namespace) -> bool:
    """It is held to a control: fp32 arithmetic on weights that are rounded to the same dtype."""
    task = TASKS[name]()
    plain, held = train(task, "fp32", options), True
    for dtype in options.dtypes:
        run, control = train(task, dtype, options), train(task, "fp32", options, rounded=dtype)
        gaps = [gap_of(each, plain) for each in (run, control)]
        cosines = [cosine_of(each.first_gradient, plain.first_gradient) for each in (run, control)]
        share, last = min(each["half_fraction"] for each in run.summaries), run.summaries[-1]
        uncured = max(each["uncured_error"] or 0 for each in run.summaries)
        cells = [name, dtype, f"{share:.1%}", run.first_passes, "{:.4f} ({:.4f})".format(*cosines)]
        cells += ["{:.2%} ({:.2%})".format(*gaps), f"{uncured:.0%}" if uncured else ""]
        print("| " + " | ".join(map(str, [*cells, len(last["promoted"]) or ""])) + " |", flush=True)
        held &= share >= LEAST_HALF_FRACTION
        is_faulty = run.summaries[0]["promoted"] or run.summaries[0]["uncured_error"]
        held &= run.first_passes <= MOST_FIRST_PASSES or bool(is_faulty)
        held &= gaps[0] <= max(TOLERANCES[dtype], 3 * gaps[1]) or uncured > 0
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = [name for name in TASKS if name not in ("resnet18", "distilgpt2")]
    parser.add_argument("models", nargs="*", help=f"of {', '.join(TASKS)}; all but the last two")
    parser.add_argument("--dtypes", nargs="+", choices=list(TOLERANCES), default=list(TOLERANCES))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--wrap", action="store_true", help="in place of MixedPrecision")
    options = parser.parse_args()
    if unknown := [name for name in options.models if name not in TASKS]:
        parser.error(f"{unknown[0]} is not one of {', '.join(TASKS)}")
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    logging.getLogger("transformers").setLevel(logging.ERROR)
    print(
        "| model | dtype | least share in 16 bits | first batch's passes "
        "| first gradient's cosine (control) | largest gap in loss (control) "
        "| largest error reported | places promoted |\n" + "|---" * 8 + "|"
    )
    if failed := [name for name in options.models or usual if not follows_fp32(name, options)]:
        sys.exit(f"did not follow fp32 in 16 bits: {', '.join(failed)}")


if __name__ == "__main__":
    main()
