"""The class that users subclass. It holds the hooks and their defaults; a session does the work."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from safetrain.errors import ConfigError
from safetrain.mixed_precision import MixedPrecision
from safetrain.runtime.ranks import Ranks
from safetrain.training import command_line, console, fitting, metrics, optimizers, shipping, tasks
from safetrain.training.checkpoints import weights
from safetrain.training.config import classes
from safetrain.training.config.conversion import from_data
from safetrain.training.config.loading import checked_config
from safetrain.training.config.schema import Config, OptimizerConfig
from safetrain.training.devices import choose_device
from safetrain.training.loggers import Logger, build_loggers
from safetrain.training.session import Session
from safetrain.training.task_files import ResultFile
from safetrain.training.training_session import TrainingSession


class Trainer:
    """Trains a model safely. Write ``build_model``, ``train_data`` and ``compute_loss``.

    Annotate ``config`` with a dataclass that extends ``Config`` to have keys of your own. The
    attributes below are set as ``fit`` calls the hooks, in the order in which they stand here.
    """

    config: Config
    resumable_keys: ClassVar[Sequence[str]] = ()
    """Globs on those of your own keys that a resume may change."""

    model: Any
    """What ``build_model`` returned, on ``device``."""
    optimizers: dict[str, torch.optim.Optimizer]
    precision: MixedPrecision
    total_steps: int | None
    """The length of the run, if ``trainer.max_steps`` or the length of the data tells it."""
    output_dir: Path
    _session: Session

    def __init__(self, config: Config | Mapping[str, Any] | None = None) -> None:
        self.config = checked_config(classes.config_schema(type(self)), config or {})
        classes.record_class(self.config, type(self))
        self.device = choose_device(self.config.trainer.device)
        self._ranks = Ranks.of_this_run(self.device)
        self.rank, self.world_size = self._ranks.rank, self._ranks.size
        self.step = 0

    # Hooks.

    def build_model(self) -> nn.Module:
        """One fp32 module that holds every network and running statistic of the run."""
        raise self._missing("build_model")

    def load_weights(self, path: Path) -> None:
        """Load ``weights=FILE`` into ``self.model``. Override this for other key layouts."""
        weights.load(self.model, weights.read(path), path)

    def build_optimizers(self) -> Any:
        """An optimizer, or a list or dict of them."""
        return self.optimizer_for(self.model.parameters())

    def train_data(self) -> Any:
        """A Dataset, a DataLoader, or an iterable of batches.

        An iterable with ``state_dict`` and ``load_state_dict`` manages its own position and share.
        """
        raise self._missing("train_data")

    def build_schedulers(self) -> Any:
        """A scheduler, a list or dict of them, or None. Each advances when its optimizer steps."""
        return {
            name: optimizers.build_scheduler(optimizer, self.config.scheduler, self.total_steps)
            for name, optimizer in self.optimizers.items()
        }

    def eval_data(self) -> Any:
        """A Dataset, a DataLoader, an iterable of batches, or None.

        A dict of them names several sets, whose metrics are then called ``name/metric``.
        """
        return None

    def build_loggers(self) -> Sequence[Logger]:
        """Where metrics go besides ``metrics.jsonl``."""
        return build_loggers(self.config)

    def compute_loss(self, batch: Any) -> Any:
        """The loss, or ``(loss, metrics)``. It may run several times for one batch."""
        raise self._missing("compute_loss")

    def training_step(self, batch: Any) -> Mapping[str, Any] | None:
        """Train on one batch and return its metrics. Call ``optimize`` once for each loss."""
        result = self.optimize(lambda: self.compute_loss(batch))
        return None if result is None else metrics.loss_metrics(result)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        """Called under ``no_grad`` each time that ``optimizer`` has applied an update."""

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        """Metrics that are means over one batch of ``eval_data``."""
        return metrics.loss_metrics(self.compute_loss(batch))

    def evaluate(self) -> Mapping[str, Any]:
        """The model's metrics. It runs on every rank, under ``no_grad`` and the policy."""
        return self._session.mean_over_eval_data(self.eval_step)

    def extra_state(self) -> Mapping[str, Any]:
        """This rank's other state to checkpoint: tensors, arrays, numbers, text, containers."""
        return {}

    def load_extra_state(self, state: Mapping[str, Any]) -> None:
        """Put back what ``extra_state`` returned. Its tensors are on the CPU."""
        if state:
            raise self._missing("load_extra_state")

    def example_inputs(self) -> Iterable[Any]:
        """Inputs of ``self.model``, or of ``model_part``, for diagnosing and exporting it."""
        return shipping.first_inputs(self._session)

    # Tasks. ``task=NAME`` calls ``task_NAME``; what it returns is printed and saved.

    def task_eval(self) -> Mapping[str, Any] | None:
        """Evaluate saved weights."""
        return tasks.evaluate(self._session)

    def task_diagnose(self) -> Mapping[str, Any] | None:
        """Measure each module's headroom in fp16, and find the first overflow."""
        shipping.diagnose(self._session, own_examples="example_inputs" in self._own_hooks())
        return None

    def task_export(self) -> Mapping[str, Any] | None:
        """Save the model in fp16 wherever that is safe."""
        return shipping.export(self._session, own_examples="example_inputs" in self._own_hooks())

    # For hooks to call.

    def optimizer_for(
        self, parameters: Iterable[torch.Tensor], **changes: Any
    ) -> torch.optim.Optimizer:
        """The optimizer of the ``optimizer.`` keys, with ``changes`` to them such as ``lr=0.1``."""
        settings = from_data(OptimizerConfig, changes, "optimizer.", base=self.config.optimizer)
        config = copy.copy(self.config)
        if "eps" in {*changes, *changes.get("kwargs", ())} and config.precision.adam_eps == "auto":
            config.precision = dataclasses.replace(config.precision, adam_eps=None)
        return optimizers.build_optimizer(parameters, settings, config)

    def optimize(
        self,
        loss_fn: Callable[[], Any],
        *optimizers: torch.optim.Optimizer,
        clip_grad_norm: float | None = None,
    ) -> Any:
        """Train ``optimizers``, or all, on ``loss_fn``: backward, accumulate, clip, step and zero.

        Returns the loss or ``(loss, extras)``, detached, or None if the batch had to be dropped.
        """
        if not isinstance(self._session, TrainingSession):
            raise ConfigError(f"optimize() is for training, and task is {self.config.task}")
        return self._session.updates.optimize(loss_fn, optimizers, clip_grad_norm)

    def stop(self) -> None:
        """End the run after this step, as a finished one. One rank's call stops them all."""
        self._session.stop_requested = True

    def log(self, kind: str, values: Mapping[str, Any]) -> None:
        """Add a row of your own ``kind`` to ``metrics.jsonl``. The main rank's rows are kept."""
        if kind in ("train", "eval", "event", "headroom"):
            raise ConfigError(f"log() cannot add to the Trainer's {kind} rows; name another kind")
        self._session.log(kind, metrics.scalars(values, "log()"))

    def save_picture(self, name: str, image: Any) -> None:
        """Save a PIL image or uint8 array as ``pictures/NAME.png``, or a list of them as a GIF."""
        self._session.pictures.add(name, image)

    def result_file(self, name: str, source: Path | None = None) -> ResultFile:
        """A task's file in ``output_dir``. Ask before the work, and write in its ``writing()``.

        An existing file is refused, unless this task made it from the same input. ``source`` is
        the one file that the result comes from, where ``input`` is a folder of them.
        """
        return self._session.result_file(name, source)

    # Entry points.

    def fit(self) -> dict[str, Any]:
        """Train, or resume, and return what ``summary.json`` holds."""
        if self.config.task != "train":
            raise ConfigError(f"task is {self.config.task}, and fit() only trains; call run()")
        return self.run()

    def run(self) -> dict[str, Any]:
        """Do what ``config.task`` says, and return its summary."""
        with console.showing_log(self._ranks.is_main):
            if self.config.task == "train":
                self._session = TrainingSession(self, self._ranks, self._own_hooks())
                return fitting.fit(self._session)
            self._session = tasks.TaskSession(self, self._ranks)
            return self._session.run()

    @classmethod
    def main(cls, arguments: Sequence[str] | None = None) -> None:
        """Run the command line for this class. An error exits, with one line and no traceback."""
        if status := command_line.run(cls, arguments, is_base=cls is Trainer):
            sys.exit(status)

    def _own_hooks(self) -> set[str]:
        """Which of the hooks that run the model are not the defaults."""
        hooks = ("compute_loss", "training_step", "eval_step", "evaluate", "example_inputs")
        return {name for name in hooks if getattr(self, name) != vars(Trainer)[name].__get__(self)}

    def _missing(self, hook: str) -> ConfigError:
        return ConfigError(f"{type(self).__name__} must define {hook}()")
