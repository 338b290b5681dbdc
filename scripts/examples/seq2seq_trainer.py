"""Fine-tunes google/flan-t5-small, which overflows fp16, in an unmodified Seq2SeqTrainer.

    pip install transformers accelerate
    python scripts/examples/seq2seq_trainer.py [--steps 3]

The one line that differs from the fp32 run is `safetrain.wrap(model)`. It downloads 300 MB, and
exits with an error if a wrapped run does not follow fp32.
"""

import argparse
import multiprocessing
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    PrinterCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import safetrain

NAME = "google/flan-t5-small"
TOLERANCE, LEAST_HALF_FRACTION = 0.01, 0.9
PAIRS = {
    "translate English to German: The house is wonderful.": "Das Haus ist wunderbar.",
    "translate English to French: The cat is asleep.": "Le chat dort.",
    "Answer the question. What is the capital of France?": "Paris",
    "Answer the question. How many legs has a spider?": "It has eight legs.",
    "summarize: It rained all night, and the river flooded the town.": "The town was flooded.",
    "summarize: The shop sold out of bread before nine.": "There is no bread left.",
    "Is this review positive or negative? The film was a delight.": "positive",
    "Is this review positive or negative? I left after ten minutes.": "negative",
}
FLAGS: dict[str, dict[str, bool]] = {
    "neither": {},
    "fp16=True": {"fp16": True},
    "bf16=True": {"bf16": True},
}


@dataclass
class Run:
    losses: np.ndarray  # Of each step, and then of the evaluation.
    texts: list[str]
    summary: dict[str, Any]


def fine_tune(steps: int, *, wrapped: bool, **flags: bool) -> Run:
    on_cpu = not torch.cuda.is_available()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    # On a GPU, dropout's masks depend on the dtype, so runs with it cannot be compared.
    dropout = {} if on_cpu else {"dropout_rate": 0.0}
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32, **dropout)
    if wrapped:
        model = safetrain.wrap(model)
    examples = [tokenizer(prompt, text_target=answer) for prompt, answer in PAIRS.items()]
    with tempfile.TemporaryDirectory() as folder:
        arguments = Seq2SeqTrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=1e-4,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            label_smoothing_factor=0.1,
            predict_with_generate=True,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=on_cpu,
            **flags,
        )
        collator = DataCollatorForSeq2Seq(tokenizer, model)
        trainer = Seq2SeqTrainer(model, arguments, collator, examples)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        predicted = trainer.predict(examples, max_new_tokens=12)
    return Run(
        np.array([*losses, predicted.metrics["test_loss"]]),
        tokenizer.batch_decode(predicted.predictions.clip(0), skip_special_tokens=True),
        safetrain.guard_of(model).summary() if wrapped else {},
    )


def in_new_process(steps: int, **options: bool) -> Run:
    """accelerate keeps one precision for the life of a process."""
    with multiprocessing.Pool(1) as pool:
        return pool.apply(fine_tune, (steps,), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    plain, failed = in_new_process(steps, wrapped=False), []
    print(f"fp32: losses {_listed(plain.losses)}", flush=True)
    for name, flags in FLAGS.items():
        run = in_new_process(steps, wrapped=True, **flags)
        gap = float(abs(run.losses / plain.losses - 1).max())
        same = sum(ours == theirs for ours, theirs in zip(run.texts, plain.texts, strict=True))
        print(f"wrapped, {name}: losses {_listed(run.losses)}, at most {gap:.2%} from fp32's")
        print(f"  {same} of {len(PAIRS)} generated texts are fp32's; {run.summary}", flush=True)
        if not (gap <= TOLERANCE and run.summary["half_fraction"] > LEAST_HALF_FRACTION):
            failed.append(name)
    if failed:
        sys.exit(f"did not follow fp32 in 16 bits: {', '.join(failed)}")


def _listed(losses: np.ndarray) -> str:
    return " ".join(f"{loss:.4f}" for loss in losses)


if __name__ == "__main__":
    main()
