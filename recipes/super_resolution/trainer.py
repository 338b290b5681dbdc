"""Training, evaluation and prediction for every super-resolution model."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

import safetrain
from safetrain.errors import ConfigError

from . import exchange, own_network, predict, score_table, tiling, weights
from .comparison import side_by_side
from .config import SuperResolutionConfig
from .data import bicubic
from .data.folders import Pair, by_name, find_pairs, fingerprint
from .data.images import read_image, read_rgb, to_tensor
from .data.memory import enough_memory
from .data.patches import Patches, PoolSampler, pool_size
from .enlarger import Enlarger, enlarged
from .models.base import pad_to_multiple
from .scoring import psnr, ssim

# Benchmark pictures, DIV2K's too, are scored whole as in the papers; only larger ones are tiled.
_WHOLE_SIDE = 1088
_PICTURES_SAVED = 3
_EXAMPLES = 16
_EXAMPLE_SIDE = 256

logger = logging.getLogger("safetrain")


class SuperResolutionTrainer(safetrain.Trainer):
    """L1 training on patches, scored on whole pictures against bicubic."""

    config: SuperResolutionConfig
    resumable_keys = ("data.train", "data.eval", "tile.*", "self_ensemble", "model.folder")

    def build_model(self) -> nn.Module:
        config = self.config
        if config.model._target_ and config.task == "train":
            with torch.random.fork_rng([]):  # A network of its own, as a call may leave traces.
                network = config.model.build().to(self.device)
                trial = Enlarger(network, config.model.scale, config.tile.alignment)
                own_network.try_odd_size(trial, config.data.patch)
            own_network.note_withheld(type(network), config.model.withheld())
        return config.model.build()

    def load_weights(self, path: Path) -> None:
        if self.config.model._target_:
            entries = self.model.state_dict().values()
            if all(isinstance(each, Tensor) and each.layout is torch.strided for each in entries):
                weights.load_own_weights(self.model, path)
            else:  # The Trainer knows how its files hold extra state and sparse buffers.
                super().load_weights(path)
            return
        training = self.config.task == "train"
        try:
            weights.load_weights(self.model, path, any_scale=training)
        except weights.AnotherNetwork as misfit:
            if training:
                raise
            self.model = exchange.from_spandrel(path, misfit)

    def train_data(self) -> DataLoader:
        data, trainer = self.config.data, self.config.trainer
        pairs = find_pairs(data.train, "train", self._scale)
        if pairs[0].scale == 1 and pairs[0].low is None:
            logger.info("data.train has no LR files, so the network learns to undo a bicubic blur")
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
        return F.l1_loss(enlarged(self.model, low, self._scale), high)

    def eval_data(self) -> list[tuple[int, Pair]] | dict[str, list[tuple[int, Pair]]]:
        """One picture a batch, since their sizes differ. Each is decoded when it is scored."""
        sets = {name: list(enumerate(pairs)) for name, pairs in self._eval_sets().items()}
        return sets if len(sets) > 1 else sets.popitem()[1]

    def eval_step(self, batch: tuple[int, Pair]) -> dict[str, float]:
        index, pair = batch
        with enough_memory(pair.high.path):
            low, truth = pair.load()
            tile = self.config.tile.size if max(low.shape) > _WHOLE_SIDE else 0
            baseline = bicubic.upscale(low, pair.scale)
            try:
                result = np.asarray(self._upscale(Image.fromarray(low), tile))
            except tiling.NotFinite:
                logger.warning(f"the network gives NaN or infinite pixels for {pair.high.path}")
                result = None
        scores = {
            "psnr": math.nan if result is None else psnr(result, truth, pair.scale),
            "ssim": math.nan if result is None else ssim(result, truth, pair.scale),
            "bicubic_psnr": psnr(baseline, truth, pair.scale),
            "bicubic_ssim": ssim(baseline, truth, pair.scale),
        }
        self._rows[pair.set_name, index] = {"picture": pair.high.path.name, **scores}
        if index < _PICTURES_SAVED and result is not None:
            panels = {
                f"bicubic {scores['bicubic_psnr']:.2f} dB": baseline,
                f"ours {scores['psnr']:.2f} dB": result,
            }
            folders = self.config.data.eval
            of_set = f"{pair.set_name}_" if isinstance(folders, list) and folders[1:] else ""
            self.save_picture(f"comparison_{of_set}{index + 1}", side_by_side(panels, truth))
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
            in_turn = chain.from_iterable(zip_longest(*self._eval_sets().values()))
            pictures = (pair.load()[0] for pair in islice(filter(None, in_turn), _EXAMPLES))
        for pixels in pictures:
            top, left = (max(0, side - _EXAMPLE_SIDE) // 2 for side in pixels.shape[:2])
            middle = to_tensor(pixels[top : top + _EXAMPLE_SIDE, left : left + _EXAMPLE_SIDE])
            yield pad_to_multiple(middle[None], self.config.tile.alignment).to(self.device)

    def task_eval(self) -> Mapping[str, Any] | None:
        """Scores each set, and writes each picture's scores to ``scores.csv``."""
        table = self.result_file("scores.csv")
        means = super().task_eval()
        score_table.write(self._rows, table, self.rank, self.world_size)
        return means

    def task_predict(self) -> None:
        """Enlarges the picture or the folder of pictures named by ``input``."""
        inputs = predict.find_inputs(self.config.input, self._scale)
        outputs = predict.plan_outputs(inputs, self.result_file)
        failed = []
        for number, (source, output) in enumerate(outputs.items(), start=1):
            label = f"{source.name} ({number}/{len(outputs)})"
            bar = partial(tqdm, desc=label, unit="tile", disable=not self.config.trainer.progress)
            try:
                with enough_memory(source), self.precision.autocast():
                    result = self._upscale(read_image(source), self.config.tile.size, bar)
            except tiling.NotFinite:
                failed.append(source)
                continue
            with enough_memory(source), output.writing() as partial_file:
                result.save(partial_file, "PNG")
            logger.info("saved %s", output.path)
            del result  # Or it would stay in memory beside the next one.
        if failed:
            raise ConfigError(
                f"the network gives NaN or infinite pixels for {len(failed)} of {len(outputs)} "
                f"pictures, such as {failed[0]}, so those have no result; check its weights"
            )

    def task_spandrel(self) -> Mapping[str, Any]:
        """Saves the network for chaiNNer, ComfyUI and whatever else loads through spandrel."""
        file = self.result_file("model-spandrel.safetensors")
        content = safetensors.torch.save(exchange.for_spandrel(self.model), {"format": "pt"})
        with file.writing() as partial_file:
            partial_file.write_bytes(content)
        return {"file": file.path}

    @cached_property
    def _rows(self) -> score_table.Rows:
        return {}

    @property
    def _scale(self) -> int:
        return self._stated("scale", self.config.model.scale)

    def _stated(self, name: str, default: int) -> int:
        """What the network says of itself. A user's class may mean something else by the name."""
        return default if self.config.model._target_ else getattr(self.model, name, default)

    def _upscale(self, picture: Image.Image, tile: int, progress: Any = iter) -> Image.Image:
        config = self.config
        alignment = math.lcm(self._stated("alignment", 1), config.tile.alignment)
        enlarger = Enlarger(self.model, self._scale, alignment, config.self_ensemble)
        return tiling.upscale(enlarger, picture, tile, config.tile.margin, progress)

    def _eval_sets(self) -> dict[str, list[Pair]]:
        folders, scale = self.config.data.eval, self._scale
        listed = [folders] if isinstance(folders, Path) else folders
        named: Mapping[str, Path | None] = by_name(listed) if listed else {"built-in": None}
        return {
            name: [replace(pair, set_name=name) for pair in find_pairs(folder, "eval", scale)]
            for name, folder in named.items()
        }
