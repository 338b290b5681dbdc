"""A ResNet-18 that overflows fp16, in a loop with timm's autocast, NativeScaler and ModelEmaV3.

    pip install timm
    python scripts/examples/timm_loop.py

It trains in fp32, with `safetrain.wrap`, and unedited under `python -m safetrain.run`. It downloads
50 MB, and exits with an error if either of the last two does not follow the first.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import skimage.data
import timm
import timm.optim
import timm.utils
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import safetrain

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, GAIN = 12, 2.0**14
LEAST_HALF_FRACTION = 0.9
# This training amplifies any rounding, so a gap is judged beside what a single rounding does.
CONTROL, TOLERANCE = "fp32, from weights rounded to fp16", 3
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")


def overflowing_resnet() -> nn.Module:
    """BatchNorm hides the gain of the convolution before it, so fp32 computes as it did."""
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(PHOTOS))
    block = model.layer2[0]
    block.conv1.weight.data *= GAIN
    block.bn1.running_mean *= GAIN
    block.bn1.running_var *= GAIN**2
    return model.to(DEVICE)


def crops(photos: list[Tensor], side: int = 96) -> tuple[Tensor, Tensor]:
    """Two of each photograph, which is also the label."""
    labels, found = torch.arange(len(photos)).repeat(2), []
    for label in labels:
        top, left = (int(torch.randint(size - side, ())) for size in photos[label].shape[1:])
        found.append(photos[label][:, top : top + side, left : left + side])
    return torch.stack(found).to(DEVICE), labels.to(DEVICE)


def train(*, amp: bool = False, wrap: bool = False, rounded: bool = False) -> dict[str, Any]:
    """As timm's train.py does it."""
    torch.manual_seed(0)
    arrays = (getattr(skimage.data, name)() for name in PHOTOS)
    photos = [torch.from_numpy(array).permute(2, 0, 1) / 64 - 2 for array in arrays]
    model = overflowing_resnet()
    for parameter in model.parameters() if rounded else ():
        parameter.data = parameter.data.half().float()
    if wrap:
        model = safetrain.wrap(model)
    ema = timm.utils.ModelEmaV3(model, decay=0.8)
    optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01, weight_decay=1e-4)
    scaler, losses = timm.utils.NativeScaler(DEVICE), []
    for step in range(STEPS):
        pixels, labels = crops(photos)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16, enabled=amp):
            loss = F.cross_entropy(model(pixels), labels)
        scaler(loss, optimizer, clip_grad=1.0, parameters=model.parameters())
        ema.update(model, step)
        losses.append(loss.item())
    pixels, labels = crops(photos)
    with torch.no_grad(), torch.autocast(DEVICE, torch.float16, enabled=amp):
        losses.append(F.cross_entropy(ema.module(pixels), labels).item())
    return {"losses": losses, "summary": safetrain.guard_of(model).summary() if amp else {}}


def compare() -> None:
    with torch.autocast(DEVICE, torch.float16):
        finite = overflowing_resnet()(torch.randn(2, 3, 32, 32, device=DEVICE)).isfinite().all()
    print(f"under torch.autocast alone, the outputs are {'' if finite else 'not '}finite")
    runs = {"fp32": train(), CONTROL: train(rounded=True), "wrap": train(amp=True, wrap=True)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.pt")
        command = [sys.executable, "-m", "safetrain.run", __file__, "--amp-run", str(path)]
        subprocess.run(command, check=True)
        runs["safetrain.run"] = torch.load(path)
    expected, failed = torch.tensor(runs["fp32"]["losses"]), []
    gaps = {
        name: float((torch.tensor(run["losses"]) - expected).abs().max() / expected[0])
        for name, run in runs.items()
    }
    for name, run in runs.items():
        first, *_, last, averaged = run["losses"]
        print(f"{name}: loss {first:.4f} to {last:.4f}, the average's {averaged:.4f}")
        print(f"  largest gap {gaps[name]:.2%} of the first loss", run["summary"] or "")
        if summary := run["summary"]:
            follows = gaps[name] <= max(0.01, TOLERANCE * gaps[CONTROL])
            if not (follows and summary["half_fraction"] > LEAST_HALF_FRACTION):
                failed.append(name)
    if failed:
        sys.exit(f"did not follow fp32 in 16 bits: {', '.join(failed)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--amp-run", type=Path, help="for safetrain.run: only train, and save here")
    if destination := parser.parse_args().amp_run:
        torch.save(train(amp=True), destination)
    else:
        compare()
