"""Tasks on saved weights: the plumbing of ``task=NAME``, and ``task=eval``."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from safetrain.errors import ConfigError, RunFolderError
from safetrain.training import console, run_folder
from safetrain.training.checkpoints import state, store, weights
from safetrain.training.config.conversion import suggestion
from safetrain.training.config.origin import origin_of
from safetrain.training.config.untrusted import no_code_from
from safetrain.training.session import Session
from safetrain.training.strategies import SharedPrecision, Strategy
from safetrain.training.task_files import ResultFile, TaskFiles

logger = logging.getLogger("safetrain")


def names(trainer_class: type) -> list[str]:
    """The values that ``task=`` takes for a class."""
    methods = (name for name in dir(trainer_class) if name.startswith("task_"))
    return ["train", *(name.removeprefix("task_") for name in methods)]


class TaskSession(Session):
    """One call of a ``task_NAME`` method."""

    files: TaskFiles

    def result_file(self, name: str, source: Path | None = None) -> ResultFile:
        return self.files.claim(name, source)

    def log(self, kind: str, values: dict[str, Any]) -> None:
        logger.info(f"{kind}: {console.describe(run_folder.strict_json(values))}")

    def run(self) -> dict[str, Any]:
        """Do the task, and return its summary."""
        with no_code_from(origin_of(self.config).untrusted, type(self.trainer)):
            return self._run()

    def _run(self) -> dict[str, Any]:
        trainer, config = self.trainer, self.config
        self._require_runnable()
        self._load_model()
        is_new = config.output_dir is None or not config.output_dir.exists()
        trainer.output_dir = self.ranks.on_main(
            lambda: run_folder.create(config.output_dir, f"{self.name}-{config.task}")
        )
        try:
            self.files = TaskFiles(trainer.output_dir, config, trainer.resumable_keys)
            self.ranks.on_main(self._require_room_for_summary)
            with torch.no_grad():
                values = getattr(trainer, f"task_{config.task}")()
            pictures = self.pictures.collect(self.ranks)
            return self.ranks.on_main(lambda: self._summarise(values, pictures))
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

    def _require_room_for_summary(self) -> None:
        self.files.claim(_summary_of(self.config.task))
        if run_folder.read_summary(self.files.folder).get("task") == self.config.task:
            self.files.claim(run_folder.SUMMARY)

    def _write_summary(self, summary: Mapping[str, Any]) -> None:
        """``summary.json`` is the latest task's, unless it is a run's or the user's."""
        files, task = self.files, self.config.task
        latest, named = files.folder / run_folder.SUMMARY, files.claim(_summary_of(task))
        other = next((m for m in files.makers(run_folder.SUMMARY) if m.task != task), None)
        if other:
            with ResultFile(files, _summary_of(other.task), other).writing() as partial:
                shutil.copy(latest, partial)
            latest.unlink()
        is_taken = latest.exists() and not files.makers(run_folder.SUMMARY)
        shared = is_taken or run_folder.holds_run(files.folder)
        with (named if shared else files.claim(run_folder.SUMMARY)).writing() as partial:
            run_folder.write_json(partial, summary)
        if not shared:
            named.path.unlink(missing_ok=True)  # This task's earlier one, from the same input.

    def _write_pictures(self, pictures: Mapping[str, bytes]) -> None:
        """In ``pictures/``, or ``pictures-TASK/`` where that name is a run's or another's."""
        folder, name = self.trainer.output_dir, run_folder.PICTURES
        taken = (folder / name).exists() and not self.files.has_written_in(name)
        if taken or run_folder.holds_run(folder):
            name = f"{name}-{self.config.task}"
        for picture, content in pictures.items():
            with self.files.claim(f"{name}/{picture}").writing() as partial:
                partial.write_bytes(content)

    def _summarise(
        self, values: Mapping[str, Any] | None, pictures: Mapping[str, bytes]
    ) -> dict[str, Any]:
        summary = run_folder.strict_json(
            {
                "format_version": run_folder.FORMAT_VERSION,
                "task": self.config.task,
                "metrics": values or {},
                "precision": self.trainer.precision.summary(),
            }
        )
        if values:
            print(console.describe(summary["metrics"]))
            self._write_summary(summary)
        self._write_pictures(pictures)
        return summary


def _summary_of(task: str) -> str:
    return f"summary-{task}.json"


def evaluate(session: Session) -> dict[str, Any]:
    """``task=eval``."""
    if values := session.evaluate():
        return values
    raise ConfigError(f"{session.name} has nothing to evaluate; define eval_data() or evaluate()")
