"""Destinations for a run's metrics beyond ``metrics.jsonl``."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from safetrain.errors import ConfigError
from safetrain.runtime import random_streams
from safetrain.training import run_folder
from safetrain.training.config.classes import import_class
from safetrain.training.config.origin import shareable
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
        except ImportError as error:
            raise _missing("tensorboard", error) from None
        self._writer_class = SummaryWriter

    def open(self, run_dir: Path, step: int) -> None:
        self._writer = self._writer_class(run_dir / "tensorboard", purge_step=step + 1)

    def log(self, row: Mapping[str, Any]) -> None:
        step, kind = row["step"], row["kind"]
        if kind == "event":
            self._writer.add_text("events", row["event"]["message"], step)
        for name, value in _scalars(row).items():
            self._writer.add_scalar(name, value, step)

    def picture(self, step: int, path: Path) -> None:
        with Image.open(path) as image:
            pixels = np.array(image.convert("RGB"))
        self._writer.add_image(path.stem, pixels, step, dataformats="HWC")

    def close(self) -> None:
        self._writer.close()


class WandbLogger(Logger):
    """Writes a Weights & Biases run, which its ``WANDB_`` environment variables configure."""

    def __init__(self, config: Config) -> None:
        try:
            import wandb
        except ImportError as error:
            raise _missing("wandb", error) from None
        self._wandb, self._settings = wandb, shareable(config)

    def open(self, run_dir: Path, step: int) -> None:
        id_file = run_dir / "wandb-id.txt"  # So that a resume goes on in the same W&B run.
        known = id_file.read_text().strip() if id_file.exists() else None
        try:
            with random_streams.set_aside():
                self._run = self._wandb.init(
                    project=os.environ.get("WANDB_PROJECT", "safetrain"),
                    name=os.environ.get("WANDB_NAME", run_dir.name),
                    dir=run_dir,
                    id=known,
                    resume="allow" if known else None,
                    reinit="create_new",
                )
        except self._wandb.Error as error:
            raise ConfigError(
                f"Weights & Biases did not start: {error} Run `wandb login`, or set "
                "WANDB_MODE=offline"
            ) from None
        with run_folder.replacing(id_file) as partial:
            partial.write_text(self._run.id + "\n")
        self._run.config.update(self._settings, allow_val_change=True)
        # W&B's own step may only rise, so it would discard the steps that a resume repeats.
        self._run.define_metric("*", step_metric="step")

    def log(self, row: Mapping[str, Any]) -> None:
        event = row["event"] if row["kind"] == "event" else None
        values = {f"events/{event['kind']}": row["count"]} if event else _scalars(row)
        self._run.log({"step": row["step"], **values})

    def picture(self, step: int, path: Path) -> None:
        wandb, file = self._wandb, str(path)
        media = wandb.Video(file, format="gif") if path.suffix == ".gif" else wandb.Image(file)
        self._run.log({"step": step, f"pictures/{path.name}": media})

    def close(self) -> None:
        self._run.finish()


def _scalars(row: Mapping[str, Any]) -> dict[str, float]:
    """A row's numbers, each as ``kind/name``."""
    values = row["modules"] if row["kind"] == "headroom" else row
    return {
        f"{row['kind']}/{name}": value
        for name, value in values.items()
        if name != "step" and isinstance(value, int | float)
    }


def build_loggers(config: Config) -> list[Logger]:
    """The loggers in ``trainer.loggers``: ``tensorboard``, ``wandb``, or ``module.Class``."""
    folders = [config.trainer_path] if config.trainer_path else []

    def build(name: str) -> Logger:
        if name.lower() == "tensorboard":
            return TensorBoardLogger()
        if name.lower() == "wandb":
            return WandbLogger(config)
        return import_class("trainer.loggers", name, Logger, folders)()

    return [build(name) for name in config.trainer.loggers]


def _missing(name: str, error: ImportError) -> ConfigError:
    remedy = f"pip install 'safetrain[{name}]'"
    return ConfigError(f"trainer.loggers names {name}, which needs {remedy} ({error})")
