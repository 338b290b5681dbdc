"""Training, evaluation and prediction for every super-resolution model."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import safetrain

from . import predict, tiling, weights
from .comparison import side_by_side
from .config import SuperResolutionConfig
from .data import bicubic
from .data.folders import Pair, find_pairs, fingerprint
from .data.images import read_image, read_rgb, to_tensor
from .data.patches import Patches, PoolSampler, pool_size
from .models import Upscaler
from .scoring import psnr, ssim

# Benchmark pictures, DIV2K's too, are scored whole as in the papers; only larger ones are tiled.
_EVAL_TILE = 1024
_PICTURES_SAVED = 3
_EXAMPLES = 16
_EXAMPLE_SIDE = 256

logger = logging.getLogger("safetrain")


class SuperResolutionTrainer(safetrain.Trainer):
    """L1 training on patches, scored on whole pictures against bicubic."""

    config: SuperResolutionConfig
    model: Upscaler
    resumable_keys = ("data.train", "data.eval", "tile.*")

    def build_model(self) -> Upscaler:
        return self.config.model.build()

    def load_weights(self, path: Path) -> None:
        weights.load_weights(self.model, path, any_scale=self.config.task == "train")

    def train_data(self) -> DataLoader:
        data, trainer = self.config.data, self.config.trainer
        pairs = find_pairs(data.train, "train", self.model.scale)
        self._pictures = fingerprint(pairs)
        pool = pool_size(pairs, data.cache_mb)
        return DataLoader(
            Patches(pairs, data.patch, pool, data.candidates, data.shuffle_channels),
            batch_size=trainer.batch_size,
            sampler=PoolSampler(len(pairs), pool, data.reuse),
            num_workers=trainer.workers,
            pin_memory=self.device.type == "cuda",
        )

    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        low, high = batch
        return F.l1_loss(self.model(low), high)

    def eval_data(self) -> list[tuple[int, Pair]]:
        """One picture a batch, since their sizes differ. Each is decoded when it is scored."""
        return list(enumerate(self._eval_pairs()))

    def eval_step(self, batch: tuple[int, Pair]) -> dict[str, float]:
        index, pair = batch
        low, truth = pair.load()
        ours = tiling.upscale(self.model, Image.fromarray(low), _EVAL_TILE, self.config.tile.margin)
        result, baseline = np.asarray(ours), bicubic.upscale(low, pair.scale)
        scores = {
            "psnr": psnr(result, truth, pair.scale),
            "ssim": ssim(result, truth, pair.scale),
            "bicubic_psnr": psnr(baseline, truth, pair.scale),
            "bicubic_ssim": ssim(baseline, truth, pair.scale),
        }
        if index < _PICTURES_SAVED:
            panels = {
                f"bicubic {scores['bicubic_psnr']:.2f} dB": baseline,
                f"ours {scores['psnr']:.2f} dB": result,
            }
            self.save_picture(f"comparison_{index + 1}", side_by_side(panels, truth))
        return scores

    def extra_state(self) -> dict[str, Any]:
        return {"pictures": self._pictures}

    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        if state["pictures"] != self._pictures:
            logger.warning(
                "data.train's pictures differ in name or size from those that the run had; "
                "it goes on with the present ones"
            )

    def example_inputs(self) -> Iterator[Tensor]:
        """The middles of the ``input`` pictures, or else of the evaluation pictures."""
        if self.config.input:
            pictures = (read_rgb(p) for p in predict.find_inputs(self.config.input)[:_EXAMPLES])
        else:
            pictures = (pair.load()[0] for pair in self._eval_pairs()[:_EXAMPLES])
        for pixels in pictures:
            top, left = (max(0, side - _EXAMPLE_SIDE) // 2 for side in pixels.shape[:2])
            middle = pixels[top : top + _EXAMPLE_SIDE, left : left + _EXAMPLE_SIDE]
            yield to_tensor(middle)[None].to(self.device)

    def task_predict(self) -> None:
        """Enlarges the picture or the folder of pictures named by ``input``."""
        tile = self.config.tile
        outputs = predict.plan_outputs(predict.find_inputs(self.config.input), self.output_dir)
        for number, (source, output) in enumerate(outputs.items(), start=1):
            label = f"{source.name} ({number}/{len(outputs)})"
            bar = partial(tqdm, desc=label, unit="tile", disable=not self.config.trainer.progress)
            with self.precision.autocast():
                result = tiling.upscale(self.model, read_image(source), tile.size, tile.margin, bar)
            predict.save_png(result, output)
            logger.info("saved %s", output)
            del result  # Or it would stay in memory beside the next one.

    def _eval_pairs(self) -> list[Pair]:
        return find_pairs(self.config.data.eval, "eval", self.model.scale)
