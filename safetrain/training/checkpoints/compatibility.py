"""Which settings may differ between a checkpoint and the run that resumes it."""

import dataclasses
import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from safetrain.errors import ConfigError
from safetrain.training.config.conversion import to_data
from safetrain.training.config.schema import Config

_RESUMABLE = ("trainer", "precision", "trainer_class", "trainer_path", "output_dir", "resume")


def fixed_settings(config: Config) -> dict[str, Any]:
    """The part of the config that a checkpoint keeps, to compare with that of a resume."""
    return {key: value for key, value in to_data(config).items() if key not in _RESUMABLE}


def require_compatible(saved: Mapping[str, Any], config: Config, resumable: Sequence[str]) -> None:
    """Refuse a change that would make the rest of the run a different run."""
    # A checkpoint from before these keys had one of the named optimizers.
    saved = {**saved, "optimizer": {"_target_": None, "kwargs": {}, **saved["optimizer"]}}
    for key, before, now in _changes(saved, config, ""):
        if not any(fnmatch.fnmatchcase(key, pattern) for pattern in resumable):
            raise ConfigError(
                f"{key} is {now!r}, but the run was saved with {before!r}, and a resume cannot "
                "change it; to build on this run, start a new one with weights=FILE"
            )


def _changes(saved: Mapping[str, Any], section: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    # A key that the checkpoint lacks is resumable, or was added by a later release.
    for name in (field.name for field in dataclasses.fields(section) if field.name in saved):
        value = getattr(section, name)
        if dataclasses.is_dataclass(value) and isinstance(saved[name], Mapping):
            yield from _changes(saved[name], value, f"{prefix}{name}.")
        elif to_data(value) != saved[name]:
            yield prefix + name, saved[name], to_data(value)
