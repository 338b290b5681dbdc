"""Run folders written by hand, in the Trainer's formats."""

import json
import math
import random

from PIL import Image


def write_run(folder, rows, summary=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if summary is not None:
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def full_run(folder, steps=300, name="body.7"):
    """A run in which the module ``name`` outgrows fp16 and is promoted."""
    noise, rows = random.Random(0), []
    for step in range(1, steps + 1):
        done = step / steps
        loss = (0.02 + math.exp(-9 * done)) * noise.uniform(0.7, 1.3)
        scale = 2.0 ** (16 - (done > 0.3) * 2 + (done > 0.8))
        rows.append({"step": step, "kind": "train", "lr": 1e-3, "loss": loss, "loss_scale": scale})
        if step % (steps // 10) == 0:
            modules = {f"body.{n}": (n + 1) * 2 ** (n * done / 2) for n in range(14)}
            modules[name] = 50 * 2000**done
            rows.append({"step": step, "kind": "eval", "psnr": 36.5 - 3 * math.exp(-4 * done)})
            rows.append({"step": step, "kind": "headroom", "modules": modules})
    message = f"{name} (conv2d) reached 84,089, above fp16's 65,504; it now runs in fp32"
    event = {"step": steps * 9 // 10, "kind": "promoted", "module": name, "operator": "conv2d"}
    event |= {"magnitude": 84089.0, "message": message}
    rows.append({"step": event["step"], "kind": "event", "event": event})
    precision = {"dtype": "fp16", "half_fraction": 0.962, "replayed_steps": 2, "promoted": [name]}
    write_run(folder, rows, {"steps": steps, "metrics": {"psnr": 36.445}, "precision": precision})
    (folder / "config.yaml").write_text(f"seed: 0\nnote: {name}\n")
    (folder / "pictures").mkdir()
    Image.linear_gradient("L").resize((96, 32)).save(folder / "pictures" / "comparison.png")
    return folder
