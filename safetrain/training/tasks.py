"""Tasks on saved weights: the plumbing of ``task=NAME``, and the tasks that every Trainer has."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from safetrain.errors import ConfigError, RunFolderError
from safetrain.inference import conversion, measurement
from safetrain.training import console, run_folder
from safetrain.training.checkpoints import state, store, weights
from safetrain.training.config.conversion import suggestion
from safetrain.training.data.training import TrainingData
from safetrain.training.hooks import Hooks
from safetrain.training.session import Session
from safetrain.training.strategies import SharedPrecision, Strategy

logger = logging.getLogger("safetrain")

_EXAMPLE_BATCHES = 8


def names(trainer_class: type) -> list[str]:
    """The values that ``task=`` takes for a class."""
    methods = (name for name in dir(trainer_class) if name.startswith("task_"))
    return ["train", *(name.removeprefix("task_") for name in methods)]


class TaskSession(Session):
    """One call of a ``task_NAME`` method."""

    def log(self, kind: str, values: dict[str, Any]) -> None:
        logger.info(f"{kind}: {console.describe(run_folder.strict_json(values))}")

    def run(self) -> dict[str, Any]:
        """Do the task, and return its summary."""
        trainer, config = self.trainer, self.config
        self._require_runnable()
        self._load_model()
        is_new = config.output_dir is None or not config.output_dir.exists()
        trainer.output_dir = self.ranks.on_main(
            lambda: run_folder.create(config.output_dir, f"{self.name}-{config.task}")
        )
        try:
            with torch.no_grad():
                values = getattr(trainer, f"task_{config.task}")()
            self.pictures.write(self._beside_a_run(run_folder.PICTURES), self.ranks)
            return self.ranks.on_main(lambda: self._summarise(values))
        finally:
            if is_new:
                with contextlib.suppress(OSError):  # It goes only if nothing was put there.
                    trainer.output_dir.rmdir()

    def _require_runnable(self) -> None:
        config, known = self.config, names(type(self.trainer))
        if config.task not in known:
            raise ConfigError(
                f"{self.name} has no task {config.task!r}; {suggestion(config.task, known)}"
            )
        if config.resume is not None:
            raise ConfigError(f"resume= is for training; with task={config.task}, use checkpoint=")
        if config.checkpoint is None and config.weights is None:
            raise ConfigError(f"task={config.task} needs checkpoint=RUN_DIR or weights=FILE")
        if self.ranks.size > 1 and config.task != "eval":
            raise ConfigError(f"task={config.task} runs on one process; start it without torchrun")

    def _load_model(self) -> None:
        trainer, policy = self.trainer, self.config.precision
        source = self._find_checkpoint(self.config.checkpoint) if self.config.checkpoint else None
        self._build_model(self.config.weights if source is None else None)
        if source is not None and source.is_file():
            weights.load(trainer.model, weights.read(source), source)
        elif source is not None:
            promoted = state.load_model(source, trainer.model)
            policy = dataclasses.replace(policy, fp32_modules=[*policy.fp32_modules, *promoted])
        self.strategy = Strategy(trainer.model.eval(), trainer.device, self.ranks)
        trainer.precision = self.precision = SharedPrecision(self.strategy, {}, policy)

    def _find_checkpoint(self, path: Path) -> Path:
        """The checkpoint named, else the run's latest weights: its checkpoint's, if it has one."""
        folder = run_folder.locate(path, "checkpoint")
        if folder != path:
            if fault := store.find_damage(path):
                raise RunFolderError(fault)
            return path
        saved, final = store.CheckpointStore(folder, self.ranks), folder / run_folder.WEIGHTS
        summary = run_folder.read_summary(folder)
        if summary.get("status") == "finished" and final.is_file():
            last = saved.path(summary["steps"])
            return final if store.find_damage(last) else last
        newest = self.ranks.on_main(saved.newest_intact)
        if newest is None and not final.is_file():
            raise RunFolderError(f"{folder} has no checkpoint yet; train on with resume={folder}")
        return newest or final

    def _beside_a_run(self, name: str) -> Path:
        """Where a task's ``name`` goes: in a run's folder, not over the run's own."""
        path = self.trainer.output_dir / name
        shared = run_folder.holds_run(path.parent)
        return path.with_stem(f"{path.stem}-{self.config.task}") if shared else path

    def _summarise(self, values: Mapping[str, Any] | None) -> dict[str, Any]:
        summary = run_folder.strict_json(
            {
                "format_version": run_folder.FORMAT_VERSION,
                "task": self.config.task,
                "metrics": values or {},
                "precision": self.trainer.precision.summary(),
            }
        )
        if values:
            run_folder.write_json(self._beside_a_run(run_folder.SUMMARY), summary)
            print(console.describe(summary["metrics"]))
        return summary


def evaluate(session: Session) -> dict[str, Any]:
    """``task=eval``."""
    if values := session.evaluate():
        return values
    raise ConfigError(f"{session.name} has nothing to evaluate; define eval_data() or evaluate()")


def diagnose(trainer: Hooks) -> None:
    """``task=diagnose``."""
    diagnosis = measurement.diagnose(trainer.model, list(trainer.example_inputs()))
    print(diagnosis)
    for name in ("diagnosis.json", "diagnosis.html"):
        diagnosis.save(trainer.output_dir / name)
    logger.info(f"saved {trainer.output_dir / 'diagnosis.html'}")


def export(trainer: Hooks) -> dict[str, Any]:
    """``task=export``."""
    examples, kept = list(trainer.example_inputs()), trainer.config.precision.fp32_modules
    half = conversion.to_half(trainer.model, examples, fp32_modules=kept)
    path = trainer.output_dir / "model-fp16.safetensors"
    half.save(path)
    return {"file": path, "error": half.error, "fp32_modules": list(half.fp32_modules)}


def first_inputs(session: Session) -> list[Any]:
    """The first item of a few ``(input, target)`` batches, or the whole of any other batch."""
    trainer = session.trainer
    if session.eval_sets:
        batches = (batch for data in session.eval_sets.values() for batch, _ in data.batches())
    else:
        batches = TrainingData(
            trainer.train_data, session.config, session.ranks, trainer.device
        ).batches()
    with contextlib.closing(batches):
        chosen = itertools.islice(batches, _EXAMPLE_BATCHES)
        return [batch[0] if isinstance(batch, list | tuple) else batch for batch in chosen]
