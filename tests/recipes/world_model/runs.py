"""Running the world-model recipes as the command line does, and reading what they wrote."""

import json
import shutil

import torch
from safetensors.torch import load_file

from safetrain.__main__ import main

SIX_STEPS = ("trainer.max_steps=6", "trainer.checkpoint_every=3", "precision.audit_every=0")


def run(folder, *arguments):
    assert main([*arguments, f"output_dir={folder}"]) == 0
    return json.loads((folder / "summary.json").read_text())


def rows(folder, *kinds):
    every = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in every if row["kind"] in kinds]


def interrupted_copy(folder):
    """The run as it would be, had it been killed just before its last checkpoint."""
    copy = shutil.copytree(folder, folder.with_name("copy"))
    shutil.rmtree(max((copy / "checkpoints").glob("step-*")))
    (copy / "model.safetensors").unlink()
    return copy


def assert_same_run(first, second):
    weights = (load_file(folder / "model.safetensors") for folder in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    kinds = ("episode", "eval", "eval_episodes")
    assert rows(first, "train", *kinds) == rows(second, "train", *kinds)
