"""Measures patch loading on 800 pictures of DIV2K's size against a training step. Unix only.

    python scripts/benchmarks/super_resolution_loading.py

The pictures are links to one noisy PNG, which is as slow to decode as a photograph. Times are CPU
times of one thread, so they hold on a busy machine.
"""

import itertools
import os
import resource
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage import data

import safetrain
from safetrain.recipes.super_resolution.data import bicubic
from safetrain.recipes.super_resolution.trainer import SuperResolutionTrainer

PICTURES = 800
PATCHES = 20_000
STEPS = 5


def write_div2k(root: Path) -> None:
    smooth = np.asarray(Image.fromarray(data.coffee()).resize((2040, 1356)))
    noise = np.random.default_rng(0).normal(0, 3, smooth.shape)
    high = (smooth + noise).clip(0, 255).astype(np.uint8)
    for folder, suffix, pixels in (
        ("DIV2K_train_HR", "", high),
        ("DIV2K_train_LR_bicubic/X2", "x2", bicubic.downscale(high, 2)),
    ):
        (root / folder).mkdir(parents=True)
        first, *others = (root / folder / f"{n:04}{suffix}.png" for n in range(1, PICTURES + 1))
        Image.fromarray(pixels).save(first)
        for path in others:
            os.link(first, path)


def milliseconds_each(items: Iterable[object], count: int) -> float:
    start = time.process_time()
    taken = sum(1 for _ in itertools.islice(items, count))
    return 1000 * (time.process_time() - start) / taken


def measure(label: str, *overrides: str) -> None:
    trainer = SuperResolutionTrainer(safetrain.load_config("recipe=edsr", *overrides))
    model = trainer.model = trainer.build_model()
    loader = trainer.train_data()
    loading = milliseconds_each(loader, PATCHES // trainer.config.trainer.batch_size)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    low, high = next(iter(loader))
    passes = ((model(low) - high).abs().mean().backward() for _ in itertools.count())
    next(passes)
    step = milliseconds_each(passes, STEPS)
    print(
        f"{label}: {loading:.1f} ms to load a batch, {step:.0f} ms to train on it, {peak:.0f} MiB"
    )


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_div2k(Path(folder))
        common = (f"data.train={folder}", "trainer.workers=0", "trainer.device=cpu")
        measure("quick default", *common)
        measure("paper's training", "preset=edsr_paper", *common)


if __name__ == "__main__":
    main()
