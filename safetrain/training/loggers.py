"""Destinations for a run's metrics beyond ``metrics.jsonl``."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from safetrain.errors import ConfigError
from safetrain.training.config.classes import import_class
from safetrain.training.config.schema import Config


class Logger:
    """Receives what a run records, on the main rank. Name a subclass in ``trainer.loggers``."""

    def open(self, run_dir: Path, step: int) -> None:
        """The run starts, or resumes after ``step``; any later rows will come again."""

    def log(self, row: Mapping[str, Any]) -> None:
        """One row of ``metrics.jsonl``: its ``step``, its ``kind`` and its values."""

    def picture(self, step: int, path: Path) -> None:
        """A picture was saved at ``path``."""

    def close(self) -> None:
        """The run has ended, for whatever reason."""


class TensorBoardLogger(Logger):
    """Writes event files to the run folder's ``tensorboard/``."""

    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError:
            remedy = "pip install 'safetrain[tensorboard]'"
            raise ConfigError(f"trainer.loggers names tensorboard, which needs {remedy}") from None
        self._writer_class = SummaryWriter

    def open(self, run_dir: Path, step: int) -> None:
        self._writer = self._writer_class(run_dir / "tensorboard", purge_step=step + 1)

    def log(self, row: Mapping[str, Any]) -> None:
        step, kind = row["step"], row["kind"]
        if kind == "event":
            self._writer.add_text("events", row["event"]["message"], step)
        for name, value in (row["modules"] if kind == "headroom" else row).items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(f"{kind}/{name}", value, step)

    def picture(self, step: int, path: Path) -> None:
        with Image.open(path) as image:
            pixels = np.array(image.convert("RGB"))
        self._writer.add_image(path.stem, pixels, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


def build_loggers(config: Config) -> list[Logger]:
    """The loggers that ``trainer.loggers`` names: ``tensorboard``, or ``module.Class``."""
    folders = [config.trainer_path] if config.trainer_path else []
    return [
        TensorBoardLogger()
        if name.lower() == "tensorboard"
        else import_class("trainer.loggers", name, Logger, folders)()
        for name in config.trainer.loggers
    ]
