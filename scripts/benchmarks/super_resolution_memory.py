"""Measures the memory of tiled prediction and evaluation at 2 and 48 megapixels. Linux only.

    python scripts/benchmarks/super_resolution_memory.py [RECIPE] [--megapixels 2 48]

Each size runs the real command in a process of its own. Working memory is that process's peak
resident size less the input and output pictures, which Pillow keeps at four bytes a pixel.
Evaluation takes the same picture as its truth.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SAFETRAIN = [sys.executable, "-m", "safetrain"]
SCALE = 2
# The network's own memory depends on the tile alone, and a small one hides growth least.
SMALL = ["model.blocks=1", "model.width=16"]
# In another process, because a child's peak starts from its parent's.
WRITE_PICTURE = """
import sys
from PIL import Image
from skimage import data
Image.fromarray(data.coffee()).resize((int(sys.argv[2]), int(sys.argv[3]))).save(sys.argv[1])
"""


def peak_bytes(command: list[str]) -> int:
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recipe", nargs="?", default="edsr")
    parser.add_argument("--megapixels", type=float, nargs="+", default=[2, 48])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run, picture = Path(folder, "run"), Path(folder, "picture.jpg")
        train = [f"recipe={arguments.recipe}", *SMALL, "trainer.max_steps=10", f"output_dir={run}"]
        subprocess.run([*SAFETRAIN, *train], check=True, stdout=subprocess.DEVNULL)
        print("input MP   peak MiB   pictures MiB   working MiB   eval peak MiB")
        for megapixels in arguments.megapixels:
            height = round((megapixels * 1e6 / 1.5) ** 0.5)
            width = height * 3 // 2
            write = [sys.executable, "-c", WRITE_PICTURE, str(picture), str(width), str(height)]
            subprocess.run(write, check=True)
            predict = ["task=predict", f"checkpoint={run}", f"input={picture}"]
            peak = peak_bytes([*SAFETRAIN, *predict, f"output_dir={folder}/{megapixels}"]) / 2**20
            pictures = 4 * width * height * (1 + SCALE**2) / 2**20
            score = ["task=eval", f"checkpoint={run}", f"data.eval={folder}"]
            scoring = peak_bytes([*SAFETRAIN, *score, f"output_dir={folder}/{megapixels}"]) / 2**20
            row = f"{megapixels:8g} {peak:10.0f} {pictures:14.0f} {peak - pictures:13.0f}"
            print(f"{row} {scoring:15.0f}")


if __name__ == "__main__":
    main()
