"""An EDSR that is right in fp32 and NaN after ``.half()``: find the cause, and run it in fp16.

    python scripts/examples/edsr_overflow.py [FOLDER] [--weights RUN_DIR/model.safetensors]

FOLDER holds pictures to score on, such as Set5. Without ``--weights`` from ``recipe=edsr``, it
first trains that recipe briefly in fp32.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import Tensor, nn

import safetrain
from safetrain.recipes.super_resolution.data.folders import find_pairs
from safetrain.recipes.super_resolution.data.images import to_tensor
from safetrain.recipes.super_resolution.scoring import psnr
from safetrain.recipes.super_resolution.trainer import SuperResolutionTrainer

SCALE = 2
BLOCK = "body.2"
DRIFT = 4096


def trained_edsr(weights: Path | None) -> nn.Module:
    with tempfile.TemporaryDirectory() as folder:
        overrides = ["precision=fp32", "trainer.max_steps=200", f"output_dir={folder}"]
        trainer = SuperResolutionTrainer(safetrain.load_config("recipe=edsr", *overrides))
        if weights:
            trainer.model = trainer.build_model()
            trainer.load_weights(weights)
        else:
            trainer.fit()
    return trainer.model.cpu().eval().requires_grad_(False)


def drifted(model: nn.Module) -> nn.Module:
    """A copy that computes the same pictures through far larger activations inside one block.

    ReLU passes any gain, so one convolution can grow while the next shrinks, and nothing in EDSR's
    loss or layers resists it. This does at once what would otherwise need a long training run.
    """
    model = copy.deepcopy(model)
    model.get_parameter(f"{BLOCK}.body.0.weight").mul_(DRIFT)
    model.get_parameter(f"{BLOCK}.body.0.bias").mul_(DRIFT)
    model.get_parameter(f"{BLOCK}.body.2.weight").div_(DRIFT)
    return model


def score(model: Callable[[Tensor], Tensor], inputs: list[Tensor], truths: list[np.ndarray]) -> str:
    scores = []
    for low, truth in zip(inputs, truths, strict=True):
        result = model(low)[0].float()
        if result.isnan().any():
            return "NaN"
        pixels = (result.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy()
        scores.append(psnr(pixels, truth, SCALE))
    return f"{np.mean(scores):.3f} dB"


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--weights", type=Path)
    arguments = parser.parse_args(argv)
    pairs = [pair.load() for pair in find_pairs(arguments.folder, "eval", SCALE)]
    inputs, truths = [to_tensor(low)[None] for low, _ in pairs], [high for _, high in pairs]
    healthy = trained_edsr(arguments.weights)
    overflowing = drifted(healthy)

    print(safetrain.diagnose(overflowing, inputs))
    plain = copy.deepcopy(overflowing).half()
    print(f"\noverflowing, .half(): {score(lambda low: plain(low.half()), inputs, truths)}")
    for name, model in (("overflowing", overflowing), ("healthy", healthy)):
        half = safetrain.to_half(model, inputs)
        print(f"{name}, fp32: {score(model, inputs, truths)}, {weight_bytes(model):,} bytes")
        print(f"{name}, to_half: {score(half, inputs, truths)}, {weight_bytes(half):,} bytes")
        print(f"{name}, left in fp32: {half.fp32_modules}")


if __name__ == "__main__":
    try:
        main()
    except safetrain.SafetrainError as error:
        raise SystemExit(f"error: {error}") from None
