"""google/flan-t5-small has a NaN loss under torch.autocast. Fine-tune and run it in fp16 anyway.

    pip install transformers
    python scripts/examples/flan_t5.py

It downloads 300 MB, and exits with an error if safetrain does not follow fp32.
"""

import copy
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import safetrain

NAME = "google/flan-t5-small"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 8
PAIRS = {
    "translate English to German: The house is wonderful.": "Das Haus ist wunderbar.",
    "Answer the question. What is the capital of France?": "Paris",
    "summarize: It rained all night, and the river flooded the town.": "The town was flooded.",
    "Is this review positive or negative? The film was a delight.": "positive",
}
UNSEEN_PROMPTS = [
    "translate English to German: How old are you?",
    "Write a sentence about a dog and a ball.",
]

Batch = Mapping[str, Tensor]


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    # In eval mode, because dropout's masks on a GPU depend on the dtype.
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE).eval()
    options: dict[str, Any] = {"padding": True, "return_tensors": "pt"}
    batch = tokenizer(list(PAIRS), text_target=list(PAIRS.values()), **options).to(DEVICE)
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    prompts = tokenizer([*PAIRS, *UNSEEN_PROMPTS], **options).to(DEVICE)

    with torch.no_grad(), torch.autocast(DEVICE, torch.float16):
        print(f"loss under torch.autocast: {model(**batch).loss:.4f}")
    trains = compare_training(model, batch)
    generates = compare_generation(model, batch, prompts, tokenizer)
    if not (trains and generates):
        sys.exit("safetrain did not follow fp32")


def compare_training(original: nn.Module, batch: Batch) -> bool:
    plain, model = copy.deepcopy(original), copy.deepcopy(original)
    plain_optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-4)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    precision = safetrain.MixedPrecision(model, optimizer)

    print("step  fp32 loss  safetrain  gradient cosine")
    follows = True
    for step in range(1, STEPS + 1):
        plain_optimizer.zero_grad()
        plain_loss = plain(**batch).loss
        plain_loss.backward()
        plain_optimizer.step()

        optimizer.zero_grad()
        loss = precision.backward(lambda: model(**batch).loss)
        precision.step()

        cosine = gradient_cosine(model, plain)
        print(f"{step:4}  {plain_loss.item():9.4f}  {loss.item():9.4f}  {cosine:15.6f}")
        follows &= abs(loss.item() - plain_loss.item()) < 0.02 and (step > 1 or cosine >= 0.999)

    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    promoted = [name for name in linear if name in precision.promoted]
    print(f"{len(promoted)} of {len(linear)} linear layers promoted: {precision.summary()}")
    return follows and len(promoted) < len(linear) / 10


def gradient_cosine(first: nn.Module, second: nn.Module) -> float:
    products = torch.zeros(2, 2, dtype=torch.float64, device=DEVICE)
    for ours, theirs in zip(first.parameters(), second.parameters(), strict=True):
        if ours.grad is not None and theirs.grad is not None:
            pair = torch.stack([ours.grad, theirs.grad]).flatten(1).double()
            products += pair @ pair.T
    return float(products[0, 1] / products.diagonal().prod().sqrt())


@torch.no_grad()
def compare_generation(model: nn.Module, batch: Batch, prompts: Batch, tokenizer: Any) -> bool:
    def texts(writer: Any) -> list[str]:
        tokens = writer.generate(**prompts, max_new_tokens=16)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    expected = texts(model)
    with safetrain.MixedPrecision(model).autocast():
        guarded = texts(model)
    half = safetrain.to_half(model, [batch])
    converted = texts(half)

    print("fp32 writes:", *expected, sep="\n  ")
    print(f"the same under precision.autocast(): {guarded == expected}")
    print(f"the same after to_half: {converted == expected}")
    print(f"to_half: {megabytes(model):.0f} MB -> {megabytes(half):.0f} MB, error {half.error:.2g}")
    print(f"in fp32: {half.fp32_modules}")
    return guarded == converted == expected


def megabytes(model: nn.Module) -> float:
    return sum(parameter.nbytes for parameter in model.parameters()) / 1e6


if __name__ == "__main__":
    main()
