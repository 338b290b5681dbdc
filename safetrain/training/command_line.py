"""The command line, for ``python -m safetrain`` and for ``MyTrainer.main()``."""

import argparse
import os
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
from omegaconf import OmegaConf

from safetrain.errors import ConfigError, Interrupted, SafetrainError
from safetrain.training import help_text
from safetrain.training.config import classes, overrides, untrusted
from safetrain.training.config.files import Catalogue, is_yaml_path
from safetrain.training.config.loading import load_config
from safetrain.training.config.origin import origin_of, shareable
from safetrain.training.config.schema import Config
from safetrain.training.hooks import Hooks

_KILLED_BY = 128  # A shell's exit status for a signal is this plus its number.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; settings are written key=value, and --help lists them")


def run(cls: type[Hooks], arguments: Sequence[str] | None, *, is_base: bool) -> int:
    """Run a command and return its exit status. For the base class, the config names the class."""
    try:
        return _Command(cls, is_base, sys.argv[1:] if arguments is None else arguments).run()
    except Interrupted as interruption:
        if os.environ.get("RANK", "0") == "0":
            print(interruption, file=sys.stderr)
        return _KILLED_BY + interruption.signal_number
    except SafetrainError as error:
        _print_error(error)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return _KILLED_BY + signal.SIGINT


def _print_error(error: SafetrainError) -> None:
    sys.stderr.write(f"error: {' '.join(str(error).splitlines())}\n")


def _run(trainer: Hooks) -> None:
    """Out of memory is one line here. In Python it stays torch's error, which programs catch."""
    try:
        trainer.run()
    except (MemoryError, RuntimeError) as error:
        on_device = isinstance(error, torch.OutOfMemoryError)
        # On the CPU, torch has no class for it.
        if not (on_device or isinstance(error, MemoryError) or "allocate memory" in str(error)):
            raise
        asked = re.search(r"(?i)allocate ([\d.]+ \w+)", str(error))
        raise SafetrainError(
            f"out of memory on {trainer.device if on_device else 'the host'} after {trainer.step} "
            f"steps{f', asking for {asked[1]}' if asked else ''}; lower trainer.batch_size from "
            f"{trainer.config.trainer.batch_size} and raise trainer.accumulate to match, or choose "
            "a smaller model"
        ) from error


class _Command:
    def __init__(self, cls: type[Hooks], is_base: bool, arguments: Sequence[str]) -> None:
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("overrides", nargs="*")
        parser.add_argument("-h", "--help", action="store_true")
        parser.add_argument("-m", "--multirun", action="store_true")
        parser.add_argument("-cd", "--config-dir", action="append", default=[], type=Path)
        parser.add_argument("--show-config", action="store_true")
        self._options = parser.parse_intermixed_args(arguments)
        self._folders = [folder.expanduser().absolute() for folder in self._options.config_dir]
        self._class, self._is_base = cls, is_base

    def run(self) -> int:
        options = self._options
        if options.help:
            self._print_help()
        elif options.show_config:
            print(OmegaConf.to_yaml(shareable(self._trainer(options.overrides).config)), end="")
        elif options.multirun:
            return self._multirun()
        else:
            _run(self._trainer(options.overrides))
        return 0

    def _print_help(self) -> None:
        config: Config | None = None
        if self._options.overrides:
            config = self._trainer(self._options.overrides).config
        schema = type(config) if config else classes.config_schema(self._class)
        program = "python -m safetrain" if self._is_base else f"python {sys.argv[0]}"
        print(help_text.compose(program, Catalogue(self._folders), schema, config, self._is_base))

    def _multirun(self) -> int:
        """Run every combination. All are checked first, and a failure does not stop the rest."""
        jobs = overrides.sweep(self._options.overrides)
        folders = [self._trainer(job).config.output_dir for job in jobs]
        failures = 0
        for number, (job, folder) in enumerate(zip(jobs, folders, strict=True)):
            print(f"run {number + 1} of {len(jobs)}: {' '.join(job)}", file=sys.stderr)
            trainer = self._trainer(job)
            if folder is not None and folders.count(folder) > 1:
                trainer.config.output_dir = folder / str(number)
            try:
                _run(trainer)
            except Interrupted:
                raise
            except SafetrainError as error:
                _print_error(error)
                failures += 1
        return 1 if failures else 0

    def _trainer(self, arguments: Sequence[str]) -> Hooks:
        config = load_config(*arguments, config_dir=self._folders)
        if not self._is_base:
            config.trainer_class, _ = classes.import_address(self._class)
            return self._class(config)
        if config.get("trainer_class") is None:
            raise self._no_class(
                config.get("recipe"), config.get("resume") or config.get("checkpoint")
            )
        folders = self._code_folders(arguments, config.get("trainer_path"))
        name = str(config.trainer_class)
        with untrusted.no_code_from(origin_of(config).untrusted, self._class):
            return classes.import_class("trainer_class", name, self._class, folders)(config)

    def _code_folders(self, arguments: Sequence[str], trainer_path: str | None) -> list[Path]:
        """Where a user's Trainer may be: beside the config that names it, or one folder up."""
        recipe = str(overrides.parse(arguments).get("recipe"))
        beside = [Path(recipe).expanduser().absolute().parent] if is_yaml_path(recipe) else []
        near = [path for folder in (*beside, *self._folders) for path in (folder, folder.parent)]
        return [Path(trainer_path).expanduser()] if trainer_path else near

    def _no_class(self, recipe: str | None, run_dir: str | None) -> ConfigError:
        if run_dir is not None:
            remedy = "pass the same settings to load_config there"
            return ConfigError(f"{run_dir} was trained by a class in a Python script; {remedy}")
        if recipe is not None:
            return ConfigError(f"the recipe {recipe} needs a line trainer_class: module.Class")
        recipes = ", ".join(Catalogue(self._folders).options("recipe"))
        return ConfigError(f"choose recipe=NAME ({recipes}) or resume=RUN_DIR; see --help")
