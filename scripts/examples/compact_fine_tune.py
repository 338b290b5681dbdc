"""Fine-tunes SmolLM2-135M, loaded in bf16, in transformers' Trainer: fp32, plain bf16 and compact.

    pip install transformers accelerate
    python scripts/examples/compact_fine_tune.py [--steps 20]

The text is Python's own reference, which comes with it. It downloads 270 MB, and exits with an
error if compact weights miss fp32's gain by more than 5%.
"""

import argparse
import itertools
import os
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import safetrain

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, HELD_OUT, RATE, TOLERANCE = 64, 16, 5e-6, 0.05


class Peaks(TrainerCallback):
    """The most bytes in tensors during each step, counted from those in use at the start."""

    def __init__(self, in_use: int) -> None:
        self.in_use, self.peaks = in_use, list[int]()

    def on_step_begin(self, *arguments: Any, **others: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
            return
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs every start and stop.
        self.profile: Any = torch.autograd.profiler.profile(use_kineto=True, profile_memory=True)
        self.profile.__enter__()

    def on_step_end(self, *arguments: Any, **others: Any) -> None:
        if torch.cuda.is_available():
            self.peaks.append(torch.cuda.max_memory_allocated())
            return
        self.profile.__exit__(None, None, None)
        events = [e for e in self.profile.kineto_results.events() if e.name() == "[memory]"]
        changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
        levels = list(itertools.accumulate(changes, initial=self.in_use))
        self.in_use = levels[-1]
        self.peaks.append(max(levels))


@torch.no_grad()
def loss_in_fp32(model: Any, rows: torch.Tensor) -> float:
    rows = rows.to(model.device)
    return float(model.float().eval()(rows, labels=rows).loss)


def fine_tune(kind: str, rows: torch.Tensor, steps: int) -> tuple[float, list[float]]:
    """The held-out loss afterwards, and each step's peak in bytes a parameter."""
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    if kind == "fp32":
        model.float()
    elif kind == "compact":
        safetrain.wrap(model, weights="compact")
    meter = Peaks(sum(each.nbytes for each in model.parameters()))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        examples = [{"input_ids": row, "labels": row} for row in rows[HELD_OUT:]]
        trainer = Trainer(model, arguments, train_dataset=examples, callbacks=[meter])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    if kind == "compact":
        print(safetrain.guard_of(model).summary(), file=sys.stderr)
        safetrain.unwrap(model)
    size = model.num_parameters()
    return loss_in_fp32(model, rows[:HELD_OUT]), [each / size for each in meter.peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    text = "\n".join(topics[key] for key in sorted(topics))[:100_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False).input_ids)
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    start = loss_in_fp32(AutoModelForCausalLM.from_pretrained(NAME), rows[:HELD_OUT])
    print(f"held-out loss before: {start:.4f}")
    print("| | held-out loss | share of fp32's gain | last step's peak | highest peak |")
    gains = {}
    for kind in ("fp32", "plain bf16", "compact"):
        loss, peaks = fine_tune(kind, rows, steps)
        gains[kind] = start - loss
        share = gains[kind] / gains["fp32"]
        row = f"| {kind} | {loss:.4f} | {share:.1%} | {peaks[-1]:.1f} | {max(peaks):.1f} |"
        print(row, flush=True)
    if abs(gains["compact"] / gains["fp32"] - 1) > TOLERANCE:
        sys.exit("compact weights did not follow fp32")


if __name__ == "__main__":
    main()
